"""`check` and `compare` do not pass what they never ran."""

import json
from pathlib import Path

import numpy as np
import pytest

from support.onnx_models import parsed

NEGATION = "(float[N] x) => (float[N] y) { y = Neg(x) }"


def test_check_says_what_is_wrong_and_what_it_did_not_reach(kernelry, npu):
    npu.implement("Abs", np.negative, dtypes=["uint64"])
    npu.implement("Neg", np.negative, supports=lambda call: False)
    done = kernelry("check", "--backend", "npu")
    assert done.status == 1 and "Abs: in uint64" in done.out
    assert "Neg: no sample reaches the kernel" in done.out
    done = kernelry("check", "Neg", "--backend", "npu", "--json")
    result = json.loads(done.out)
    assert (done.status, result["ok"]) == (1, False)
    assert "`supports` declines" in result["kernels"][0]["unchecked"][0]


def test_a_name_that_only_the_hook_takes_is_checked_there(kernelry):
    done = kernelry("check", "Neg", "--backend", "cpu", "--json")
    rows = [(k["name"], k["compiled"]) for k in json.loads(done.out)["kernels"]]
    assert (done.status, rows) == (0, [("Neg", True)])


@pytest.mark.parametrize(
    ("text", "shape", "words"),
    [
        ("(float[N] x) => (float[N] y) { y = Exp(x) }", "3", "Every node was forwarded"),
        ("(double[N] x) => (double[N] y) { y = Neg(x) }", "3", "Every node was forwarded"),
        ("(float[N] x) => (float[N] y) { y = Softmax(x) }", "3", "Every node was forwarded"),
        ("(float[N] x) => (float[N] y) { y = Identity(x) }", "3", "computes nothing"),
        (NEGATION, "0", "Every result is empty"),
    ],
)
def test_compare_does_not_agree_if_nothing_ran(kernelry, npu, text, shape, words):
    npu.implement("Neg", np.abs, dtypes=["float32"])
    Path("m.onnx").write_bytes(parsed(text))
    command = ("compare", "m.onnx", "--shape", shape, "--backend", "npu")
    done, result = kernelry(*command), json.loads(kernelry(*command, "--json").out)
    assert (done.status, result["ok"], result["on_device"]) == (1, False, 0)
    assert words in done.out and "agrees" not in done.out


def test_compare_counts_only_the_nodes_that_ran(kernelry, npu):
    npu.implement("Neg", np.negative)
    Path("m.onnx").write_bytes(parsed("(float[3] x) => (float[3] y) { e = Exp(x) y = Neg(e) }"))
    done = kernelry("compare", "m.onnx", "--backend", "npu")
    assert done.status == 0 and "on the 1 of 2 nodes that it ran" in done.out
