"""The ops' samples as compiled plans, which is the only way to most of cpu's generated code."""

from itertools import chain
from zlib import crc32

import numpy as np
import pytest

import kernelry as kr
from kernelry.engine.data.spec import each_input
from kernelry.engine.registry.backends import device_of
from kernelry.testing import check_backend, runner, samples
from kernelry.testing.cases import cases
from kernelry.testing.compile_hook import hook_takes
from kernelry_cpu.simd.targets import NATIVE_TARGETS
from support.routes import COMPILED, POOLS, PRODUCTS


def is_usual(inputs, attrs):
    """Whether a plan has no excuse to decline the sample."""
    dtypes = [*(x.dtype for x in each_input(inputs)), attrs.get("dtype", np.float32)]
    return all(x.size for x in each_input(inputs)) and all(d in (np.float32, bool) for d in dtypes)


def check_in_plans(backend, kernel):
    with kr.profile() as profile:
        report = check_backend(backend, [kernel], compiled=True)
    assert report, report
    assert report.kernels[0].passed >= max(1, sum(is_usual(*call) for call in samples(kernel)))
    # The oracle runs on `reference`, and nothing else may.
    ran = {
        (r.backend, r.route, r.reason)
        for r in profile.records
        if r.backend != "reference" or r.route != "native"
    }
    assert ran == {(backend, "native", "compiled")}


@pytest.mark.parametrize("kernel", sorted(COMPILED["cpu"]))
def test_every_dtype_on_every_target(guarded, kernel, request, monkeypatch):
    """By default, the targets each take the declared samples, and cpu's share out the rest.

    wasm compiles its eager calls, so shared/test_conformance.py tries all its dtypes.
    """

    # sse and neon have the same vectors, so they share out the kernels too.
    idle = ("sse", "neon")[crc32(kernel.encode()) % 2]
    takers = [name for name in NATIVE_TARGETS if name != idle]

    def is_mine(case):
        turn = crc32(f"{kernel} {case.dtype}".encode()) % len(takers)
        is_tried = guarded == "wasm" and kernel in kr.list_kernels("wasm")
        mine = guarded == "wasm" or takers[turn] == kr.flags.cpu_target
        return case.is_declared or (mine and not is_tried)

    def shared_out(*given):
        return [list(filter(is_mine, forms)) for forms in cases(*given)]

    if not request.config.getoption("every_dtype"):
        if guarded == "cpu" and kr.flags.cpu_target == idle:
            pytest.skip("the other target of four lanes has this kernel")
        monkeypatch.setattr(runner, "cases", shared_out)
    check_in_plans(guarded, kernel)


@pytest.mark.parametrize("backend", ["cpu", "wasm"], indirect=True)
@pytest.mark.parametrize("kernel", sorted(COMPILED["cpu"]))
def test_only_complex_numbers_and_integer_products_are_declined(backend, kernel):
    kinds = "f" if kernel in PRODUCTS | POOLS else "biuf"
    for case in chain.from_iterable(cases(kernel, backend, 0)):
        specs = (*each_input(case.request.inputs), *case.request.outputs)
        is_taken = all(x.dtype.kind in kinds for x in specs)
        if kernel == "MaxPool":
            is_taken |= case.dtype in (np.int8, np.uint8)
        elif kernel == "MatMulNBits":
            is_taken = case.dtype == np.float32
        elif kernel == "Scatter" and case.request.attrs["add"]:
            is_taken &= case.dtype != bool
        assert hook_takes(device_of(backend), case) == is_taken


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize("kernel", sorted(COMPILED["gpu"]))
def test_gpu(backend, kernel, monkeypatch):
    """A plan of one node has the eager call's programs, and `every-dtype` tries those in full."""
    monkeypatch.setattr(runner, "cases", lambda *given: [forms[:1] for forms in cases(*given)])
    check_in_plans(backend, kernel)
