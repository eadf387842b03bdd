"""Installing and starting the WebAssembly runtimes that wasm_peer.cjs runs under Node."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from peers import Feeds
from timing import require_agreement

_PACKAGES = ("onnxruntime-web", "@tensorflow/tfjs", "@tensorflow/tfjs-backend-wasm")
# V8 starts with a quick compiler, and replaces hot functions in the background.
_WARM_UP_RUNS = 10


class Peer(NamedTuple):
    version: str
    run: Callable[[], None]
    # From before its code is imported to its first result.
    first_milliseconds: float


def install(folder: Path) -> None:
    os.environ["NODE_PATH"] = str(modules := folder.resolve() / "node_modules")
    if not all((modules / name).exists() for name in _PACKAGES):
        command = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", folder]
        subprocess.run([*command, *_PACKAGES], check=True)


@contextmanager
def started(
    peer: str,
    model: Path,
    feeds: Feeds,
    ours: Feeds,
    folder: Path,
    node: Sequence[str] = ("node",),
    warm_up: int = _WARM_UP_RUNS,
) -> Iterator[Peer]:
    """Its answers must be `ours`."""
    job = {"inputs": {}, "outputs": {name: str(folder / f"out{i}") for i, name in enumerate(ours)}}
    for i, (name, x) in enumerate(feeds.items()):
        x.tofile(file := folder / f"in{i}")
        job["inputs"][name] = {"shape": x.shape, "dtype": x.dtype.name, "file": str(file)}
    command = [*node, Path(__file__).with_name("wasm_peer.cjs"), peer, model, json.dumps(job)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:

        def answer() -> str:
            if not (line := process.stdout.readline()):
                raise SystemExit("Node stopped.")
            return line.strip()

        def run() -> None:
            print(file=process.stdin, flush=True)
            answer()

        version, first = answer(), float(answer())
        for name, file in job["outputs"].items():
            # The 1 makes the error absolute for outputs near zero, such as a score of 1e-9.
            both = (np.append(y, 1) for y in (ours[name], np.fromfile(file, np.float32)))
            require_agreement(f"{name} of {model.stem} in {peer}", *both)
        for _ in range(warm_up):
            run()
        yield Peer(version, run, first)
