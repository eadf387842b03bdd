"""Products and windows in float64 and float16, and epilogues that change the type."""

import numpy as np
import pytest

import kernelry as kr
from support.plan_steps import assert_as_reference, compiled


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 9000, 5), (37, 41, 1), (45, 3000, 67), (3, 17, 130)]
)
@pytest.mark.parametrize("transposed", [False, True])
def test_float64_products_keep_their_digits(guarded, rows, depth, columns, transposed, rng):
    a, b = rng.standard_normal((rows, depth)), rng.standard_normal((depth, columns))
    given = a.T.copy() if transposed else a
    for function in (
        lambda x, y: (x.T if transposed else x) @ y,
        lambda x, y: (x.T if transposed else x) @ b,
    ):
        (got,), _ = compiled(function, given, b)
        np.testing.assert_allclose(got, a @ b, rtol=0, atol=1e-14 * depth, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_an_epilogue_may_give_another_type(guarded, dtype, rng):
    a, b = (rng.integers(-2, 3, shape).astype(dtype) for shape in ((23, 40), (40, 35)))
    offsets = rng.integers(0, 99, 35)
    assert_as_reference(lambda a, b: a @ b > 1, a, b)
    assert_as_reference(lambda a, b, c: (kr.astype(a @ b, kr.int64) + c) % 7, a, b, offsets)


def test_a_chain_of_float64_convolutions(guarded, rng):
    x, wide, window = (
        rng.integers(-2, 3, shape) * 1.0 for shape in ((1, 41, 37, 5), (1, 1, 5, 43), (3, 3, 43, 1))
    )

    def function(x):
        y = kr.nn.depthwise_conv2d(kr.nn.relu(kr.nn.conv2d(x, wide)), window, padding="same")
        return kr.nn.conv2d(y, wide.transpose(0, 1, 3, 2))

    assert len(assert_as_reference(function, x)) == 1


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_product_in_parts_may_give_another_type(guarded, dtype, rng):
    a, b = (rng.integers(-1, 2, shape).astype(dtype) for shape in ((9, 21_000), (21_000, 40)))
    assert_as_reference(lambda a, b: a @ b > 0, a, b)
    assert_as_reference(lambda a, b: kr.astype(abs(a @ b) * 2 - 1, kr.int64), a, b)
