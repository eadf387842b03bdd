"""Results are written straight into concatenations and pads."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest

import kernelry as kr
from kernelry_cpu.program.views import View
from kernelry_cpu.simd.abi import Kernel
from kernelry_cpu.simd.targets import AVX2
from support.image_cases import IMAGE_CASES, both_ways, branches, conv
from support.layer_cases import lowered, normal, run_compiled
from support.oracles import assert_close


@pytest.mark.parametrize("name", ["branches", "dense block", "resizing"])
def test_a_concatenation_copies_nothing(name, rng):
    steps = lowered(IMAGE_CASES[name](rng), AVX2)[1].steps
    assert "Concat" not in {step.name for step in steps}


def test_pads_write_only_their_borders(rng):
    program = lowered(IMAGE_CASES["borders"](rng), AVX2)[1]
    # A kernel's first argument is its result, and a step may have several parts.
    words = [x for step in program.steps for x in (step.kernel, *step.arguments)]
    written = [y for x, y in pairwise(words) if isinstance(x, Kernel) and isinstance(y, View)]
    assert sum(view.size for view in written) == program.outputs[0].size


def test_large_branches_on_several_threads(rng):
    """At this size the convolutions take their other paths."""
    case = branches(rng, (61, 67))
    with kr.flags.override(num_threads=3):
        assert_close(run_compiled(case), case.expected)


def random_assembly(seed, xp, x):
    """Values that are joined, padded and read again in any order, some of them many times."""
    rng, values = np.random.default_rng(seed), [x]

    def pick():
        return values[rng.integers(max(len(values) - 4, 0), len(values))]

    for choice in rng.integers(0, 7, 9):
        y = pick()
        if choice < 3:
            y = xp.concat([y, *(pick() for _ in range(choice + 1))], axis=3)
        elif choice == 3:
            y = conv(xp, y, normal(rng, 1, 1, y.shape[3], 8, scale=y.shape[3] ** -0.5))
        elif choice == 4:
            y = xp.pad(y, ((0, 0), (1, 0), (0, 0), (0, 3)))[:, :-1, :, 1:]
        elif choice == 5:
            y = xp.reshape(xp.stack([y, -y], axis=3), (*y.shape[:3], -1))
        else:
            y = xp.abs(y)
        values.append(y)
    return xp.concat(values[-3:], axis=3)


def test_random_assemblies_match_numpy(rng):
    for seed in range(60):
        case = both_ways(rng, [(2, 3, 4, 8)], partial(random_assembly, seed))
        assert_close(run_compiled(case), case.expected)
