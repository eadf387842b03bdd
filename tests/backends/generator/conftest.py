import pytest

import kernelry as kr
from kernelry_cpu.simd.targets import NATIVE_TARGETS


@pytest.fixture(params=[*NATIVE_TARGETS, "wasm"])
def guarded(request):
    """The name of the current backend: cpu on each target, and wasm, with guard pages."""
    from support.guard_pages import guard_pages

    backend, target = ("wasm", "host") if request.param == "wasm" else ("cpu", request.param)
    settings = kr.flags.override(cpu_target=target, num_threads=2)
    with kr.use_backend(backend), settings, guard_pages():
        yield backend
