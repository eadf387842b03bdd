"""Gradients where finite differences cannot go: infinite slopes, NaN and very long sums."""

import numpy as np
import pytest

import kernelry as kr
from support.oracles import assert_close

eager_and_jitted = pytest.mark.parametrize("wrap", [lambda f: f, kr.jit], ids=["eager", "jit"])


@eager_and_jitted
@pytest.mark.parametrize("rows", [slice(1, 2), slice(0, 2)])
def test_std_of_a_constant_row_has_no_gradient(backend, wrap, rows):
    x = np.float32([[2, 2, 2], [1, 2, 6]])
    value, found = wrap(kr.value_and_grad(lambda x: kr.sum(kr.std(x, axis=1)[rows])))(x)
    assert value.item() == pytest.approx(x[1].std())
    assert_close(found, np.stack([np.zeros(3), (x[1] - 3) / (3 * x[1].std())]))


def test_a_traced_std_keeps_nan(backend):
    assert np.isnan(kr.jit(kr.std)(np.float32([1, np.nan])).item())


@eager_and_jitted
def test_an_infinite_gradient_reaches_the_extreme_alone(backend, wrap):
    x = np.float32([0, 4, 9])
    assert wrap(kr.grad(lambda x: kr.sqrt(kr.min(x))))(x).tolist() == [np.inf, 0, 0]
    assert wrap(kr.grad(lambda x: kr.sqrt(9 - kr.max(x))))(x).tolist() == [0, 0, -np.inf]


@eager_and_jitted
def test_a_nan_is_the_extreme(backend, wrap):
    assert wrap(kr.grad(kr.max))(np.float32([1, np.nan, 3])).tolist() == [0, 1, 0]


def test_a_million_repeated_indices_add_up(backend):
    indices = np.zeros(10**6, np.int32)
    found = kr.grad(lambda x: kr.sum(x[indices] * 0.1))(np.float32([1, 2]))
    np.testing.assert_allclose(found.numpy(), [1e5, 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("f", "a", "b"), [(kr.pow, 0.5, np.inf), (kr.pow, np.inf, -1), (kr.atan2, np.inf, 1)]
)
def test_a_function_that_has_flattened_out_has_no_gradient(f, a, b):
    slopes = kr.grad(f, (0, 1))(np.float32(a), np.float32(b))
    assert [slope.item() for slope in slopes] == [0, 0]
