"""The results that TF.js gives for the fused ops."""

import numpy as np
import pytest

import kernelry as kr
from support.fused_cases import CASES, array
from support.oracles import assert_close
from support.routes import run, run_jitted

OPS = {
    "matmul": ("_FusedMatMul", kr.fused.matmul),
    "conv2d": ("FusedConv2D", kr.fused.conv2d),
    "depthwise_conv2d": ("FusedDepthwiseConv2D", kr.fused.depthwise_conv2d),
    "batch_norm": ("FusedBatchNorm", kr.nn.batch_norm),
}


def test_the_cases_are_there():
    assert {case["op"] for case in CASES} == set(OPS)


@pytest.mark.parametrize("mode", ["eager", "jit"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_fused_case(backend, case, mode):
    kernel, function = OPS[case["op"]]
    inputs = {name: array(tensor) for name, tensor in case["inputs"].items()}
    if mode == "eager":
        y = run(kernel, function, **inputs, **case["attrs"])
    else:
        # As in a model, all but the first input are constants.
        first = inputs.pop("a" if case["op"] == "matmul" else "x")
        y = run_jitted(kernel, lambda x: function(x, **inputs, **case["attrs"]), first)
    assert y.dtype == np.float32
    assert_close(y, array(case["output"]), 1e-5)
