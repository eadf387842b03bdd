"""The five routes of a call, and their records."""

import numpy as np
import pytest

import kernelry as kr
from kernelry.testing import check_backend
from support import oracles
from support.mock_backend import batch_matmul, routes_of
from support.routes import BUILT_IN


def fail(*arrays, **attrs):
    raise RuntimeError("out of order")


def by_calling(name):
    return kr.Decomposition(lambda inputs, attrs: kr.run_kernel(name, inputs), needs=(name,))


def test_native(npu):
    npu.implement("Add", np.add)
    y, routes = routes_of(kr.add, [1.0], [2.0])
    assert (float(y), y.device, routes) == (3, "npu", [("Add", "npu", "native")])


def test_forwarded_results_belong_to_the_backend_and_feed_its_kernels(npu):
    npu.implement("Neg", np.negative)
    y, routes = routes_of(kr.add, [1, 2], [3, 4])
    assert (y.device, y.dtype, routes) == ("npu", kr.int64, [("Add", "reference", "forwarded")])
    assert npu.uploads == 0
    assert (-y).numpy().tolist() == [-4, -6]


def test_the_backend_stays_current_after_a_forwarded_call_raises(npu):
    with pytest.raises(IndexError):
        kr.take([1.0], [5])
    assert kr.get_backend() == "npu"


def test_dtypes_and_supports_decide_each_call(npu):
    npu.implement("Neg", np.negative, dtypes=["float32"], supports=lambda c: c.inputs["x"].size < 3)
    with kr.profile() as profile:
        for x in ([1.0], [1], [1.0] * 3):
            np.testing.assert_array_equal(kr.negative(x), np.negative(x))
    assert [record.route for record in profile.records] == ["native", "forwarded", "forwarded"]
    assert "int64" in profile.records[1].reason
    assert "does not support" in profile.records[2].reason


def test_supports_sees_no_data_and_is_asked_once(npu):
    asked = []
    npu.implement("Neg", np.negative, supports=lambda call: not asked.append(call.inputs["x"]))
    for value in (1.0, 2.0):
        kr.negative([value])
    (x,) = asked
    assert (x.shape, x.dtype, hasattr(x, "data")) == ((1,), kr.float32, False)


def test_decomposed_comes_before_forwarded(npu):
    npu.implement("Maximum", np.maximum)
    y, routes = routes_of(kr.nn.relu, [-1.0, 2.0])
    assert y.numpy().tolist() == [0, 2]
    assert routes == [("Relu", "npu", "decomposed"), ("Maximum", "npu", "native")]


def test_any_decomposition_is_the_last_resort(npu, declare_op):
    declare_op("Opposite", decompositions=[by_calling("Neg")])
    y, routes = routes_of(kr.run_kernel, "Opposite", {"x": 2.0})
    assert float(y) == -2
    assert routes == [("Opposite", "npu", "decomposed"), ("Neg", "reference", "forwarded")]


def test_a_chain_of_forwarding_records_the_first_hop_and_the_last_backend(make_backend):
    make_backend("middle").implement("Maximum", np.maximum)
    make_backend(forward_to="middle")
    with kr.use_backend("npu"):
        y, routes = routes_of(lambda: -kr.nn.relu([3.0]))
    assert (float(y), y.device) == (-3, "npu")
    assert routes == [
        ("Relu", "middle", "decomposed"),
        ("Maximum", "middle", "forwarded"),
        ("Neg", "reference", "forwarded"),
    ]


def test_forwarding_in_a_circle_is_an_error(make_backend):
    make_backend("other", forward_to="npu")
    make_backend(forward_to="other")
    with kr.use_backend("npu"), pytest.raises(kr.BackendError, match="npu -> other -> npu"):
        kr.negative(1.0)


def test_an_exception_in_a_kernel_is_not_hidden_by_forwarding(npu):
    npu.implement("Neg", fail)
    with kr.flags.override(strict=False), pytest.raises(RuntimeError, match="out of order"):
        kr.negative(1.0)


def test_decomposition_cycles_end(npu, declare_op):
    declare_op("Ping", decompositions=[by_calling("Pong")])
    declare_op("Pong", decompositions=[by_calling("Ping")])
    with pytest.raises(kr.KernelNotFoundError, match=r"Ping.*register_kernel"):
        kr.run_kernel("Ping", {"x": 1.0})
    npu.implement("Pong", np.negative)
    assert float(kr.run_kernel("Ping", {"x": 1.0})) == -1


