"""Graphs of whole numbers, optimized and compiled, against NumPy doing each step in turn.

A graph is some exact layers, a few elementwise ops that round as IEEE 754 prescribes, and a step.
"""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import kernelry as kr
from kernelry.nn import avg_pool, batch_norm, conv2d, depthwise_conv2d, relu
from support.rewrites import floats, kernels, normal, optimized, positive

C = 32
SHAPE = (1, 16, 16, C)


def whole(rng, *shape, low=-2, high=3):
    return floats(rng.integers(low, high, shape))


def windows(x):
    padded = np.pad(np.float64(x), [(0, 0), (1, 1), (1, 1), (0, 0)])
    return sliding_window_view(padded, (3, 3), (1, 2))


def same(f):
    return (lambda x: f(kr, x)), (lambda x: f(np, x))


def convolution(rng):
    w = whole(rng, 3, 3, C, C) if rng.random() < 0.7 else np.ones((3, 3, C, C), "f") / 4
    return (
        lambda x: conv2d(x, w, padding="same"),
        lambda x: floats(np.einsum("nhwcij,ijco->nhwo", windows(x), w, optimize=True)),
    )


def depthwise(rng):
    w = whole(rng, 3, 3, C, 1)
    return (
        lambda x: depthwise_conv2d(x, w, padding="same"),
        lambda x: floats(np.einsum("nhwcij,ijc->nhwc", windows(x), w[..., 0])),
    )


def matmul(rng):
    w = whole(rng, C, C)
    return same(lambda xp, x: x @ w)


def divisors(rng):
    return floats(rng.choice([3, 7, 10, 49, 255, 8], C if rng.random() < 0.5 else ()))


def divided(rng):
    d = divisors(rng)
    return same(lambda xp, x: x / d)


def times_reciprocal(rng):
    factor = 1 / divisors(rng)
    return same(lambda xp, x: x * factor)


def shifted(rng):
    c = whole(rng, C, low=-9, high=9) * floats(rng.choice([1, 0.5, 0.1]))
    return same(lambda xp, x: x + c)


def normed(rng):
    mean, offset, deviation = whole(rng, C), whole(rng, C), 2 ** whole(rng, C)
    return (
        lambda x: batch_norm(x, mean, deviation**2, offset, deviation * 3, epsilon=0),
        lambda x: (x - mean) * 3 + offset,
    )


def rectified(rng):
    return relu, lambda x: np.maximum(x, 0)


def leaky(rng):
    return same(lambda xp, x: xp.maximum(x, 0) + xp.minimum(x, 0) / 7)


def by_root_of_row(rng):
    return same(lambda xp, x: x / xp.sqrt(xp.max(x * 0 + 49, axis=-1, keepdims=True)))


def mean_of_seven(rng):
    return same(lambda xp, x: xp.mean(x[:, :7], axis=1))


def pooled(rng):
    def mean(x):
        return floats(sliding_window_view(x, (7, 7), (1, 2)).sum((4, 5), np.float64)) / 49

    return (lambda x: avg_pool(x, 7, strides=1)), mean


PRODUCTS = [convolution, depthwise, matmul]
EXACT = [rectified, normed]
ROUNDING = [divided, divided, times_reciprocal, shifted, leaky, by_root_of_row]
STEPS = [
    lambda xp, x: xp.floor(x),
    lambda xp, x: xp.ceil(x),
    lambda xp, x: xp.round(x * 0.5),
    lambda xp, x: xp.sign(x),
    lambda xp, x: x == 0,
    lambda xp, x: x >= 3,
    lambda xp, x: x.astype(xp.int32),
    lambda xp, x: x % 1,
    lambda xp, x: xp.argmax(x, axis=-1),
]


def draw(rng, makers, least, most):
    return [make(rng) for make in rng.choice(makers, rng.integers(least, most + 1))]


@pytest.mark.parametrize("seed", range(40))
def test_whole_numbers_give_the_exact_result(backend, seed):
    rng = np.random.default_rng(seed)
    x, layers = whole(rng, *SHAPE, low=0, high=2), []
    if rng.random() < 0.3:
        d = divisors(rng)
        x, layers = x * d, [same(lambda xp, x: x / d)]
    for _ in range(rng.integers(1, 3)):
        layers += draw(rng, PRODUCTS, 1, 1) + draw(rng, EXACT, 0, 1)
    layers += draw(rng, [mean_of_seven, pooled], 0, rng.random() < 0.5)
    layers += [*draw(rng, ROUNDING, 0, 2), same(STEPS[seed % len(STEPS)])]

    def run(x, side):
        for layer in layers:
            x = layer[side](x)
        return x

    np.testing.assert_array_equal(kr.jit(run)(x, 0).numpy(), run(x, 1), strict=True)


