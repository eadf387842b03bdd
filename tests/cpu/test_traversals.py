"""Elementwise loops over every arrangement of strides, against NumPy."""

import numpy as np
import pytest

import kernelry as kr
from kernelry_cpu.simd.targets import AVX2, NATIVE_TARGETS
from layer_cases import Case, lowered, normal, run_compiled
from oracles import assert_close

# The shapes of the inputs, a function for kernelry or NumPy, and the tile that AVX2 uses.
WALKS = {
    "square": ([(19, 35)], lambda xp, x: x.T, 8, "rows columns"),
    "planes to pixels": ([(3, 37)], lambda xp, x: x.T, 3, "columns rows"),
    "pixels to planes": ([(37, 3)], lambda xp, x: x.T, 3, "rows columns"),
    "two halves": ([(5, 2, 21)], lambda xp, x: x.mT, 2, "columns rows"),
    "six planes": ([(6, 37)], lambda xp, x: x.T, 1, "scattered rows"),
    "every third": ([(2, 101)], lambda xp, x: x[:, ::-3], 1, "rows scattered"),
    "tiny": ([(3, 2)], lambda xp, x: x.T, 1, "scattered scattered"),
    "short rows": ([(9, 7), (7,)], lambda xp, x, c: x - c, 1, "rows rows rows"),
    "few channels": (
        [(41, 3), (3,), (41, 1)],
        lambda xp, x, c, p: (x - c) * p,
        3,
        "columns columns fixed rows",
    ),
    "long formula": (
        [(17, 23), (23, 17)],
        lambda xp, x, y: xp.tanh(x.T + y),
        8,
        "rows columns rows",
    ),
}


def case_of(name, rng):
    shapes, function, *_ = WALKS[name]
    inputs = tuple(normal(rng, *shape) for shape in shapes)
    expected = function(np, *map(np.float64, inputs))
    return Case(lambda *given: function(kr, *given), inputs, expected)


@pytest.mark.parametrize("name", WALKS)
def test_each_arrangement_gets_its_tile(name, rng):
    (step,) = lowered(case_of(name, rng), AVX2)[1].steps
    template = step.kernel.template
    assert (template.height, " ".join(template.accesses)) == WALKS[name][2:]


@pytest.mark.parametrize("target", NATIVE_TARGETS)
def test_each_arrangement_matches_numpy(target, rng):
    with kr.flags.override(cpu_target=target):
        for name in WALKS:
            case = case_of(name, rng)
            assert_close(run_compiled(case), case.expected)


def test_random_transposes_and_slices_match_numpy_on_several_threads(rng):
    for _ in range(150):
        shape = rng.choice([1, 2, 3, 4, 5, 8, 9, 17, 67], rng.integers(2, 5))
        x, perm = normal(rng, *shape), tuple(rng.permutation(len(shape)).tolist())
        index = tuple(slice(None, None, int(rng.choice([1, 1, 1, 1, 2, -1]))) for _ in shape)
        with kr.flags.override(num_threads=3):
            y = kr.jit(lambda x, i=index, p=perm: -kr.permute_dims(x[i], p))(x)
        np.testing.assert_array_equal(y.numpy(), -x[index].transpose(perm))
