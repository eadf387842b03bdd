"""An op that divides gives a whole number where the exact result is one."""

import numpy as np
import pytest

import kernelry as kr
from support.tfjs.graph_models import call

N = np.arange(1.0, 257)
LEVELS = np.broadcast_to(N, (1, 7, 7, 256))
IMAGE = np.random.default_rng(0).integers(0, 256, (1, 42, 48, 1)) * 1.0
WINDOW = {"ksize": [1, 7, 7, 1], "strides": [1] * 4, "padding": "SAME"}
# Each volume has a whole mean, and its slices have not.
VOLUME = np.random.default_rng(0).integers(0, 256, (1, 3, 7, 1, 256)) * 1.0
VOLUME[0, 0, 0, 0] -= VOLUME.sum((0, 1, 2, 3)) % 21
FLAT, STRETCHED = LEVELS[:, :, :5], np.broadcast_to(N, (1, 23, 19, 256))
SHRINKING = np.array([[0.17, 0.01, 0, 0.02, 0.21, 0, 0, 0]])
CASES = [
    (call("ResizeBilinear", FLAT, [23, 19]), STRETCHED),
    (call("CropAndResize", FLAT, np.array([[0, 0.1, 0.9, 1]]), [0], [23, 19]), STRETCHED),
    (
        call(
            "ImageProjectiveTransformV3", FLAT, SHRINKING, [23, 19], 0.0, interpolation="BILINEAR"
        ),
        STRETCHED,
    ),
    *((call(op, N * 41, 41.0), N) for op in ("Div", "RealDiv", "DivNoNan", "FloorDiv")),
    (call("Mean", LEVELS, [1, 2]), N[None]),
    (call("AvgPool", LEVELS, **WINDOW), LEVELS),
    (
        call("AvgPool3D", VOLUME, ksize=[1, 3, 7, 1, 1], strides=[1] * 5, padding="VALID"),
        VOLUME.sum((1, 2), keepdims=True) // 21,
    ),
    (call("EuclideanNorm", np.outer(N, [3, 4]), 1), N * 5),
    (call("LinSpace", np.array(0.0), 147.0, 50), np.arange(50) * 3),
    (call("CropAndResize", IMAGE, np.array([[0.0, 0, 1, 1]]), [0], [42, 48]), IMAGE),
    (
        call(
            "Slice",
            call("ResizeBilinear", IMAGE[:, :1, :2], [1, 50], align_corners=True),
            [0, 0, 49, 0],
            [1] * 4,
        ),
        IMAGE[:, :1, 1:2],
    ),
]


@pytest.mark.parametrize(("case", "expected"), CASES, ids=[case.op for case, _ in CASES])
def test_floor_finds_the_whole_number(tmp_path, case, expected):
    folder, feeds, _ = call("Floor", case).written(tmp_path)
    np.testing.assert_array_equal(kr.load(folder).run(feeds)["y"], expected)
