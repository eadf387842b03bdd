"""Gathers by an index that the plan itself computes, or is given."""

import numpy as np
import pytest

import kernelry as kr
from support.plan_steps import assert_as_reference


@pytest.mark.parametrize("dtype", ["bool", "float16", "int32", "float64"])
@pytest.mark.parametrize("count", [1, 3, 1001])
def test_a_computed_index_stays_in_the_plan(guarded, dtype, count, rng):
    table, keys = rng.integers(0, 3, (37, 19)).astype(dtype), rng.integers(-999, 999, count)

    def function(table, keys):
        index = keys % 38 - 19
        return table[index], table[:, index], table[index, index], table[kr.argmax(table, axis=1)]

    assert_as_reference(function, table, keys)


@pytest.mark.parametrize(
    "bad",
    [
        np.int8(-6),
        np.int32(5),
        np.uint8(255),
        np.int64(2**40 + 1),
        np.int64(-(2**63)),
        np.uint64(2**64 - 1),
    ],
    ids=repr,
)
@pytest.mark.parametrize("size", [1, 40_001])
def test_a_bad_index_is_the_eager_error_and_harms_nothing(guarded, bad, size):
    table, good = np.arange(5.0), np.ones(size, bad.dtype)
    indices = np.append(good[1:], bad)

    def function(table, first, second):
        return kr.take(table, first) + kr.take(table, second)

    with kr.use_backend("reference"), pytest.raises(kr.IndexingError) as eager:
        function(table, good, indices)
    jitted = kr.jit(function)
    with pytest.raises(kr.IndexingError) as planned:
        jitted(table, good, indices)
    assert str(planned.value) == str(eager.value)
    np.testing.assert_array_equal(jitted(table, good, good).numpy(), np.full(size, 2.0))


@pytest.mark.parametrize(("shape", "index"), [((2, 0), 7), ((0, 3), 0)])
def test_indices_are_checked_though_nothing_is_read(guarded, shape, index):
    with pytest.raises(kr.IndexingError, match=f"index {index} is out of range"):
        kr.jit(lambda x, i: kr.take(x, i, axis=0))(np.ones(shape), np.array([index]))
