"""Truth values, integers and indices do not split a plan."""

import operator

import numpy as np
import pytest

import kernelry as kr
from support.layer_cases import normal
from support.plan_steps import BACKENDS, run_steps

pytestmark = pytest.mark.parametrize("backend", BACKENDS, indirect=True)
EDGES = np.float32([np.nan, -np.inf, -1, -0.0, 0, 1e-45, 1, 2, np.inf])


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_a_comparison_and_a_choice_are_one_step(backend, name):
    def function(xp, a, b):
        return xp.where(getattr(operator, name)(a, b), 3.0, b)

    assert len(run_steps(function, EDGES[:, None], EDGES)) == 1


def test_truth_values_come_in_and_go_out(backend, rng):
    def function(xp, x, p, q):
        either = (xp.astype(x, xp.bool) ^ p) | (~p & q.mT)
        return either, xp.concat([either[::2], q.mT]), xp.astype(either, xp.float32) * 2

    run_steps(function, EDGES, rng.random((9, 9)) < 0.5, rng.random((9, 1)) < 0.5)
    run_steps(lambda xp, x: x > 0, np.ones((), np.float32))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint32, np.int64, np.uint64])
def test_integers_are_cast(backend, dtype):
    def function(xp, n):
        return xp.astype(n, xp.float32) / 2, xp.astype(n, xp.bool)

    edges = np.array([np.iinfo(dtype).min, 0, 1, 2, 101, np.iinfo(dtype).max], dtype)
    n = np.resize(edges, 20_003)
    with kr.flags.override(num_threads=2):
        run_steps(function, n)
        floats = kr.jit(lambda n: kr.astype(n, kr.float32))(n)
    np.testing.assert_array_equal(floats.numpy(), np.float32(n))


def test_a_large_mask_is_moved_as_bytes(backend, rng):
    mask = rng.random((200, 200)) < 0.5
    assert run_steps(lambda xp, m: m.T, mask) == ["Transpose"]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_indices_may_also_be_numbers(backend, rng, dtype):
    def function(xp, table, ids):
        return xp.take(table, ids, axis=0), xp.astype(ids, xp.float32)

    run_steps(function, normal(rng, 5, 19), np.array([4, -5, 0, -1, 4], dtype))


@pytest.mark.parametrize("index", [5, -6, 2**32 + 1])
def test_indices_are_checked_on_every_call(backend, rng, index):
    table = normal(rng, 5, 19)
    lookup = kr.jit(lambda ids: kr.take(table, ids, axis=0) * 2)
    np.testing.assert_array_equal(lookup(np.int64([1, 2])).numpy(), table[[1, 2]] * 2)
    with pytest.raises(kr.IndexingError, match=f"index {index} is out of range.*Use -5 to 4"):
        lookup(np.int64([1, index]))
    np.testing.assert_array_equal(lookup(np.int64([3, 0])).numpy(), table[[3, 0]] * 2)
