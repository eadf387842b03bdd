"""Time exports on one thread: `export.py MODEL.onnx ...`. Needs `node`, `npm` and `cc`.

The web's stands beside onnxruntime-web under Node, and the object beside cpu. Lengths stay free.
"""

import argparse
import ctypes
import shlex
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import kernelry as kr
from models import seeded_inputs
from node_peers import install, started
from peers import Feeds
from timing import interleave, processor, require_agreement

_STARTS = 5


def aligned(size: int) -> np.ndarray:
    block = np.zeros(size + 64, np.uint8)
    return block[-block.ctypes.data % 64 :][:size]


def linked(folder: Path, model: kr.Model, feeds: Feeds, ours: Feeds) -> Callable[[], int]:
    subprocess.run(["cc", "-shared", "-o", "model.so", "model.o"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "model.so"))
    library.model_arena_bytes.restype = ctypes.c_size_t
    first = model.inputs[0]
    axes = zip(feeds[first.name].shape, first.shape, strict=True)
    lengths = np.int64([n for n, fixed in axes if fixed is None])
    weights = aligned((folder / "weights.bin").stat().st_size)
    weights[:] = np.fromfile(folder / "weights.bin", np.uint8)
    results = [np.empty_like(y) for y in ours.values()]
    tables = [np.uintp([x.ctypes.data for x in each]) for each in (feeds.values(), results)]
    arena = aligned(library.model_arena_bytes(lengths.ctypes))
    arguments = [x.ctypes for x in (weights, arena, lengths, *tables)]
    if error := library.model_run(*arguments):
        raise SystemExit(f"The object gave error {error}.")
    for name, y in zip(ours, results, strict=True):
        require_agreement(f"{name} from C", y, ours[name])
    return lambda results=results: library.model_run(*arguments)


def compare(path: Path, scratch: Path, options: argparse.Namespace) -> None:
    model, folders = kr.load(path), {x: scratch / f"{path.stem}-{x}" for x in ("wasm", "native")}
    ours = model.run(feeds := seeded_inputs(model))
    for target, folder in folders.items():
        kr.export(model, folder, target=target)
    sources, firsts = {"export": folders["wasm"], "onnxruntime-web": path}, ([], [])
    jobs = [(*pair, feeds, ours, scratch, shlex.split(options.node)) for pair in sources.items()]
    for _ in range(_STARTS):
        for job, times in zip(jobs, firsts, strict=True):
            with started(*job, warm_up=0) as peer:
                times.append(peer.first_milliseconds)
    with started(*jobs[0]) as export, started(*jobs[1]) as peer:
        web = interleave({"export": export.run, "peer": peer.run}, options.seconds)
    runs = {
        "object": linked(folders["native"], model, feeds, ours),
        "cpu": lambda: model.run(feeds),
    }
    native = interleave(runs, options.seconds)
    sizes = {file.name: file.stat().st_size for file in folders["wasm"].iterdir()}
    cells = [
        path.stem,
        f"{(sizes['model.mjs'] + sizes['model.relaxed.wasm']) / 1e3:.0f}",
        f"{sizes['weights.bin'] / path.stat().st_size:.2f}",
        f"{web.ratio('export', 'peer'):.2f}",
        ", ".join(f"{statistics.median(times):.0f}" for times in firsts),
        f"{native.ratio('object', 'cpu'):.2f}",
        f"{export.version}; {peer.version}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--node", default="node", help="the command, with any flags")
    parser.add_argument("--seconds", type=float, default=6, help="for each model and target")
    parser.add_argument("--packages", type=Path, help="a folder that keeps the peers between runs")
    options = parser.parse_args()
    kr.flags.num_threads = 1
    with tempfile.TemporaryDirectory() as scratch:
        install(options.packages or Path(scratch))
        print(f"{processor()}, one thread\n")
        print("| Model | Code, KB | Weights | Web | First result, ms | Object | |")
        print("|---" * 7 + "|")
        for path in options.models:
            compare(path, Path(scratch), options)


if __name__ == "__main__":
    main()
