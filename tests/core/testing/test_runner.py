"""The conformance runner passes right kernels and catches broken ones."""

import numpy as np
import pytest

import kernelry as kr
from kernelry.testing import check_backend, samples
from support import oracles
from support.mock_backend import batch_matmul


def relu(x):
    return np.maximum(x, 0)


def problem_of(report):
    assert not report
    (result,) = report.kernels
    return result.failures[0].problem


def test_right_kernels_pass(npu):
    npu.implement("BatchMatMul", batch_matmul)
    npu.implement("Relu", relu)
    report = check_backend("npu")
    assert report, report
    counts = [(k.name, k.passed, k.declined) for k in report.kernels]
    assert counts == [(name, len(samples(name)), 0) for name in ("BatchMatMul", "Relu")]
    assert not npu.buffers


def conv(**wrong):
    def kernel(x, filter, **attrs):
        shape = oracles.conv2d(x, filter, **attrs).shape
        changed = {key: change(attrs[key]) for key, change in wrong.items()}
        return oracles.conv2d(x, filter, **attrs | changed)[:, : shape[1], : shape[2]]

    return kernel


def fused_without_bias(a, b, *parameters, transpose_a, transpose_b, **activation):
    weights = parameters[-1] if parameters else None
    return oracles.activate(
        batch_matmul(a, b, transpose_a, transpose_b), **activation, prelu_weights=weights
    )


def wrong_past_a_tile(a, b, **flips):
    y = batch_matmul(a, b, **flips)
    y[:, 64:, 128:] = 0
    return y


def naive_softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


