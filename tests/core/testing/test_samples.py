"""The samples reach the places where kernels commonly go wrong."""

import numpy as np
import pytest

import kernelry as kr
from kernelry.testing import check_backend, samples

CONVOLUTIONS = ("Conv2D", "FusedConv2D", "DepthwiseConv2dNative", "FusedDepthwiseConv2D")
WINDOWED = (*CONVOLUTIONS, "MaxPool", "AvgPool")
FUSED = ("_FusedMatMul", "FusedConv2D", "FusedDepthwiseConv2D")


def right(name, inputs, attrs):
    with kr.use_backend("reference"):
        return np.array(kr.run_kernel(name, inputs, attrs))


def results(name, seed=0):
    """The attributes and the result of each float32 sample that has elements."""
    for inputs, attrs in samples(name, seed):
        y = right(name, inputs, attrs)
        if y.dtype == np.float32 and y.size:
            yield attrs, y


@pytest.mark.parametrize(
    ("name", "axes"),
    [*((name, (1, 2, 3)) for name in WINDOWED), ("FusedBatchNorm", (-1,)), ("Transpose", (0, -1))],
)
def test_results_reach_past_a_tile(name, axes):
    found = [y for _, y in results(name) if y.ndim]
    for axis in axes:
        assert any(np.moveaxis(y, axis, 0)[32:].any() for y in found), f"axis {axis}"


@pytest.mark.parametrize("name", WINDOWED)
def test_a_window_is_7_by_7(name):
    assert (7, 7) in [a.get("window") or i["filter"].shape[:2] for i, a in samples(name)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", FUSED)
def test_fused_activations_meet_their_hard_cases(name, seed):
    found = list(results(name, seed))
    assert {"relu", "relu6"} <= {a["activation"] for a, y in found if np.isnan(y).any()}
    assert any(a["activation"] == "leakyrelu" and a["leakyrelu_alpha"] > 1 for a, _ in found)


@pytest.mark.parametrize(
    "wrong", [lambda x: np.floor(x + 0.5), lambda x: np.trunc(x + np.copysign(0.5, x))]
)
def test_round_is_checked_on_ties(npu, wrong):
    npu.implement("Round", wrong, dtypes=["float32"])
    (result,) = check_backend("npu").kernels
    assert result.passed and result.failures
