"""Every target's tiles give right answers here, and compile for their own instruction set."""

import re

import pytest

import kernelry as kr
from kernelry.testing import check_backend
from kernelry_cpu.kernels.chain import Chain
from kernelry_cpu.kernels.products.few_columns import FewColumns
from kernelry_cpu.kernels.products.few_rows import FewRows
from kernelry_cpu.kernels.products.gemm import Gemm
from kernelry_cpu.kernels.products.winograd import Winograd
from kernelry_cpu.simd.abi import Kernel
from kernelry_cpu.simd.compiler import Machine, compile_assembly
from kernelry_cpu.simd.targets import NATIVE_TARGETS, NEON
from support import layer_cases
from support.emulation import run_on_arm
from support.layer_cases import CASES, lowered, run_compiled
from support.oracles import assert_close

TILES = [
    pytest.param(target, tile, id=f"{target.name}-{tile.rows}x{tile.vectors}")
    for target in NATIVE_TARGETS.values()
    for tile in target.tiles
]
# The multiplication in the inner loop, and how an instruction shows that it uses the stack.
INSTRUCTIONS = {
    "avx512": (r"vfmadd\d+ps\s.*%zmm", r"\(%r[sb]p\).*%zmm|%zmm.*\(%r[sb]p\)"),
    "avx2": (r"vfmadd\d+ps\s.*%ymm", r"%ymm.*\(%rsp\)|zmm"),
    "sse": (r"\bmulps\s.*%xmm", r"%xmm.*\(%rsp\)|ymm"),
    "neon": (r"fmla\s+v\d+\.4s", r"\bq\d+, \[sp"),
}


def case_for(rng, target, tile):
    return layer_cases.matmul(rng, 101 * tile.rows - 1, 40, tile.vectors * target.lanes - 1)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", NATIVE_TARGETS)
def test_layers_match_float64(target, name, rng):
    case = CASES[name](rng)
    with kr.flags.override(cpu_target=target, num_threads=3):
        assert_close(run_compiled(case), case.expected)


@pytest.mark.parametrize("target", NATIVE_TARGETS)
def test_conformance(target):
    """Of the layers. test_conformance.py has the other kernels."""
    with kr.flags.override(cpu_target=target):
        report = check_backend("cpu", ["Attention", "LayerNorm", "RMSNorm"])
    assert report, report


@pytest.mark.parametrize(("target", "tile"), TILES)
def test_tile_matches_float64(target, tile, rng):
    case = case_for(rng, target, tile)
    (step,) = lowered(case, target)[1].steps
    assert step.kernel.template.tile == tile
    with kr.flags.override(cpu_target=target.name):
        assert_close(run_compiled(case), case.expected)


@pytest.mark.parametrize(("target", "tile"), TILES)
def test_tile_stays_in_the_registers_of_its_own_instruction_set(target, tile, rng):
    (step,) = lowered(case_for(rng, target, tile), target)[1].steps
    assembly = compile_assembly(step.kernel.source(), Machine(target.triple, target.features))
    multiply, spill = INSTRUCTIONS[target.name]
    inner = max(
        re.split(r"^\.LBB", assembly, flags=re.M), key=lambda b: len(re.findall(multiply, b))
    )
    inner = inner[: list(re.finditer(multiply, inner))[-1].end()]
    assert len(re.findall(multiply, inner)) == tile.rows * tile.vectors * target.unroll
    assert not re.search(spill, inner)


@pytest.mark.parametrize("target", NATIVE_TARGETS.values(), ids=NATIVE_TARGETS)
def test_the_cases_reach_the_paths_that_they_name(target, rng):
    def templates(name):
        return [step.kernel.template for step in lowered(CASES[name](rng), target)[1].steps]

    for name in ("matmul in parts", "convolution in parts"):
        assert sum(isinstance(template, Gemm) for template in templates(name)) > 1
    for name in ("few rows", "few rows, transposed"):
        assert [type(template) for template in templates(name)] == [FewRows]
    for name in ("one column", "two channels a group"):
        assert [type(template) for template in templates(name)] == [FewColumns]
    assert [template.group for template in templates("small groups")] == [2]
    for name, count in (("chain of three", 3), ("chain of two", 2)):
        program = lowered(CASES[name](rng), target)[1]
        assert [step.kernel.template for step in program.steps] == [Chain()]
        assert sum(isinstance(x, Kernel) for x in program.steps[0].arguments) == count
    for name in ("winograd, small", "winograd, large", "winograd, dilated"):
        assert [type(template) for template in templates(name)] == [Winograd]


@pytest.mark.parametrize("name", CASES)
def test_neon_code_runs_on_arm(name, rng, tmp_path):
    case = CASES[name](rng)
    assert_close(run_on_arm(case, NEON, tmp_path), case.expected)
