"""Fusion must not cost a plan its threads, its memory or its compile time."""

import numpy as np
import pytest

import kernelry as kr
from kernelry_cpu.program.words import Linker
from kernelry_cpu.simd.targets import AVX2
from support.layer_cases import Case, lowered


def block(image, threads, **geometry):
    wide, filter = np.ones((1, 1, 64, 64), np.float32), np.ones((3, 3, 64, 1), np.float32)

    def function(x):
        y = kr.nn.depthwise_conv2d(kr.nn.conv2d(x, wide), filter, padding="same", **geometry)
        return kr.nn.conv2d(kr.nn.relu(y), wide)

    return lowered(Case(function, (np.ones(image, np.float32),), None), AVX2, threads)[1]


def test_the_products_of_one_long_line_are_shared_among_threads():
    first, _, last = block((1, 1, 4000, 64), threads=8).steps
    assert min(first.jobs, last.jobs) >= 8


def test_scratch_memory_follows_the_image_and_not_the_window():
    program = block((1, 64, 64, 64), threads=1, dilations=(300_000, 1))
    assert Linker(program).arena.size < 2 * 64**3 * 4


@pytest.mark.parametrize("finish", [lambda x: x, lambda x: kr.sum(x, axis=0), lambda x: x.mT])
def test_a_very_long_formula_is_written_out_at_most_twice(finish):
    def function(x):
        for _ in range(8):
            x = kr.sqrt(kr.exp(x))
        return finish(x)

    program = lowered(Case(function, (np.ones((40, 33), np.float32),), None), AVX2)[1]
    assert sum(
        kernel.source().count("= call <8 x float> @llvm.sqrt") for kernel in program.kernels()
    ) in (8, 16)


def test_an_index_is_checked_though_the_result_is_empty():
    with pytest.raises(IndexError, match="index 7 is out of range"):
        kr.jit(lambda x: kr.take(x, np.array([7]), axis=0) + 1)(np.ones((2, 0), np.float32))


def test_an_unrolled_loop_over_many_divisors_shares_its_kernels():
    def function(x):
        for i in range(200):
            x = (x * 31 + 7) % (1000 + i)
        return x

    program = lowered(Case(function, (np.ones(64, np.int32),), None), AVX2)[1]
    assert len(program.kernels()) <= 3
