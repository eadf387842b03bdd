"""The quantized kernels with each dot instruction. Integers must be exact, levels too."""

import platform
import re

import numpy as np
import pytest

import kernelry as kr
from kernelry_cpu.kernels.products.gemm import Gemm
from kernelry_cpu.kernels.products.winograd import Winograd
from kernelry_cpu.native import loader
from kernelry_cpu.simd.compiler import Machine, compile_assembly
from kernelry_cpu.simd.targets import ALL_TARGETS
from support.emulation import run_on_arm
from support.layer_cases import lowered, run_compiled
from support.oracles import assert_close
from support.quantized_cases import CASES


def assert_right(got, want):
    if want.dtype.kind == "f":
        assert_close(got, want)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_every_tile_stays_within_its_buffers(guarded, name, rng):
    case = CASES[name](rng)
    assert_right(run_compiled(case), case.expected)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("guarded", ["avx512-vnni", "avx2-vnni", "neon-dot"], indirect=True)
def test_dot_instructions(guarded, name, rng):
    if not loader.runs_here(ALL_TARGETS[kr.flags.cpu_target]):
        pytest.skip(f"not run: this processor lacks {kr.flags.cpu_target}")
    case = CASES[name](rng)
    assert_right(run_compiled(case), case.expected)


@pytest.mark.skipif(platform.machine().lower() not in ("aarch64", "arm64"), reason="needs Arm")
def test_arms_dot_product_is_found_where_numpy_finds_it():
    if np._core._multiarray_umath.__cpu_features__["ASIMDDP"]:
        assert loader.host_target().name == "neon-dot"


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", ["wasm"], indirect=True)
def test_wasm_without_relaxed_simd(backend, name, rng):
    case = CASES[name](rng)
    with kr.flags.override(wasm_relaxed_simd=False):
        assert_right(run_compiled(case), case.expected)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", ["neon", "neon-dot"])
def test_on_arm(target, name, rng, tmp_path):
    case = CASES[name](rng)
    assert_right(run_on_arm(case, ALL_TARGETS[target], tmp_path), case.expected)


@pytest.mark.parametrize(
    ("target", "name", "instructions"),
    [
        ("avx512-vnni", "unsigned by signed", {"vpdpbusd"}),
        ("avx2-vnni", "4 bits by bytes", {"vpdpbusd"}),
        ("avx512", "unsigned by 7 bits", {"vpmaddubsw", "vpmaddwd"}),
        ("avx2", "4 bits by bytes", {"vpmaddubsw", "vpmaddwd"}),
        ("avx2", "unsigned by signed", {"vpmaddwd"}),
        ("neon-dot", "unsigned by signed", {"sdot"}),
    ],
)
def test_a_target_uses_its_own_instruction(target, name, instructions, rng):
    target = ALL_TARGETS[target]
    kernels = lowered(CASES[name](rng), target)[1].kernels()
    (product,) = (kernel for kernel in kernels if isinstance(kernel.template, Gemm))
    assembly = compile_assembly(product.source(), Machine(target.triple, target.features))
    assert {*re.findall(r"\b(vpdpbusd|vpmaddubsw|vpmaddwd|sdot)\b", assembly)} == instructions


@pytest.mark.parametrize("name", ["dense", "padded", "depthwise"])
def test_requantizing_is_an_epilogue(name, rng):
    steps = lowered(CASES[name](rng), ALL_TARGETS["avx2"])[1].steps
    assert steps[-1].multiply_adds
    assert all(step.name.startswith("Quantized") for step in steps)


def test_rounded_rows_keep_nan_and_their_own_scale(guarded, rng):
    case = CASES["4 bits by bytes"](rng)
    factors = np.float32([1, 2**-60, 2**60, 0, 1, 1, 1])[:, None]
    a, bias = case.inputs[0] * factors, run_compiled(case._replace(inputs=(case.inputs[0] * 0,)))
    a[4, 40] = np.nan
    got = run_compiled(case._replace(inputs=(a,)))
    want = (case.expected - bias) * factors + bias
    assert np.isnan(got[4]).all()
    for row in (0, 1, 2, 3, 5):
        assert_close(got[row], want[row])


@pytest.mark.parametrize("target", ALL_TARGETS.values(), ids=ALL_TARGETS)
def test_winograd_serves_the_targets_without_a_dot_for_bytes(target, rng):
    for name in filter(lambda name: "winograd" in name, CASES):
        template = lowered(CASES[name](rng), target)[1].steps[-1].kernel.template
        assert isinstance(template, Gemm if target.dot in ("vnni", "sdot") else Winograd), name
