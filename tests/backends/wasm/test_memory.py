"""The linear memory: its allocator, its growth and its end."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import wasmtime

import kernelry as kr
from kernelry_wasm.heap import Heap
from kernelry_wasm.sandbox import Sandbox
from support import layer_cases
from support.oracles import assert_close

GIB = 1 << 30


def test_freed_neighbours_join():
    heap = Heap(0, 4 * 64)
    a, b, c, d = (heap.allocate(n) for n in (1, 64, 0, 33))
    assert [block.address for block in (a, b, c, d)] == [0, 64, 128, 192]
    del a, c
    assert heap.allocate(65) is None
    del b
    assert heap.allocate(3 * 64).address == 0


def test_blocks_never_overlap_and_all_come_back(rng):
    heap, blocks = Heap(64, 1 << 20), []
    for _ in range(3000):
        if blocks and rng.random() < 0.48:
            blocks.pop(rng.integers(len(blocks)))
        else:
            blocks.append(heap.allocate(int(rng.integers(2000))))
    spans = sorted((block.address, block.address + block.nbytes) for block in blocks)
    assert (np.diff(np.ravel(spans)) >= 0).all()
    blocks.clear()
    assert heap.allocate((1 << 20) - 64).address == 64


def test_growth_leaves_arrays_and_tensors_unchanged():
    gone, kept = kr.asarray([0.0, 1.0, 2.0]) + 1, kr.asarray([3.0, 4.0]) + 1
    array = gone.numpy()
    kr.dispose(gone)
    assert float(kr.min(kr.full((64, 1 << 20), 7.0))) == 7
    assert array.tolist() == [1, 2, 3]
    assert (kept * 2).numpy().tolist() == [8, 10]


def test_a_vector_can_be_loaded_from_the_end_of_the_last_block():
    sandbox = Sandbox()
    start = sandbox.allocate(1).address
    block = sandbox.allocate((32 << 20) - start)
    assert block.address + block.nbytes == 32 << 20
    text = """(module (import "env" "memory" (memory 0)) (func (export "f") (param i32) (result f32)
        (f32x4.extract_lane 0 (v128.load (local.get 0)))))"""
    load = sandbox.exports("load", lambda: wasmtime.Module(sandbox.engine, text))["f"]
    assert sandbox.call("f", load, (32 << 20) - 4) == 0


def test_kernels_work_above_two_gib(sandbox, rng):
    # Fill every gap below, without touching the memory.
    fillers = []
    for size in (GIB // 4, 1 << 20, 4096, 64):
        while (block := sandbox.allocate(size)).address < 2 * GIB:
            fillers.append(block)
    for name in ("first layer", "winograd, small", "depthwise", "movement and reductions"):
        case = layer_cases.CASES[name](rng)
        assert_close(layer_cases.run_compiled(case), case.expected)


def test_the_end_of_memory_is_an_error_that_harms_nothing(sandbox):
    live = kr.asarray([1.0, 2.0]) * 2
    with pytest.raises(kr.BackendError, match=r"5,368,709,120 bytes.*4 GiB"):
        kr.ones((5, GIB // 4))
    assert (live + 1).numpy().tolist() == [3, 5]


def test_dropped_results_return_their_memory(sandbox, rng):
    case = layer_cases.CASES["first layer"](rng)
    f = kr.jit(case.function)
    used = []
    for _ in range(3):
        f(*case.inputs), case.function(*case.inputs)
        used.append((sandbox.heap.bytes_in_use(), kr.memory()))
    assert used[0] == used[2]


def test_plans_and_tensors_outlive_the_store(sandbox, monkeypatch):
    f, live = kr.jit(lambda x: kr.nn.relu(x) * 2), kr.asarray([-1.0, 2.0]) + 0.5
    f(live)
    generation = sandbox.generation
    with monkeypatch.context() as patch:
        patch.setattr(sandbox, "max_instances", 1)
        assert kr.jit(lambda x: x * x - x)(live).numpy().tolist() == [0.75, 3.75]
    assert sandbox.generation == generation + 1
    assert f(live).numpy().tolist() == [0, 5]


def test_threads_run_and_drop_products():
    def caller(n):
        with kr.use_backend("wasm"), kr.flags.override(fallback="error"):
            a = kr.asarray(np.full((5, 9), n, np.float32))
            for _ in range(1000):
                assert (kr.fused.matmul(a, a, transpose_b=True).numpy() == 9 * n * n).all()

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(caller, range(8)))
