"""What the optimizer must not spend: digits, memory and time."""

import numpy as np
import pytest

import kernelry as kr
from support.rewrites import kernels, normal, optimized, positive

W = normal(256, 16)


@pytest.mark.parametrize(("centre", "spread"), [(200, 0.01), (37, 0.1)])
def test_centred_data_keeps_its_digits(centre, spread):
    x = centre + spread * normal(32, 256)
    optimized(lambda x: (x - centre) @ W, x, expected=(np.float64(x) - centre) @ W)


@pytest.mark.parametrize("scale", [1, 0.1, 0.001])
def test_a_batch_norm_with_a_far_mean_keeps_its_digits(scale):
    x, ones = 100 + 0.1 * normal(32, 256), np.ones(256, np.float32)

    def f(x):
        return kr.nn.batch_norm(x, 100 * ones, ones / 64, scale=scale * ones, epsilon=0) @ W / scale

    optimized(f, x, expected=(np.float64(x) - 100) * 8 @ W)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * positive(2048) + normal(2048, 1),
        lambda x: kr.nn.batch_norm(x, normal(2048, 1), positive(2048)),
    ],
)
def test_a_row_and_a_column_do_not_become_a_matrix(f):
    graph = kr.graph.optimize(kr.graph.trace(f, np.zeros((2048, 2048), np.float32)))
    constants = [value for node in graph.nodes for value in node.operands() if value.is_constant]
    assert sum(value.constant.size for value in constants) <= 3 * 2048


@pytest.fixture
def tanh_calls():
    calls = []

    @kr.register_kernel("Tanh", "reference", override=True)
    def counted(call):
        calls.append(call.name)
        return np.tanh(call.inputs["x"].data)

    yield calls
    kr.unregister_kernel("Tanh", "reference")


def test_each_constant_of_a_chain_is_computed_once(tanh_calls):
    def f(x):
        c = kr.asarray(normal(5000))
        for _ in range(100):
            c = kr.tanh(c)
            x = kr.exp(x + c)
        return x

    kr.graph.optimize(kr.graph.trace(f, normal(5000)))
    assert len(tanh_calls) == 100


def test_a_weight_that_is_sliced_many_times_is_computed_once(tanh_calls):
    def f(x):
        w = kr.tanh(normal(8, 128, 128))
        return sum(x @ w[i] for i in range(8))

    kr.jit(f)(normal(3, 128))
    assert len(tanh_calls) == 1


def test_a_scale_collapses_from_either_side():
    assert kernels(optimized(lambda x: 2 * x + 1, normal(3, 4))) == "FusedBatchNorm"


def test_a_square_is_not_a_power():
    assert kernels(optimized(lambda x: x**2 + x**3, normal(3, 4))) == "Square Pow Add"


def test_picking_channels_does_not_stop_transposes():
    def f(x):
        y = kr.nn.conv2d(x, normal(1, 1, 3, 4), data_format="NCHW")
        return kr.nn.conv2d(kr.take(y, [3, 0], axis=1), normal(1, 1, 2, 4), data_format="NCHW")

    assert kernels(optimized(f, normal(2, 3, 5, 6))) == "Transpose Conv2D GatherV2 Conv2D Transpose"
