"""What a first call costs beyond a repeat, over unseen shapes: `new_shapes.py MODEL.onnx ...`.

A model of tokens gets sequence lengths. An image model, in NCHW, has its height and width made
free. Each starts with no compiled kernels but those of one call at its usual size.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import kernelry as kr
from models import seeded_inputs
from peers import Feeds, onnx_runtime
from timing import processor, require_agreement


def with_free_size(path: Path) -> bytes:
    model = onnx.load(path)
    for value in model.graph.input:
        if len(lengths := value.type.tensor_type.shape.dim) == 4:
            lengths[2].dim_param, lengths[3].dim_param = "height", "width"
    del model.graph.value_info[:]
    return model.SerializeToString()


def unseen(usual: Feeds, options: argparse.Namespace) -> Iterator[Feeds]:
    """The usual inputs, repeated or cut to other sizes, in random order."""
    rng, shape = np.random.default_rng(0), next(iter(usual.values())).shape
    if len(shape) == 4:
        sides = range(options.sides[0], options.sides[1] + 1)
        shapes = [(*shape[:2], height, width) for height in sides for width in sides]
    else:
        shapes = [(shape[0], length) for length in range(2, options.longest + 1)]
    for new in rng.permutation([each for each in shapes if each != shape])[: options.count]:
        yield {name: np.resize(array, new) for name, array in usual.items()}


def extra_milliseconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    between = time.perf_counter()
    run()
    return (2 * between - start - time.perf_counter()) * 1e3


def resident_mebibytes() -> int:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) >> 10


def print_row(path: Path, options: argparse.Namespace) -> None:
    usual, data = seeded_inputs(kr.load(path)), with_free_size(path)
    model = kr.load(data)
    model.run(usual)
    ours, theirs, resident = [], [], []
    for feeds in unseen(usual, options):
        ours.append(extra_milliseconds(partial(model.run, feeds)))
        resident.append(resident_mebibytes())
    # Afterwards, so that its memory is not counted as ours.
    session = onnx_runtime(data, options.threads)
    session.run(None, usual)
    for feeds in unseen(usual, options):
        theirs.append(extra_milliseconds(partial(session.run, None, feeds)))
        if len(theirs) % 20 == 2:
            pairs = zip(model.run(feeds).values(), session.run(None, feeds), strict=True)
            for y, expected in pairs:
                require_agreement(path.stem, y, expected)
    figures = [*np.percentile(ours, [50, 95, 100]), *np.percentile(theirs, [50, 95])]
    growth = resident[-1] - resident[len(resident) // 2]
    print(f"| {path.stem} | {' | '.join(f'{x:.1f}' for x in figures)} | {growth} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--longest", type=int, default=256, help="in tokens")
    parser.add_argument("--sides", type=int, nargs=2, default=[64, 320], help="least and most")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--row", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.row is not None:
        with (
            tempfile.TemporaryDirectory() as cache,
            kr.flags.override(num_threads=options.threads, cache_dir=cache),
        ):
            print_row(options.models[options.row], options)
        return
    print(f"{processor()}, {options.threads} threads, {options.count} shapes, extra ms\n")
    titles = ["Model", "Median", "95%", "Most", "onnxruntime, median", "onnxruntime, 95%"]
    print(f"| {' | '.join(titles)} | Growth over the last half, MiB |\n{'|---' * 7}|", flush=True)
    # A process for each, so that none finds another's kernels.
    for row in range(len(options.models)):
        subprocess.run([sys.executable, *sys.argv, "--row", str(row)], check=True)


if __name__ == "__main__":
    main()