def test_a_decomposition_that_recurses_on_ever_new_shapes_ends(npu, declare_op):
    def grow(inputs, attrs):
        return kr.run_kernel("Grow", {"x": kr.pad(inputs["x"], (0, 1))})[:-1]

    declare_op("Grow", decompositions=[kr.Decomposition(grow, needs=("Grow",))])
    with pytest.raises(kr.KernelNotFoundError, match="Grow"):
        kr.run_kernel("Grow", {"x": [1.0]})


def test_a_decomposition_must_keep_the_shape_rule(declare_op):
    declare_op("Same", decompositions=[kr.Decomposition(lambda inputs, _: kr.sum(inputs["x"]))])
    with pytest.raises(kr.ShapeError, match=r"Same.*float32\[\].*float32\[2\]"):
        kr.run_kernel("Same", {"x": [1.0, 2.0]})


def test_upload_and_download_alone_run_every_op(npu):
    report = check_backend("npu", BUILT_IN, any_route=True)
    assert report, report
    assert {k.name for k in report.kernels if k.passed and not k.declined} == BUILT_IN


@pytest.mark.parametrize("name", ["conv2d", "depthwise_conv2d"])
def test_batch_matmul_alone_does_convolutions(npu, rng, name):
    npu.implement("BatchMatMul", batch_matmul)
    x, filter = rng.random((2, 7, 6, 3), np.float32), rng.random((3, 2, 3, 4), np.float32) - 0.5
    geometry = {"strides": (2, 1), "padding": "same"}
    y, routes = routes_of(getattr(kr.fused, name), x, filter, 0.5, activation="relu", **geometry)
    want = oracles.activate(getattr(oracles, name)(x, filter, **geometry) + 0.5, "relu")
    oracles.assert_close(y.numpy(), want)
    assert routes.count(("BatchMatMul", "npu", "native")) == 1
    assert {route for kernel, _, route in routes if "Conv" in kernel} == {"decomposed"}


def test_refusing_the_activation_keeps_the_product(npu):
    def linear(a, b, bias=0, *, transpose_a, transpose_b, **activation):
        return batch_matmul(a, b, transpose_a, transpose_b) + bias

    npu.implement("_FusedMatMul", linear, supports=lambda c: c.attrs["activation"] == "linear")
    y, routes = routes_of(kr.fused.matmul, [[[2.0]]], [[[3.0, 4.0]]], [-1, 0], activation="relu6")
    assert y.numpy().tolist() == [[[5, 6]]]
    assert ("_FusedMatMul", "npu", "native") in routes
    assert routes[-1] == ("Relu6", "reference", "forwarded")


PRIMITIVES = {
    "BatchMatMul": batch_matmul,
    "Add": np.add,
    "Sub": np.subtract,
    "Multiply": np.multiply,
    "RealDiv": np.divide,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Less": np.less,
    "Select": np.where,
    "Neg": np.negative,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Sqrt": np.sqrt,
    "Sum": lambda x, axes, keep_dims: x.sum(axes, keepdims=keep_dims),
    "Max": lambda x, axes, keep_dims: x.max(axes, keepdims=keep_dims),
}


@pytest.mark.parametrize(
    "kernel",
    [
        *("_FusedMatMul", "Conv2D", "FusedConv2D", "DepthwiseConv2dNative", "FusedDepthwiseConv2D"),
        *("Relu", "Relu6", "Elu", "Sigmoid", "Prelu", "LeakyRelu"),
        *("FusedBatchNorm", "Softmax", "Mean"),
    ],
)
def test_each_decomposition_is_right(npu, kernel):
    for name, function in PRIMITIVES.items():
        npu.implement(name, function)
    report, routes = routes_of(check_backend, "npu", [kernel], any_route=True)
    assert report, report
    assert {route for name, where, route in routes if name == kernel} == {"decomposed", "native"}


def test_depthwise_convolution_from_elementwise_kernels(npu):
    def strided(x, begin, size, strides):
        return x[
            np.ix_(*(b + s * np.arange(n) for b, n, s in zip(begin, size, strides, strict=True)))
        ]

    for name, function in (("Slice", strided), ("Multiply", np.multiply), ("Add", np.add)):
        npu.implement(name, function)
    report, routes = routes_of(check_backend, "npu", ["DepthwiseConv2dNative"], any_route=True)
    assert report, report
    assert ("DepthwiseConv2dNative", "reference", "forwarded") not in routes


