"""The object that an export for C gives, as a linker and a program see it."""

import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest

import kernelry as kr
from kernelry_cpu.simd.targets import ALL_TARGETS
from support.exports import compiled, run_in_c, tokens, toolchain
from support.oracles import assert_close
from support.requirements import program

pytestmark = pytest.mark.cpu


def test_two_models_in_threads_and_every_error(tmp_path):
    weights = {"first": tokens.WEIGHTS, "second": -tokens.WEIGHTS}
    for name, each in weights.items():
        kr.export(tokens.model(each), tmp_path / name, target="native", name=name)
    source = Path(__file__).with_name("two_models.c")
    more = ("-std=c11", "-pthread", f"-I{tmp_path}", tmp_path / "second" / "second.o")
    command = compiled(tmp_path / "first", None, source, *more)
    done = subprocess.run(command, cwd=tmp_path, input=tokens.IDS.tobytes(), capture_output=True)
    assert done.returncode == 0, done.stderr
    for results in np.frombuffer(done.stdout, np.float32).reshape(4, 2, 2, 7, 48):
        for y, each in zip(results, weights.values(), strict=True):
            assert_close(y, tokens.expected(weights=each))


def far_from_simple(x, counts):
    """What a compiler is apt to leave to libc, libm or libgcc."""
    wide = kr.astype(x, kr.float64)
    halves = kr.astype(kr.astype(wide, kr.float16), kr.float32)
    rounded = kr.floor(x) + kr.round(x) + kr.trunc(wide) + kr.sin(wide) + x % 0.7
    return halves, rounded, counts // (counts + 3), kr.pad(x, [(0, 99), (0, 0)]), kr.sum(x, axis=0)


@pytest.mark.parametrize("instructions", ALL_TARGETS)
def test_it_needs_no_library_and_has_no_state(instructions, tmp_path):
    graph = kr.graph.trace(far_from_simple, kr.ones((600, 600)), kr.ones(9, dtype=kr.int64))
    kr.export(graph, tmp_path, target="native", instructions=instructions)
    command = [program("readelf", "binutils"), "--wide", "--syms", "-S", tmp_path / "model.o"]
    rows = [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
    assert sorted((row[-1], row[-2] == "UND") for row in rows if "GLOBAL" in row) == [
        (f"model_{name}", False) for name in ("arena_bytes", "output_shape", "run")
    ]
    assert [row for row in rows if "WA" in row] == []


def test_it_links_into_a_shared_library(tmp_path):
    kr.export(tokens.model(), tmp_path, target="native")
    strict = ("-shared", "-nostdlib", "-Wl,--fatal-warnings,--no-undefined,-z,text")
    assert subprocess.call([toolchain()[0], *strict, "model.o"], cwd=tmp_path) == 0


@pytest.mark.skipif(platform.machine() != "x86_64", reason="links with the host's gcc")
@pytest.mark.parametrize(
    ("name", "lacking", "having"),
    [("avx2", "SandyBridge", "Haswell"), ("avx2", "qemu64", "max"), ("avx512", "Haswell", None)],
)
def test_a_processor_without_the_instructions_is_told(name, lacking, having, tmp_path):
    kr.export(tokens.model(), folder := tmp_path / "out", target="native", instructions=name)
    qemu, calls = program("qemu-x86_64", "qemu-user"), [{"ids": tokens.IDS}]
    assert run_in_c(folder, calls, emulator=[qemu, "-cpu", lacking]) == [1]
    if having:
        (results,) = run_in_c(folder, calls, emulator=[qemu, "-cpu", having])
        assert_close(results["y"], tokens.expected())
