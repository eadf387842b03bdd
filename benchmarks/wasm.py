"""Time a backend beside the WebAssembly runtimes under Node, on one thread: `wasm.py MODEL ...`.

An ONNX file runs in onnxruntime-web, and converted in TF.js. The folder of a TF.js model runs in
TF.js as it is, on the inputs of its case.npz if it has one. Needs `node` and `npm`.
"""

import argparse
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

import kernelry as kr
from models import seeded_inputs
from peers import Feeds
from timing import interleave, processor, require_agreement

_PACKAGES = ("onnxruntime-web", "@tensorflow/tfjs", "@tensorflow/tfjs-backend-wasm")
# V8 starts with a quick compiler, and replaces hot functions in the background.
_WARM_UP_RUNS = 10


@contextmanager
def started(
    peer: str, model: Path, feeds: Feeds, ours: Feeds, folder: Path
) -> Iterator[tuple[str, Callable[[], None]]]:
    """The peer's version, and a function that runs it once. Its answers are `ours`."""
    job = {"inputs": {}, "outputs": {name: str(folder / f"out{i}") for i, name in enumerate(ours)}}
    for i, (name, array) in enumerate(feeds.items()):
        array.tofile(folder / f"in{i}")
        job["inputs"][name] = {"shape": array.shape, "file": str(folder / f"in{i}")}
    command = ["node", Path(__file__).with_name("wasm_peer.cjs"), peer, model, json.dumps(job)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as node:

        def answer() -> str:
            if not (line := node.stdout.readline()):
                raise SystemExit("Node stopped.")
            return line.strip()

        def run() -> None:
            print(file=node.stdin, flush=True)
            answer()

        version = answer()
        for name, file in job["outputs"].items():
            # The 1 makes the error absolute for outputs near zero, such as a score of 1e-9.
            both = (np.append(y, 1) for y in (ours[name], np.fromfile(file, np.float32)))
            require_agreement(f"{name} of {model.stem} in {peer}", *both)
        for _ in range(_WARM_UP_RUNS):
            run()
        yield version, run


def inputs_for(path: Path, model: kr.Model) -> Feeds:
    if not (path / "case.npz").exists():
        return seeded_inputs(model)
    with np.load(path / "case.npz") as case:
        return {info.name: case[f"in:{info.name}"] for info in model.inputs}


def compare(path: Path, folder: Path, options: argparse.Namespace) -> None:
    model = kr.load(path, backend=options.backend)
    feeds = inputs_for(path, model)
    sources = {"tfjs-backend-wasm": path}
    if not path.is_dir():
        model.save(folder / path.stem, {name: array.shape for name, array in feeds.items()})
        sources = {"onnxruntime-web": path, "tfjs-backend-wasm": folder / path.stem}
    ours = model.run(feeds)
    with ExitStack() as running:
        peers = dict(
            running.enter_context(started(peer, source, feeds, ours, folder))
            for peer, source in sources.items()
        )
        timings = interleave({"ours": lambda: model.run(feeds), **peers}, options.seconds)
    for peer in peers:
        cells = " | ".join(f"{timings.median(who) * 1e3:.1f}" for who in ("ours", peer))
        print(f"| {path.stem} | {cells} | {timings.ratio('ours', peer):.2f} | {peer} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--backend", default="wasm")
    parser.add_argument("--seconds", type=float, default=8, help="for each model")
    parser.add_argument("--packages", type=Path, help="a folder that keeps the peers between runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, kr.use_backend(options.backend):
        kr.flags.num_threads = 1
        packages = (options.packages or Path(folder)).resolve()
        os.environ["NODE_PATH"] = str(packages / "node_modules")
        if not all((packages / "node_modules" / name).exists() for name in _PACKAGES):
            install = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", packages]
            subprocess.run([*install, *_PACKAGES], check=True)
        flag = "wasm_relaxed_simd" if options.backend == "wasm" else "cpu_target"
        setting = f", {flag}={getattr(kr.flags, flag)}" if flag in dir(kr.flags) else ""
        print(f"{processor()}, {options.backend} backend, one thread{setting}\n")
        print("| Model | kernelry, ms | Peer, ms | Time ratio | Peer |\n|---|---|---|---|---|")
        for model in options.models:
            # A detector ranks with integers, which it leaves to other backends.
            with kr.flags.override(fallback="allow" if model.is_dir() else "error"):
                compare(model, Path(folder), options)


if __name__ == "__main__":
    main()