@pytest.mark.parametrize("scaled", [lambda y: y / 7, lambda y: y * 0.1])
def test_a_scaled_sum_is_exact_for_a_step_outside_the_graph(backend, rng, scaled):
    x, w = whole(rng, 64, 16, low=0, high=10), whole(rng, 16, 32, low=0, high=5)
    np.testing.assert_array_equal(kr.jit(lambda x: scaled(x @ w))(x).numpy(), scaled(x @ w))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_trained_weights_take_a_scale_before_a_step(dtype):
    w = floats(normal(16, 8).astype(dtype))
    graph = kr.graph.trace(lambda x: kr.floor((x / 255) @ w / 7 + 0.1), normal(4, 16))
    assert kernels(kr.graph.optimize(graph)) == "_FusedMatMul Floor"


def test_a_power_of_two_folds_into_whole_weights(rng):
    w = whole(rng, 16, 8)
    assert (
        kernels(optimized(lambda x: kr.floor(x @ w / 4), whole(rng, 4, 16))) == "BatchMatMul Floor"
    )


SPARSE = normal(3, 3, 64, 64) * (normal(3, 3, 64, 64) > 2.5)
WEIGHTS = {
    "normal": (normal(3, 3, 64, 64), True),
    "from float16": (floats(normal(3, 3, 64, 64).astype("e")), True),
    "pruned": (SPARSE, True),
    "quantized": (np.round(normal(3, 3, 64, 64) * 40) * floats(0.013), True),
    "signs": (np.sign(normal(3, 3, 64, 64)), False),
    "sixteenths": (np.round(normal(3, 3, 64, 64)) / 16, False),
    "box filter": (np.full((3, 3, 64, 64), 1 / 576, "f"), False),
    "zeros": (np.zeros((3, 3, 64, 64), "f"), False),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_which_weights_look_trained(name):
    weights, trained = WEIGHTS[name]
    graph = kr.graph.trace(lambda x: conv2d(x, weights) * positive(64), normal(1, 4, 4, 64))
    for each in (graph, kr.graph.optimize(graph)):
        assert each.may_round(each.nodes[0]) == trained


@pytest.mark.parametrize(
    "weights",
    [
        lambda: positive(3, 3, C, C),
        lambda: kr.ones((3, 3, C, C)) * positive(C),
        lambda: np.concatenate([np.ones((3, 3, C, C - 1), "f"), normal(3, 3, C, 1)], axis=3),
    ],
)
def test_the_holes_of_a_mask_stay_zero(backend, weights):
    mask = np.ones(SHAPE, "f")
    mask[:, 3:10, 5:12] = 0
    # The step in float64 is outside the compiled part of the plan.
    holes = kr.jit(lambda x: conv2d(x, weights(), padding="same").astype(kr.float64) == 0)(mask)
    assert holes.numpy().sum() == 5 * 5 * C


def test_adding_and_subtracting_a_large_number_rounds(backend, rng):
    x, w = whole(rng, 8, 16, low=0, high=9), whole(rng, 16, 8, low=0, high=9) / 8
    rounded = kr.jit(lambda x: x @ w + 2.0**23 - 2.0**23)(x)
    np.testing.assert_array_equal(rounded.numpy(), np.round(x @ w))


CENTRED = {
    "shift": lambda xp, x, c, w: (x - c) @ w,
    "after relu": lambda xp, x, c, w: (xp.maximum(x, 0) - c) @ w,
    "negative data": lambda xp, x, c, w: (c + -x) @ w,
    "scale and offset": lambda xp, x, c, w: ((x - c) * 0.7 + 1e-4) @ w,
    "after an identity": lambda xp, x, c, w: (x @ np.eye(256, dtype="f") - c) * 0.7 + 1e-4,
    "batch norm": lambda xp, x, c, w: (
        (batch_norm(x, c, 9.0, 1e-4, epsilon=0) if xp is kr else (x - c) / 3 + 1e-4) @ w
    ),
}


@pytest.mark.parametrize("centre", [0.5, 15.0, 1000.0])
@pytest.mark.parametrize("name", CENTRED)
def test_data_near_its_centre_keeps_its_digits(backend, name, centre):
    x, w = centre + normal(64, 256) * 1e-3, normal(256, 8)
    got = kr.jit(lambda x: CENTRED[name](kr, x, centre, w))(x).numpy()
    want = CENTRED[name](np, np.float64(x), centre, w)
    assert np.abs(got - want).max() < 2e-6 * np.abs(want).max()


@pytest.mark.parametrize(
    ("before", "shift", "remaining"),
    [
        (relu, positive(16) * 100, "Relu _FusedMatMul"),
        (lambda x: kr.max(kr.abs(x), axis=0), positive(16), "Abs Max _FusedMatMul"),
        (relu, normal(16), "Relu Add BatchMatMul"),
        (kr.tanh, positive(16), "Tanh Add BatchMatMul"),
    ],
)
def test_a_shift_folds_where_nothing_can_cancel(before, shift, remaining):
    graph = optimized(lambda x: (before(x) + shift) @ normal(16, 8), normal(4, 16))
    assert kernels(graph) == remaining
