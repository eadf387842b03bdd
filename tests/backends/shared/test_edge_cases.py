"""Inputs on which similar libraries have gone wrong, with results worked out on paper."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelry as kr
from support.oracles import assert_close
from support.routes import run

f32 = np.float32
EYE = np.eye(2, dtype=f32)


@pytest.mark.parametrize(
    ("slopes", "want"),
    [([[0.5], [2]], [[-0.5, -1], [-6, -8]]), ([0.5, 2], [[-0.5, -4], [-1.5, -8]])],
)
def test_prelu_slopes_broadcast(backend, slopes, want):
    x, slopes = f32([[-1, -2], [-3, -4]]), f32(slopes)
    assert_array_equal(run("Prelu", kr.nn.prelu, x, slopes), want)
    fused = run("_FusedMatMul", kr.fused.matmul, x, EYE, activation="prelu", prelu_weights=slopes)
    assert_array_equal(fused, want)


@pytest.mark.parametrize("bias", [[1, 2], [[1, 2]], [[1], [2]], 3, [3], [[1, -2], [3, 4]]], ids=str)
def test_a_matmul_bias_follows_its_shape(backend, bias):
    y = run("_FusedMatMul", kr.fused.matmul, 0 * EYE, EYE, f32(bias), activation="relu")
    assert_array_equal(y, np.broadcast_to(bias, (2, 2)).clip(0))


def test_vectors_follow_the_channels_of_nchw(backend):
    x, vector, want = np.zeros((1, 2, 2, 2), f32), f32([1, 2]), [[[[1, 1]] * 2, [[2, 2]] * 2]]
    y = run("FusedConv2D", kr.fused.conv2d, x, EYE[None, None], vector, data_format="NCHW")
    assert_array_equal(y, want)
    y = run("FusedBatchNorm", kr.nn.batch_norm, x, 0 * vector, vector, vector, axis=1)
    assert_array_equal(y, want)


def test_a_conv_bias_is_per_channel_by_shape_not_by_length(backend):
    x, bias = np.zeros((1, 2, 2, 2), f32), f32([[1, 2]])
    y = run("FusedConv2D", kr.fused.conv2d, x, EYE[None, None], bias, data_format="NCHW")
    assert_array_equal(y, [[[[1, 2]] * 2] * 2])


def test_batch_axes_broadcast_one_by_one(backend):
    y = run("BatchMatMul", kr.matmul, np.ones((2, 3, 1, 1), f32), f32([1, 2, 3])[:, None, None])
    assert y.ravel().tolist() == [1, 2, 3, 1, 2, 3]


@pytest.mark.parametrize("length", [4, 1003])
@pytest.mark.parametrize(("activation", "top"), [("relu", [7, 1e9]), ("relu6", [6, 6])])
def test_nan_survives_and_large_values_clamp(backend, activation, top, length):
    x, want = np.resize(f32([np.nan, -1, 7, 1e9]), length), np.resize([np.nan, 0, *top], length)
    assert_array_equal(run(activation.title(), getattr(kr.nn, activation), x), want)
    one, row = np.ones((1, 1, 1, 1), f32), x.reshape(1, 1, 1, -1)
    for kernel, function, operands in (
        ("_FusedMatMul", kr.fused.matmul, (one[0, 0], row[0, 0])),
        ("FusedConv2D", kr.fused.conv2d, (one, row)),
        ("FusedDepthwiseConv2D", kr.fused.depthwise_conv2d, (row, np.ones_like(row).mT)),
    ):
        assert_array_equal(run(kernel, function, *operands, activation=activation).ravel(), want)


@pytest.mark.parametrize("length", [3, 1003])
def test_maxima_keep_nan_and_minus_infinity(backend, length):
    for position in (0, length // 2, length - 1):
        x = np.ones(length, f32)
        x[position] = np.nan
        assert np.isnan(run("Max", kr.max, x))
        assert_array_equal(run("Maximum", kr.maximum, x, np.ones_like(x)), x)
        image = np.stack([x, np.ones_like(x)])[None, None]
        assert_array_equal(run("MaxPool", kr.nn.max_pool, image, (1, 2)).ravel(), x)
    lowest = np.full((1, 1, 2, length), -np.inf, f32)
    assert np.isneginf(run("MaxPool", kr.nn.max_pool, lowest, (1, 2))).all()


def test_division_by_zero_is_quiet(backend):
    assert_array_equal(run("RealDiv", kr.divide, f32([1, 0]), f32([0, 0])), [np.inf, np.nan])


def test_odd_sizes_twice_on_the_same_input(backend, rng):
    for shape in itertools.product((1, 2, 3, 5), repeat=3):
        x, mean = rng.random((1, *shape), f32), rng.random(shape[2], f32)
        tensor, variance = kr.asarray(x), np.full_like(mean, 4)
        for _ in range(2):
            y = run("FusedBatchNorm", kr.nn.batch_norm, tensor, mean, variance, epsilon=0)
            assert_close(y, (np.float64(x) - mean) / 2)


def test_padding_lanes_never_reach_a_result(backend):
    ones = np.ones(3, f32)
    y = kr.nn.batch_norm(ones[None], 0 * ones, ones, ones, epsilon=0)
    assert run("Sum", kr.sum, y) == 6


@pytest.mark.parametrize(("before", "after"), [((4, 2), (2, 4)), ((9, 1), (3, 3, 1))])
def test_reshaping_a_computed_tensor(backend, before, after):
    x = np.arange(np.prod(before), dtype=f32).reshape(before)
    y = kr.reshape(kr.nn.batch_norm(x, -1.0, 1.0, epsilon=0), after)
    assert_array_equal(run("Relu", kr.nn.relu, y), x.reshape(after) + 1)


def test_empty_inputs_do_not_always_give_empty_outputs(backend):
    def ones(*shape):
        return np.ones(shape, f32)

    bias = f32([1, 2])
    assert kr.matmul(ones(0, 3), ones(3, 2)).numpy().shape == (0, 2)
    assert kr.matmul(ones(0, 2, 3), ones(1, 3, 2)).numpy().shape == (0, 2, 2)
    assert_array_equal(kr.fused.matmul(ones(2, 0), ones(0, 2), bias), [[1, 2], [1, 2]])
    assert_array_equal(kr.fused.conv2d(ones(1, 1, 0), ones(1, 1, 0, 2), bias), [[[1, 2]]])
    only_padding = kr.fused.conv2d(ones(0, 0, 3), ones(2, 2, 3, 2), bias, padding=1)
    assert_array_equal(only_padding, [[[1, 2]]])
    assert kr.nn.conv2d(ones(0, 4, 3), ones(3, 3, 3, 2), padding="same").numpy().shape == (0, 4, 2)
    assert kr.nn.relu(ones(0, 3)).numpy().shape == (0, 3)


@pytest.mark.parametrize(("image", "window"), [((1, 4), (1, 3)), ((4, 1), (3, 1))])
def test_same_padding_puts_the_odd_element_last(backend, image, window):
    x, filter = f32([1, 2, 3, 4]).reshape(*image, 1), np.ones((*window, 1, 1), f32)
    y = run("Conv2D", kr.nn.conv2d, x, filter, strides=2, padding="same")
    assert y.ravel().tolist() == [6, 7]


def test_a_step_far_beyond_the_image(backend):
    x, far = f32([[1, 2], [3, 4]])[:, :, None], 2**31 - 1
    filter = np.ones((1, 1, 1, 1), f32)
    assert kr.nn.conv2d(x, filter, strides=far, dilations=far).numpy().tolist() == [[[1]]]
    assert kr.nn.depthwise_conv2d(x, filter, strides=far).numpy().tolist() == [[[1]]]
    assert kr.nn.max_pool(x, 2, strides=far).numpy().tolist() == [[[4]]]


def test_compiled_code_is_not_reused_for_another_activation(backend):
    x, filter = kr.asarray(f32([[[-1], [7]]])), kr.asarray(f32([[[[1]]]]))
    for options, want in (
        ({"activation": "relu"}, [0, 7]),
        ({"activation": "relu6"}, [0, 6]),
        ({"activation": "leakyrelu", "leakyrelu_alpha": 0.5}, [-0.5, 7]),
        ({"activation": "leakyrelu", "leakyrelu_alpha": 2}, [-2, 7]),
    ):
        assert run("FusedConv2D", kr.fused.conv2d, x, filter, **options).ravel().tolist() == want


def test_uploads_respect_a_view(backend):
    for x in (np.arange(6, dtype=f32)[::-2], np.array([5, 3, 1], ">f4")):
        assert run("Add", kr.add, x, 1).tolist() == [6, 4, 2]
