"""Reductions over any axes of any view, by each of their kernels. Whole numbers keep them exact."""

import numpy as np
import pytest

import kernelry as kr
from kernelry_cpu.simd.targets import AVX2
from support.layer_cases import Case, lowered
from support.plan_steps import assert_as_reference

OPS = [kr.sum, kr.max, kr.min, kr.argmax, kr.argmin, kr.any]
VIEWS = [
    lambda x: x,
    lambda x: kr.permute_dims(x, (2, 0, 1)),
    lambda x: x[:, ::-1, ::2],
    lambda x: x * x[:1] - x[:, :, :1],
    lambda x: x[:, :1] + x[:1],
]


@pytest.mark.parametrize("seed", range(10))
def test_random_reductions(guarded, seed):
    rng = np.random.default_rng(seed)
    shape = rng.permutation(
        [rng.choice([1, 3, 5]), rng.choice([2, 9, 40]), rng.choice([17, 70, 530])]
    )
    x = rng.integers(-9, 10, shape).astype(
        ["float32", "float64", "int32", "int64", "int8"][seed % 5]
    )
    calls = []
    for op in OPS:
        axes = [0, 1, 2, None] if op in (kr.argmax, kr.argmin) else [0, 1, 2, (0, 2), (1, 2), None]
        calls.append((op, VIEWS[rng.integers(len(VIEWS))], axes[rng.integers(len(axes))]))
    assert_as_reference(lambda x: [op(view(x), axis=axis) for op, view, axis in calls], x)


@pytest.mark.parametrize(("shape", "axis"), [((3, 3000), 1), ((3000, 40), 0), ((500, 5), 1)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_first_of_equals_wins_and_the_first_nan_beats_all(guarded, shape, axis, dtype, rng):
    x = rng.choice([-np.inf, 0, 1, np.inf, np.nan], shape, p=[0.1, 0.4, 0.499, 0.0005, 0.0005])
    np.moveaxis(x, axis, -1)[0] = -np.inf
    assert_as_reference(
        lambda x: (kr.argmax(x, axis=axis), kr.argmin(x, axis=axis)), x.astype(dtype)
    )


def test_one_long_row_is_reduced_in_parts(guarded, rng):
    x = rng.integers(-99, 99, (2, 300_001)).astype(np.float64)
    assert_as_reference(lambda x: (kr.mean(x * x, axis=1), kr.min(x), kr.argmax(x)), x)


@pytest.mark.parametrize("shape", [(1, 999, 1), (3, 50, 2), (2, 9, 21), (1, 3, 2100)])
@pytest.mark.parametrize("dtype", ["float16", "float64", "int32"])
def test_cumulative_results_are_numpys_to_the_bit(guarded, shape, dtype, rng):
    x = (rng.standard_normal(shape) * 2).astype(dtype)
    assert_as_reference(lambda x: (kr.cumulative_sum(x, axis=1), kr.cumulative_prod(x, axis=1)), x)


@pytest.mark.parametrize(
    ("function", "templates"),
    [
        (lambda x: x.sum(1), ["RowFormula"]),
        (lambda x: x.sum(0), ["ReduceColumns"]),
        (lambda x: x[:, :3].sum(1), ["ReduceLanes"]),
        (lambda x: ((x[:, None] - x) ** 2).sum(2), ["Map", "ReduceLanes"]),
    ],
)
def test_each_layout_has_its_kernel_and_no_term_is_stored(function, templates):
    steps = lowered(Case(function, (np.ones((300, 64)),), None), AVX2)[1].steps
    assert [type(step.kernel.template).__name__ for step in steps] == templates
