"""Loops, branches and updates in place as generated code, beside the same in Python and NumPy."""

import numpy as np
import pytest

import kernelry as kr
from kernelry_cpu.simd.targets import AVX2
from support import python_loops
from support.layer_cases import Case, lowered, normal
from support.oracles import assert_close
from support.plan_steps import BACKENDS

on_both = pytest.mark.parametrize("backend", BACKENDS, indirect=True)


def recurrence(xp, xs, w):
    def step(carry, x):
        h, before, count = carry
        new = xp.tanh(h @ w / 4 + x)
        return (new, h, count + 1), (new, new - before, before[::-1, :3])

    return xp.scan(step, (xs[0], xs[1], xs[0, 0, 0]), xs[::-2], reverse=True)


def nested(xp, xs, w):
    def grown(x):
        return xp.while_loop(lambda x: xp.sum(abs(x)) < 900, lambda x: x * 2, x)

    def step(total, x):
        inner, rows = xp.scan(lambda t, row: (t + row * w[0], t), total, x)
        y = xp.cond(x[0, 0] > 0, grown, lambda x: rows, x)
        return inner, y + rows

    return xp.scan(step, w[1], xs)


def filling(xp, xs, w):
    def outer(carry, x):
        def inner(carry, row):
            table, i = carry
            last = xp.dynamic_slice(table, i - 1, 1)
            return (xp.dynamic_update(table, last / 2 + row, i), i + 1), last

        return xp.scan(inner, carry, x[:2])

    def shifting(table, i):
        moved = xp.dynamic_update(table, table[:2], i)
        return moved, table[1]  # the old contents, which the update must not reach

    (table, _), seen = xp.scan(outer, (w * 1, xp.asarray(1)), xs)
    return table, seen, xp.scan(shifting, table, xp.asarray([1, 0, 1]))


def check(function, *arrays, backend):
    with kr.profile() as profile:
        results = kr.jit(lambda *given: function(kr, *given))(*arrays)
    assert {(r.backend, r.reason) for r in profile.records} == {(backend, "compiled")}
    wide = (x.astype(float) if x.dtype.kind == "f" else x for x in arrays)
    kr.tree_map(assert_close, results, function(python_loops, *wide))


@pytest.mark.parametrize("function", [recurrence, nested, filling])
def test_a_loop_is_one_program(guarded, rng, function):
    check(function, normal(rng, 7, 5, 19), normal(rng, 19, 19), backend=guarded)


@on_both
def test_any_count_of_steps_runs_in_one_plan(backend, rng):
    f, w = kr.jit(lambda xs, w: recurrence(kr, xs, w), free_axes={0: 0}), normal(rng, 19, 19)
    with kr.profile() as profile:
        for count in (9, 12, 101, 4):
            xs = normal(rng, count, 5, 19)
            kr.tree_map(assert_close, f(xs, w), recurrence(python_loops, xs.astype(float), w))
    assert profile.traces == []


def test_a_heavy_body_takes_threads(rng, monkeypatch):
    from kernelry_cpu.native.threads import pool

    def function(xp, x, w):
        return xp.scan(lambda h, _: (xp.tanh(h @ w / 16), h[0]), x, length=3)

    offers, offer = [], pool.offer
    monkeypatch.setattr(pool, "offer", lambda *given: offers.append(offer(*given)))
    with kr.use_backend("cpu"), kr.flags.override(num_threads=2):
        check(function, normal(rng, 200, 256), normal(rng, 256, 256), backend="cpu")
    assert len(offers) >= 3


def steps_in_loop(function, *arrays):
    steps = lowered(Case(lambda *given: function(kr, *given), arrays, None), AVX2)[1].steps
    marks = [i for i, step in enumerate(steps) if step.jumps]
    return [step for step in steps[marks[0] : marks[-1]] if not step.jumps]


def test_a_turn_neither_copies_a_carry_nor_packs_a_matrix_again(rng):
    def powers(xp, x, w):
        return xp.scan(lambda h, _: (h @ xp.exp(w), None), x, length=9)[0]

    def filled(xp, xs, table):
        return filling(xp, xs, table)[0]

    assert len(steps_in_loop(powers, normal(rng, 9, 40), normal(rng, 40, 40))) == 1
    costs = [
        step.cost for step in steps_in_loop(filled, normal(rng, 3, 2, 8), normal(rng, 5000, 8))
    ]
    assert max(costs) < 5000


def with_fixed_updates(xp, xs, table):
    def step(table, x):
        table = xp.dynamic_update(table, table[2:3] / 2 + x, 0).copy()
        table[1:4] = table[:3]  # from where it writes
        table[-2, 1:3] = x[:2] + table[3, 4:6]
        return table, table[1]

    return xp.scan(step, table, xs)


@on_both
def test_updates_at_fixed_places_do_not_copy_a_carry(backend, rng):
    def sparing(xp, xs, table):
        return xp.scan(lambda t, x: (xp.dynamic_update(t, x[None], 1), t[1]), table, xs)

    arrays = normal(rng, 3, 8), normal(rng, 5000, 8)
    check(with_fixed_updates, *arrays, backend=backend)
    check(sparing, *arrays, backend=backend)
    assert max(step.cost for step in steps_in_loop(with_fixed_updates, *arrays)) < 5000


@on_both
def test_an_index_out_of_range_ends_a_loop_unless_its_branch_is_not_taken(backend):
    search = kr.jit(lambda x: kr.while_loop(lambda i: x[i] < 5, lambda i: i + 1, 0))
    assert search(np.float32([1, 2, 7])) == 2
    with pytest.raises(IndexError, match="index 3"):
        search(np.float32([1, 2, 3]))
    lookup = kr.jit(lambda x, i: kr.cond(i < 3, lambda: x[i], lambda: -1.0))
    assert [lookup(np.float32([1, 2, 3]), np.array(i)).item() for i in (9, 1)] == [-1, 2]
    never = kr.jit(lambda x: kr.cond(x[0] > 0, lambda: x[:1], lambda: kr.take(x, [7])))
    assert never(np.float32([1, 2])) == 1


@on_both
@pytest.mark.parametrize("shape", [(3,), (3, 21), (90000,)])
def test_repeated_updates_are_summed_without_drift(backend, shape):
    x, indices = np.full(shape, 2**24, np.float32), np.int32([1, -2, 0, 1] * 500) % 3
    with kr.profile() as profile:
        y = kr.jit(kr.scatter_add)(x, indices, np.ones((2000, *shape[1:]), np.float32))
    assert {record.reason for record in profile.records} == {"compiled"}
    np.testing.assert_array_equal((y - x)[:3].T, np.broadcast_to([500, 1500, 0], y[:3].T.shape))


@on_both
def test_an_update_spares_what_is_read_later(backend, rng):
    def function(xp, x, i):
        a = x * 2
        b = xp.dynamic_update(a, a[:2] + 1, i)
        c = xp.dynamic_update(b, b[1:4], i + 1)
        return a[::2], xp.dynamic_update(c, c[:1], i) + c, xp.dynamic_update(x, c[:1], i), x

    check(function, normal(rng, 6, 5), np.array(1), backend=backend)