BROKEN = {
    "bias ignored": ("_FusedMatMul", fused_without_bias),
    "transpose ignored": ("BatchMatMul", lambda a, b, **flips: a @ b),
    "past a tile": ("BatchMatMul", wrong_past_a_tile),
    "a little off": ("BatchMatMul", lambda a, b, **flips: batch_matmul(a, b, **flips) * 1.001),
    "dilation ignored": ("Conv2D", conv(dilations=lambda _: (1, 1))),
    "padding swapped": ("Conv2D", conv(padding=lambda pairs: [p[::-1] for p in pairs])),
    "NaN dropped": ("Relu", lambda x: np.fmax(x, 0)),
    "infinity made NaN": ("Relu", lambda x: x * (x > 0)),
    "relu6 by difference": ("Relu6", lambda x: relu(x) - relu(x - 6)),
    "softmax overflows": ("Softmax", naive_softmax),
    "no broadcasting": ("Add", lambda a, b: a + np.resize(b, a.shape)),
    "ties": ("Less", np.less_equal),
    "wrong shape": ("Relu", lambda x: relu(x).ravel()),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_kernel_is_caught(npu, fault):
    npu.implement(*BROKEN[fault], dtypes=["float32"])
    report = check_backend("npu")
    assert not report
    assert report.kernels[0].passed, "the fault should spare some samples"


def test_numpy_warnings_about_the_samples_are_no_fault(npu):
    kr.register_kernel("Log", "npu")(lambda call: npu.upload(np.log(call.inputs["x"].numpy())))
    report = check_backend("npu")
    assert report, report


def test_the_small_route_does_not_hide_a_kernel(make_backend):
    make_backend(small_call_limit=10**9).implement("Add", np.subtract)
    assert "elements are wrong" in problem_of(check_backend("npu"))


def test_a_changed_input_is_caught(npu):
    npu.implement("Relu", lambda x: np.maximum(x, 0, out=x))
    assert "changed its input 'x'" in problem_of(check_backend("npu"))


def test_a_leaked_tensor_is_caught(npu):
    kept = []
    npu.implement("Relu", lambda x: kept.append(kr.asarray(x)) or relu(x))
    assert "leaks 1 tensors" in problem_of(check_backend("npu"))


def test_a_leaked_handle_is_caught(npu):
    @kr.register_kernel("Relu", "npu")
    def leaky(call):
        npu.upload(np.zeros(4))
        return npu.upload(relu(call.inputs["x"].numpy()))

    assert "leaks handles" in problem_of(check_backend("npu"))


def test_a_leaked_address_is_caught_where_results_are_not_uploaded(npu):
    npu.implement("Relu", lambda x: npu.upload(np.zeros(4)) and relu(x))
    assert "never freed" in problem_of(check_backend("npu"))


def test_a_wrong_dtype_is_caught(make_backend):
    make_backend(host_memory=True)
    kr.register_kernel("Relu", "npu")(lambda call: np.float64(relu(call.inputs["x"].data).real))
    assert "returned dtype float64" in problem_of(check_backend("npu"))


def test_declined_samples_are_not_passes(npu):
    npu.implement("Relu", relu, dtypes=["float32"], supports=lambda c: c.inputs["x"].ndim == 1)
    npu.implement("Exp", np.negative, supports=lambda call: False)
    report = check_backend("npu")
    taken = sum(i["x"].ndim == 1 and i["x"].dtype == np.float32 for i, _ in samples("Relu"))
    counts = [(k.passed, k.declined) for k in report.kernels]
    assert counts == [(0, len(samples("Exp"))), (taken, len(samples("Relu")) - taken)]
    assert "unchecked: all declined" in str(report)


def test_any_route_checks_decompositions(npu):
    npu.implement("BatchMatMul", lambda a, b, **flips: 2 * batch_matmul(a, b, **flips))
    assert check_backend("npu", ["Conv2D"]).kernels[0].passed == 0
    assert not check_backend("npu", ["Conv2D"], any_route=True)


def test_a_low_precision_device_can_widen_the_tolerance(npu):
    npu.implement(
        "BatchMatMul", lambda a, b, **flips: batch_matmul(a, b, **flips) * 1.001, dtypes="float32"
    )
    assert check_backend("npu", tolerances={"float32": 2e-3})
    assert not check_backend("npu", tolerances={"float32": 2e-4})


def test_a_device_that_stores_float16(make_backend):
    npu = make_backend(stores=np.float16)
    for name, function in (("BatchMatMul", batch_matmul), ("Exp", np.exp), ("Less", np.less)):
        npu.implement(name, function)
    assert not check_backend("npu")
    report = check_backend("npu", stored_as="float16")
    assert report, report


@pytest.mark.parametrize("fault", ["NaN dropped", "past a tile", "dilation ignored"])
def test_the_report_shows_the_smallest_failing_call_as_code(npu, fault):
    npu.implement(*BROKEN[fault], dtypes=["float32"])
    report = check_backend("npu")
    failures = report.kernels[0].failures
    assert failures[0].size == min(failure.size for failure in failures)
    assert all(line in str(report) for line in failures[0].code.splitlines())
    pasted = {}
    exec(failures[0].code, pasted)
    with kr.use_backend("reference"):
        right = kr.run_kernel(BROKEN[fault][0], pasted["inputs"], pasted["attrs"])
    assert not np.allclose(pasted["result"], right, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize(("power", "passes"), [(3, True), (2, False)])
def test_a_custom_op_is_checked_against_its_decomposition(npu, declare_op, power, passes):
    cube = kr.Decomposition(lambda inputs, attrs: inputs["x"] * kr.square(inputs["x"]))
    declare_op("Cube", decompositions=[cube], samples=lambda rng: [({"x": [2.0, -3.0]}, {})])
    npu.implement("Cube", lambda x: x**power)
    assert bool(check_backend("npu")) == passes


def test_a_custom_op_with_no_oracle_or_no_samples_does_not_pass(npu, declare_op):
    declare_op("Alone", samples=lambda rng: [({"x": [1.0]}, {})])
    declare_op("Bare")
    for name in ("Alone", "Bare"):
        npu.implement(name, np.negative)
    assert "nothing to be compared with" in problem_of(check_backend("npu", ["Alone"]))
    assert "unchecked: no samples" in str(check_backend("npu", ["Bare"]))
