from dataclasses import replace

import pytest

import kernelry as kr
from kernelry.engine.execution.scope import revision
from kernelry.engine.registry.backends import device_of
from support.requirements import missing


@pytest.fixture(autouse=True)
def runtime(pytestconfig):
    """Makes gpu current with all forwarding off, so that only its own kernels can run."""
    try:
        backend = device_of("gpu").backend
    except kr.BackendError as error:
        if "gpu" in (pytestconfig.getoption("backend") or ()):
            raise
        missing(str(error))
    with kr.use_backend("gpu"), kr.flags.override(gpu_cpu_forward=False, fallback="error"):
        yield backend.runtime


@pytest.fixture
def pretend(runtime):
    """Changes the limits that the device reported, for one test."""
    real = runtime.limits

    def change(**limits):
        runtime.limits = replace(real, **limits)
        revision.advance()

    yield change
    change()


@pytest.fixture
def launches(monkeypatch):
    """The kernel name, macros and work-group size of every launch that is encoded."""
    from kernelry_gpu.encoder import Encoder

    seen, launch = [], Encoder.launch

    def spy(encoder, source, items, *arguments, group=0, work=0):
        seen.append({"kernel": source.kernel_name, "group": group, **dict(source.macros)})
        launch(encoder, source, items, *arguments, group=group, work=work)

    monkeypatch.setattr(Encoder, "launch", spy)
    return seen


@pytest.fixture
def poisoned(monkeypatch, runtime):
    """Fills every new block, and the padding lanes of every upload, with NaN."""
    import numpy as np
    import pyopencl as cl

    import kernelry_gpu.runtime

    allocate, pack = runtime.allocate, kernelry_gpu.runtime.pack

    def allocate_nan(*arguments):
        block = allocate(*arguments)
        cl.enqueue_copy(runtime.queue, block.buffer, np.full(block.buffer.size, 0xFF, np.uint8))
        return block

    def pack_nan(array, padding):
        packed = pack(array, padding)
        if padding:
            packed[..., -padding:] = np.nan
        return packed

    monkeypatch.setattr(runtime, "allocate", allocate_nan)
    monkeypatch.setattr(kernelry_gpu.runtime, "pack", pack_nan)
