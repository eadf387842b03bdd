"""Time a backend beside the WebAssembly runtimes under Node, on one thread: `wasm.py MODEL ...`.

An ONNX file runs in onnxruntime-web, and converted in TF.js. The folder of a TF.js model runs in
TF.js as it is, on the inputs of its case.npz if it has one. Needs `node` and `npm`.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import kernelry as kr
from models import seeded_inputs
from node_peers import install, started
from peers import Feeds
from timing import interleave, processor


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
            running.enter_context(started(peer, source, feeds, ours, folder))[:2]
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
        install(options.packages or Path(folder))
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
