"""The ops' samples as compiled plans, which is the only way to most of cpu's generated code."""

import numpy as np
import pytest

import kernelry as kr
from kernelry.engine.data.spec import each_input
from kernelry.testing import check_backend, samples
from kernelry_cpu.simd.targets import NATIVE_TARGETS
from support.routes import COMPILED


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
@pytest.mark.parametrize("target", NATIVE_TARGETS)
def test_each_cpu_target(target, kernel):
    with kr.flags.override(cpu_target=target):
        check_in_plans("cpu", kernel)


@pytest.mark.parametrize(
    ("backend", "kernel"),
    [(backend, kernel) for backend in ("wasm", "gpu") for kernel in sorted(COMPILED[backend])],
    indirect=["backend"],
)
def test_other_backends(backend, kernel):
    check_in_plans(backend, kernel)
