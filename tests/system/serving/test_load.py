"""Many threads, and many calls."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelry as kr
from kernelry_cpu.native.threads import pool
from support import served
from support.fresh_process import output_of
from support.oracles import assert_close
from support.requirements import for_backends, require_backend


@pytest.mark.gpu
def test_eight_threads_share_a_model_and_switch_among_cpu_wasm_and_gpu():
    for name in served.BACKENDS:
        require_backend(name)
    model = kr.load(served.model_bytes())
    # The larger image is worth helper threads.
    images = [served.image(seed, *[(6, 7), (64, 64)][seed % 2]) for seed in range(8)]
    # All threads read these, so they race to upload them too.
    cases = [(kr.asarray(x), served.expected(x)) for x in images]

    def caller(number):
        for turn in range(number, number + 48):
            name, (x, expected) = served.BACKENDS[turn % 3], cases[turn % 8]
            with kr.use_backend(name), kr.flags.override(num_threads=3), kr.profile() as profile:
                y = model(x)
            assert {record.backend for record in profile.records} == {y.device} == {name}
            assert_close(y.numpy(), expected)
            with kr.use_backend(name), kr.flags.override(num_threads=3):
                assert_close(model.run({"x": x})["y"], expected)

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(caller, range(8), timeout=120))


@pytest.mark.skipif(sys.platform != "linux", reason="reads resident memory from /proc")
@for_backends(served.BACKENDS)
def test_ten_thousand_calls_with_changing_shapes_and_code_leave_memory_flat(name):
    require_backend(name)
    code = f"import sys; sys.path[:] = {sys.path}; from tools import soak; soak.main()"
    growth = output_of(code, KERNELRY_BACKEND=name, KERNELRY_CACHE_DIR="", **served.NO_SMALL_ROUTE)
    tensors, tensor_bytes, kernels, python_blocks, resident_bytes = map(int, growth.split())
    assert (tensors, tensor_bytes) == (0, 0)
    assert kernels < 20  # wasm drops them in batches
    assert python_blocks < 2000
    # Allocators take memory from the system a megabyte at a time.
    assert resident_bytes < 4 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and needs POSIX signals")
@for_backends(["cpu", "wasm"])
def test_sessions_loops_and_quantized_models_endure(name):
    require_backend(name)
    code = f"import sys; sys.path[:] = {sys.path}; from tools import endure; endure.main()"
    growth = output_of(code, KERNELRY_BACKEND=name, **served.NO_SMALL_ROUTE)
    tensors, tensor_bytes, python_blocks = map(int, growth.split())
    assert (tensors, tensor_bytes) == (0, 0)
    assert python_blocks < 1000


def test_a_cpu_caller_gets_helpers_only_for_cores_that_other_callers_leave(monkeypatch):
    offers, a = [], np.ones((400, 400), np.float32)
    monkeypatch.setattr(pool, "offer", lambda task, helpers: offers.append(helpers))
    for others in (0, 2, 7):
        monkeypatch.setattr(pool, "callers", set(range(others)))
        with kr.use_backend("cpu"), kr.flags.override(num_threads=4):
            # No helper ever comes, as on a machine whose cores are all taken.
            assert (kr.matmul(a, a).numpy() == 400).all()
    assert offers == [3, 1, 0]
