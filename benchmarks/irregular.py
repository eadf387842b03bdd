"""cpu's numba kernels on one thread: non-max suppression beside ONNX Runtime, and scatter-add and
the max pool's gradient beside NumPy."""

import argparse
import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx

import kernelry as kr
import peers
from timing import interleave, require_agreement

# YOLOv5 at 640 by 640 pixels, with its usual thresholds.
_BOXES, _CLASSES, _OVERLAP = 25200, 80, 0.45
_FRAMES = 8
_SUPPRESSION = """<ir_version: 10, opset_import: ["": 19]>
detect (float[1,n,4] boxes, float[1,c,n] scores) => (int64[m,3] kept) {
    kept = NonMaxSuppression(boxes, scores, limit, overlap, least)
}"""


def scene(rng: np.random.Generator, classes: int) -> peers.Feeds:
    """A few dozen objects, each seen by 40 boxes. All other scores are near 0."""
    centres, sizes = rng.uniform(0, 640, (_BOXES, 2)), rng.uniform(8, 200, (_BOXES, 2))
    scores = rng.random((classes, _BOXES)) ** 8 / 100
    for own in rng.choice(_BOXES, (rng.integers(5, 40), 40), replace=False):
        centres[own] = centres[own[0]] + sizes[own[0]] * rng.normal(0, 0.08, (40, 2))
        sizes[own] = sizes[own[0]] * rng.uniform(0.8, 1.25, (40, 2))
        scores[rng.integers(classes), own] = rng.uniform(0.1, 0.95, 40)
    boxes = np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)
    return {"boxes": np.float32(boxes[None]), "scores": np.float32(scores[None])}


def clutter(rng: np.random.Generator, classes: int) -> peers.Feeds:
    """Three quarters of all scores pass the threshold."""
    return scene(rng, classes) | {"scores": rng.random((1, classes, _BOXES), np.float32)}


def report(
    name: str, ours: Callable[[], object], peer: Callable[[], object], seconds: float
) -> None:
    timings = interleave({"ours": ours, "peer": peer}, seconds)
    times = " | ".join(f"{timings.median(each) * 1e3:.3f}" for each in ("ours", "peer"))
    print(f"| {name} | {times} | {timings.ratio('ours', 'peer'):.2f} |", flush=True)


def suppression(make: Callable[..., peers.Feeds], classes: int, limit: int, seconds: float) -> None:
    file = onnx.parser.parse_model(_SUPPRESSION)
    weights = {
        "limit": np.int64([limit]),
        "overlap": np.float32([_OVERLAP]),
        "least": np.float32([0.25]),
    }
    file.graph.initializer.extend(
        onnx.numpy_helper.from_array(x, name) for name, x in weights.items()
    )
    model, session = (
        kr.load(file.SerializeToString()),
        peers.onnx_runtime(file.SerializeToString(), 1),
    )
    rng, name = np.random.default_rng(0), f"{make.__name__}, {classes} x {_BOXES}, up to {limit}"
    frames = [make(rng, classes) for _ in range(_FRAMES)]
    for frame in frames:
        require_agreement(name, model.run(frame)["kept"], session.run(None, frame)[0], 0)
    ours, theirs = itertools.cycle(frames), itertools.cycle(frames)
    report(name, lambda: model.run(next(ours)), lambda: session.run(None, next(theirs)), seconds)


def beside_numpy(name: str, function: Callable[[], kr.Tensor], seconds: float) -> None:
    def in_numpy() -> kr.Tensor:
        with kr.use_backend("reference"):
            return function()

    require_agreement(name, function().numpy(), in_numpy().numpy())
    report(name, function, in_numpy, seconds)


def loops(seconds: float) -> None:
    rng = np.random.default_rng(0)

    def floats(*shape: int) -> kr.Tensor:
        return kr.asarray(rng.standard_normal(shape, np.float32))

    for entries, width, count in ((30000, 384, 4096), (10000, 64, 100000)):
        operands = floats(entries, width), rng.integers(0, entries, count), floats(count, width)
        name = f"Scatter-add of {count} rows into {entries} x {width}"
        beside_numpy(name, partial(kr.scatter_add, *operands), seconds)
    inputs = {"x": floats(8, 112, 112, 64), "dy": floats(8, 56, 56, 64)}
    attrs = {"window": (3, 3), "strides": (2, 2), "padding": ((0, 1), (0, 1))}
    gradient = partial(kr.run_kernel, "MaxPoolGrad", inputs, attrs)
    beside_numpy("The gradient of ResNet's max pool, batch 8", gradient, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="for each row")
    seconds = parser.parse_args().seconds
    kr.flags.num_threads = 1
    print("| Non-max suppression | ms | ONNX Runtime | Ratio |\n" + "|---" * 4 + "|")
    for make, classes in itertools.product((scene, clutter), (_CLASSES, 1)):
        suppression(make, classes, 100, seconds)
    suppression(scene, _CLASSES, 2**63 - 1, seconds)
    suppression(clutter, 1, 2**63 - 1, seconds)
    print("\n| Kernel | ms | NumPy | Ratio |\n" + "|---" * 4 + "|")
    loops(seconds)


if __name__ == "__main__":
    main()
