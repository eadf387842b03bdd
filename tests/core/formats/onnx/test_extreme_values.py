"""What finite differences and tolerances cannot see: limits, padding, and exact whole numbers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelry as kr
from support.onnx_models import floats, one_node

pytestmark = pytest.mark.parametrize("optimize", [False, True], ids=["plain", "optimized"])
INF = np.inf


def result(optimize, op, *operands, **settings):
    data, feeds = one_node(op, *operands, **settings)
    return kr.load(data, optimize=optimize).run(feeds)["y0"]


def gradients(optimize, op, *operands, **settings):
    """Of the sum of the result, by each operand that is fed."""
    data, feeds = one_node(op, *operands, **settings)
    model = kr.load(data, optimize=optimize)
    return [dx.numpy() for dx in kr.grad(lambda xs: kr.sum(model(*xs)))(list(feeds.values()))]


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        *((op, {}) for op in ("Relu", "Elu", "Softplus", "Gelu", "HardSwish", "Mish", "Swish")),
        ("Celu", {"alpha": 2.0}),
        ("Selu", {"gamma": 1.0}),
        ("Gelu", {"approximate": "tanh"}),
    ],
)
def test_a_rectifiers_slope_keeps_its_limits(optimize, op, attrs):
    (slopes,) = gradients(optimize, op, [-INF, -3e38, 3e38, INF], opset=24, **attrs)
    assert_array_equal(slopes, [0, 0, 1, 1])


@pytest.mark.parametrize("op", ["Sigmoid", "Erf"])
def test_a_vanishing_slope_still_passes_nan(optimize, op):
    assert_array_equal(gradients(optimize, op, [np.nan, INF])[0], [np.nan, 0])


@pytest.mark.parametrize("unit", [2.0**-120, 2.0**-50, 1, 2.0**50, 2.0**120])
def test_a_norm_is_exact_at_any_size(optimize, unit):
    x = np.float32([[3, 4], [0, 0]]) * np.float32(unit)
    assert_array_equal(result(optimize, "ReduceL2", x, axes=[1]), [[5 * unit], [0]])
    assert_allclose(gradients(optimize, "ReduceL2", x, axes=[1])[0], [[0.6, 0.8], [0, 0]], 1e-6)


def test_normalized_whole_numbers_are_exact(optimize):
    sizes = np.arange(1, 200, dtype=np.float32)[:, None]
    y = result(optimize, "MeanVarianceNormalization", 1e4 + sizes * np.float32([1, -1]), axes=[1])
    assert_array_equal(y, [[1, -1]] * len(sizes))
    y = result(optimize, "LpNormalization", sizes * np.float32([0, -1]))
    assert_array_equal(y, [[0, -1]] * len(sizes))


def test_a_mean_of_whole_numbers_is_their_sum_divided(optimize, rng):
    x = rng.integers(0, 9, (1, 200, 3, 3, 3)).astype(np.float32)
    y = result(optimize, "AveragePool", x, kernel_shape=[3, 3, 3])
    assert_array_equal(y.ravel(), x.sum((0, 2, 3, 4)) / np.float32(27))
    terms = x.reshape(3, -1)
    assert_array_equal(result(optimize, "Mean", *terms, fed=3), terms.sum(0) / np.float32(3))


def test_the_gradient_of_a_pooled_count_is_exact(optimize):
    data, feeds = one_node("AveragePool", floats(1, 1, 41), kernel_shape=[41])
    model = kr.load(data, optimize=optimize)
    assert_array_equal(kr.grad(lambda x: kr.sum(model(x)) * 41)(feeds["x0"]).numpy(), 1)


@pytest.mark.parametrize(
    ("attrs", "expected"),
    [
        ({"mode": "linear"}, [1, -INF, -INF, -INF, 2, 3, 4, 4]),
        ({"mode": "cubic"}, [1, -INF, -INF, -INF, 2, INF, 4, 4.1875]),
    ],
)
def test_resizing_keeps_an_infinite_pixel_from_those_it_has_no_weight_in(optimize, attrs, expected):
    how = {"coordinate_transformation_mode": "asymmetric", **attrs}
    assert_array_equal(result(optimize, "Resize", [1, -INF, 2, 4], None, [2.0], **how), expected)


def test_sampling_outside_an_image_gives_zero_whatever_its_edge_holds(optimize):
    grid = [[[[3.0, 0.0], [INF, 0.0], [0.0, -1e30]]]]
    y = result(optimize, "GridSample", np.full((1, 1, 2, 2), INF, np.float32), grid)
    assert_array_equal(y, 0)


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_steps_beyond_a_sequences_length_reach_no_gradient(optimize, op, gates):
    x, w, r = floats(1, 1, 2), floats(1, gates, 2), floats(1, gates, 1)
    padded = np.concatenate([x, np.full_like(x, np.nan)])
    dx, *others = gradients(optimize, op, padded, w, r, None, np.int32([1]), fed=3)
    assert_array_equal(dx[1], 0)
    for got, want in zip([dx[:1], *others], gradients(optimize, op, x, w, r, fed=3), strict=True):
        assert_allclose(got, want, 1e-5, 1e-7, equal_nan=False)


def test_an_empty_batch_can_be_flattened(optimize):
    empty = np.zeros((0, 3, 2), np.float32)
    assert result(optimize, "Reshape", empty, [0, -1]).shape == (0, 6)
    with pytest.raises(kr.ShapeError):
        result(optimize, "Reshape", empty, [0, -1], allowzero=1)


def test_a_box_whose_score_is_minus_infinity_survives_without_a_threshold(optimize):
    boxes = np.float32([[[0, 0, 1, 1], [5, 5, 6, 6]]])
    chosen = result(optimize, "NonMaxSuppression", boxes, [[[1, -INF]]], [5])
    assert chosen[:, 2].tolist() == [0, 1]
