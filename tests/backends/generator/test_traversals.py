"""Elementwise loops over every arrangement of strides, against NumPy."""

import numpy as np
import pytest

import kernelry as kr
from kernelry_cpu.simd.targets import AVX2
from support.image_cases import IMAGE_CASES, WALKS
from support.layer_cases import lowered, normal


@pytest.mark.parametrize("name", WALKS)
def test_each_arrangement_gets_its_tile(name, rng):
    (step,) = lowered(IMAGE_CASES[name](rng), AVX2)[1].steps
    template = step.kernel.template
    assert (template.height, " ".join(template.accesses)) == WALKS[name][2:]


def test_random_transposes_and_slices_match_numpy_on_several_threads(rng):
    for _ in range(150):
        shape = rng.choice([1, 2, 3, 4, 5, 8, 9, 17, 67], rng.integers(2, 5))
        x, perm = normal(rng, *shape), tuple(rng.permutation(len(shape)).tolist())
        index = tuple(slice(None, None, int(rng.choice([1, 1, 1, 1, 2, -1]))) for _ in shape)
        with kr.flags.override(num_threads=3):
            y = kr.jit(lambda x, i=index, p=perm: -kr.permute_dims(x[i], p))(x)
        np.testing.assert_array_equal(y.numpy(), -x[index].transpose(perm))