class TestSmallRoute:
    @pytest.fixture(autouse=True)
    def limited(self, npu):
        npu.small_call_limit = 4
        npu.implement("Add", np.add)

    def test_it_does_not_touch_the_device(self, npu):
        y, routes = routes_of(kr.add, [1.0] * 3, 2.0)
        assert (y.device, routes, npu.uploads) == ("npu", [("Add", "reference", "small")], 0)

    def test_inputs_and_outputs_must_all_be_small(self):
        for a, b in (([1.0] * 4, 1.0), ([[1.0], [2.0]], [1.0, 2.0])):
            assert routes_of(kr.add, a, b)[1] == [("Add", "npu", "native")]

    def test_the_flag_and_inputs_on_the_device_switch_it_off(self):
        with kr.flags.override(small_route=False):
            y = kr.add(1.0, 2.0)
        assert routes_of(kr.add, y, y)[1] == [("Add", "npu", "native")]

    def test_it_never_bypasses_an_override(self, npu):
        npu.implement("Add", np.subtract, override=True)
        assert float(kr.add(1.0, 2.0)) == -1
        kr.unregister_kernel("Add", "npu")
        assert routes_of(kr.add, 1.0, 2.0)[1] == [("Add", "reference", "small")]

    def test_it_forwards_only_to_a_kernel_that_exists(self, npu, declare_op):
        declare_op("Special")
        npu.implement("Special", np.negative)
        assert routes_of(kr.run_kernel, "Special", {"x": 1.0})[1] == [("Special", "npu", "native")]

    def test_if_it_fails_the_native_kernel_runs_with_one_warning(self, npu, make_backend):
        make_backend("broken").implement("Add", fail)
        npu.forward_to = "broken"
        with pytest.raises(RuntimeError, match="out of order"):
            kr.add(1.0, 2.0)
        with kr.flags.override(strict=False), pytest.warns(match="Add.*out of order") as caught:
            assert [float(kr.add(1.0, 2.0)) for _ in range(3)] == [3] * 3
        assert len(caught) == 1

    def test_it_is_no_fallback(self):
        with kr.flags.override(fallback="error"):
            assert float(kr.add(1.0, 2.0)) == 3


@pytest.mark.parametrize("attributes", [{}, {"host_memory": True, "forward_to": "cpu"}])
def test_fallback_names_the_kernel_and_the_reason(make_backend, attributes):
    make_backend(**attributes)
    with kr.use_backend("npu"):
        with kr.flags.override(fallback="warn"), pytest.warns(match="Neg.*'npu' has no Neg"):
            assert float(kr.negative(1.0)) == -1
        with (
            kr.flags.override(fallback="error"),
            pytest.raises(kr.KernelNotFoundError, match="Neg"),
        ):
            kr.negative(1.0)


def test_cpu_to_reference_is_no_fallback():
    with kr.use_backend("cpu"), kr.flags.override(fallback="error", small_route=False):
        assert routes_of(kr.negative, np.int8(1))[1] == [("Neg", "reference", "forwarded")]


def test_the_profile_counts_bytes_waits_and_prints(npu):
    waits = []
    npu.synchronize = lambda: waits.append(1)
    npu.implement("Neg", np.negative)
    x = kr.asarray([1.0] * 8)
    with kr.profile() as outer:
        y = kr.negative(x)
        with kr.profile() as inner:
            kr.negative(x), kr.exp(y)
    assert [record.bytes_moved for record in outer.records] == [32, 0, 32]
    assert inner.records == outer.records[1:]
    assert waits and all(record.seconds > 0 for record in outer.records)
    assert "'npu' has no Exp kernel" in str(outer)


def test_check_numerics_names_the_first_kernel_that_makes_a_nan(npu):
    npu.implement("Sqrt", np.sqrt)
    with kr.flags.override(check_numerics=True):
        assert np.isnan(float(kr.exp(np.nan)))
        for f in (lambda x: kr.exp(kr.sqrt(-x)), kr.jit(lambda x: kr.exp(kr.sqrt(-x)))):
            with pytest.raises(FloatingPointError, match=r"Sqrt.*'npu'"):
                f(kr.asarray(1.0))
