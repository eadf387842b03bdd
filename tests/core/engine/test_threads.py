"""Calls into a backend are serialized unless it is thread safe."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelry as kr
from support.fresh_process import output_of


def in_threads(count, work):
    def on_npu(i):
        with kr.use_backend("npu"):
            return work(i)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(on_npu, range(count), timeout=60))


def test_one_thread_at_a_time_enters_kernels_transfers_and_free(npu):
    inside, overlaps = set(), []

    def watched(function):
        def call(*arguments):
            inside.add(threading.get_ident())
            time.sleep(0)
            overlaps.append(len(inside) > 1)
            inside.discard(threading.get_ident())
            return function(*arguments)

        return call

    npu.upload, npu.download, npu.free = map(watched, (npu.upload, npu.download, npu.free))
    npu.implement("Add", watched(np.add))
    results = in_threads(8, lambda i: {float(kr.add(float(i), 1.0)) for _ in range(50)})
    assert results == [{i + 1} for i in range(8)]
    assert overlaps and not any(overlaps)
    assert (npu.buffers, len(npu.freed)) == ({}, 8 * 50 * 3)


def test_a_thread_safe_backend_runs_calls_together_and_uploads_once(make_backend):
    npu, together = make_backend(thread_safe=True), threading.Barrier(4, timeout=30)
    npu.implement("Neg", lambda x: -x + 0 * together.wait())
    x = kr.asarray(1.0)
    assert in_threads(4, lambda i: float(-x)) == [-1] * 4
    assert npu.uploads == 1


def test_a_tensor_dropped_inside_a_kernel_is_freed_after_it(npu):
    doomed, freed_inside = [kr.asarray(1.0, device="npu")], []
    npu.implement("Neg", lambda x: doomed.clear() or freed_inside.extend(npu.freed) or -x)
    kr.negative(2.0)
    assert (freed_inside, npu.buffers) == ([], {})


def test_two_backends_that_read_each_others_results_do_not_deadlock(make_backend):
    names = ["npu", "other"]
    for name in names:
        make_backend(name).implement("Add", lambda a, b: time.sleep(0) or a + b)

    def alternate(i):
        x = 0.0
        for step in range(100):
            with kr.use_backend(names[(i + step) % 2]):
                x = kr.add(x, 1.0)
        return float(x)

    assert in_threads(4, alternate) == [100] * 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_while_a_kernel_runs_can_use_the_backend():
    code = """
        import os, signal, threading, warnings, kernelry as kr

        class Npu(kr.Backend):
            forward_to = "reference"
            def upload(self, array): return array
            def download(self, data, shape, dtype): return data

        entered, forked = threading.Event(), threading.Event()
        kr.register_backend("npu", Npu)
        kr.register_kernel("Neg", "npu")(lambda call: -call.inputs["x"].data)

        @kr.register_kernel("Abs", "npu")
        def slow(call):
            entered.set()
            forked.wait()
            return call.inputs["x"].data

        kr.set_backend("npu")
        threading.Thread(target=kr.abs, args=(1.0,)).start()
        entered.wait()
        warnings.simplefilter("ignore", DeprecationWarning)
        if os.fork() == 0:
            signal.alarm(30)
            os._exit(int(kr.negative(-7.0)))
        forked.set()
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert output_of(code) == "7"


@pytest.mark.parametrize("attempt", range(3))
def test_threads_may_be_the_first_to_use_different_backends(attempt):
    code = """
        import sys
        from concurrent.futures import ThreadPoolExecutor
        import kernelry as kr

        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(8) as pool:
            print(all(pool.map(kr.list_kernels, ["wasm", "cpu", "gpu", "reference"] * 2)))
    """
    assert output_of(code) == "True"
