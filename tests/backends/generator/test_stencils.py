"""Slices, pads and joins are read where their pieces lie, so a stencil is one pass."""

from functools import partial

import numpy as np
import pytest

import kernelry as kr
from kernelry_cpu.program.words import Linker
from kernelry_cpu.simd.targets import AVX2
from support.layer_cases import Case, lowered
from support.plan_steps import assert_as_reference


def padded(u):
    p = kr.pad(u, 1)
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u


def periodic(u):
    return kr.roll(u, 1, axis=0) + kr.roll(u, -1, axis=0) + kr.roll(u, 2, axis=1) - 3 * u


def interior(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]


def assigned(u):
    v = u + 0
    v[1:-1, 1:-1] = interior(u)
    return v


@pytest.mark.parametrize("stencil", [padded, periodic, interior])
@pytest.mark.parametrize(("shape", "dtype"), [((3, 3), "int16"), ((70, 131), "float64")])
def test_a_stencil_is_one_step_and_stores_nothing_else(guarded, stencil, shape, dtype, rng):
    u = rng.integers(-99, 99, shape).astype(dtype)
    assert len(assert_as_reference(stencil, u)) == 1
    assert Linker(lowered(Case(stencil, (u,), None), AVX2)[1]).arena.size == 0


def test_an_assigned_interior_is_computed_in_its_place(guarded, rng):
    u = rng.integers(-99, 99, (70, 131)).astype(np.int32)
    assert len(assert_as_reference(assigned, u)) == 2
    assert Linker(lowered(Case(assigned, (u,), None), AVX2)[1]).arena.size == 0


def test_all_borders_share_one_kernel():
    def laplacian(u):
        p, inside = kr.pad(u, 1), [slice(1, -1)] * 3
        sides = (slice(None, -2), slice(2, None))
        return sum(
            p[(*inside[:axis], side, *inside[axis + 1 :])] for axis in range(3) for side in sides
        )

    program = lowered(Case(laplacian, (np.ones((40, 40, 40)),), None), AVX2)[1]
    assert (len(program.steps), len(program.kernels())) == (1, 3)


def random_movements(seed, x):
    rng, values = np.random.default_rng(seed), [x]
    for choice in rng.integers(0, 8, 12):
        y, axis = values[-1 - rng.integers(min(len(values), 3))], int(rng.integers(3))
        if choice == 0:
            y = kr.pad(y, rng.integers(0, 3, (3, 2)).tolist(), constant_values=int(rng.integers(9)))
        elif choice == 1:
            y = kr.concat([y, -y, kr.flip(y, axis=axis)][: rng.integers(2, 4)], axis=axis)
        elif choice == 2:
            steps = rng.choice([1, 1, -1, 2, -3], 3).tolist()
            y = y[
                tuple(
                    slice(int(rng.integers(n)), None, s)
                    for n, s in zip(y.shape, steps, strict=True)
                )
            ]
        elif choice == 3:
            y = kr.permute_dims(y, rng.permutation(3).tolist())
        elif choice == 4:
            y = kr.roll(y, int(rng.integers(1, 5)), axis=axis) - y
        elif choice == 5:
            y = y + kr.max(y, axis=axis, keepdims=True)
        elif choice == 6:
            y = kr.reshape(y, y.shape[::-1])
        else:
            y, block = y + 0, tuple(slice(n // 3, n - n // 4) for n in y.shape)
            y[block] = y[block] * 2
        values.append(y)
    return [values[-1] + 1, *values[-3:]]


@pytest.mark.parametrize("seed", range(12))
def test_random_movements(guarded, seed, rng):
    x = rng.integers(-99, 99, (3, 9, 20)).astype(["float64", "int32"][seed % 2])
    assert_as_reference(partial(random_movements, seed), x)
