"""Threads, processes, packed weights and the routes of eager calls."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelry as kr
from kernelry_cpu.native import loader
from support import layer_cases, oracles
from support.fresh_process import output_of
from support.layer_cases import CASES, normal, run_compiled
from support.oracles import assert_close


def routes(function, *args, **kwargs):
    with kr.profile() as profile:
        function(*args, **kwargs)
    return [(record.name, record.route, record.backend) for record in profile.records]


@pytest.mark.parametrize(
    ("size", "dtype", "route", "backend"),
    [
        (128, np.float32, "native", "cpu"),
        (4, np.float32, "small", "reference"),
        (128, np.float64, "forwarded", "reference"),
    ],
)
def test_only_large_float32_calls_use_generated_code(size, dtype, route, backend):
    a = np.ones((size, size), dtype)
    assert routes(kr.fused.matmul, a, a, a[0]) == [("_FusedMatMul", route, backend)]


def test_a_small_call_loads_no_compiler():
    program = """
        import sys, kernelry as kr
        assert float(kr.fused.matmul([[1.0, 2.0]], [[3.0], [4.0]], activation="relu")) == 11
        assert not any(name.startswith("llvmlite") for name in sys.modules)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True)


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_any_number_of_threads_gives_the_same_answer(threads, rng):
    for case in (
        layer_cases.matmul(rng, 301, 700, 333),
        layer_cases.residual_conv(rng, (2, 37, 41, 32), (3, 3), 48, padding="same"),
        layer_cases.depthwise_silu(rng, (3, 40, 40, 80), (3, 3), padding="same"),
    ):
        with kr.flags.override(num_threads=threads):
            assert_close(run_compiled(case), case.expected)


def test_concurrent_callers_share_a_plan_and_the_pool(rng):
    w = normal(rng, 256, 256, scale=1 / 16)
    f = kr.jit(lambda x: kr.nn.relu(x @ w) @ w)

    def caller(seed):
        x = normal(np.random.default_rng(seed), 150, 256)
        expected = np.maximum(np.float64(x) @ w, 0) @ w
        with kr.flags.override(num_threads=3):
            for _ in range(30):
                assert_close(f(x).numpy(), expected)

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(caller, range(8)))


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_child_compiles_and_runs_on_threads():
    program = """
        import os, signal, threading, numpy as np, kernelry as kr
        kr.flags.num_threads = 2
        a = np.ones((300, 300), np.float32)
        assert (kr.matmul(a, a).numpy() == 300).all()
        if os.fork() == 0:
            signal.alarm(30)
            y = kr.fused.matmul(a, a, activation="relu6").numpy()
            os._exit(0 if (y == 6).all() and threading.active_count() == 2 else 1)
        assert os.wait()[1] == 0
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True, timeout=60)


def test_an_eager_weight_is_packed_once_and_freed_with_its_tensor(rng):
    start = kr.memory()
    x, w = kr.asarray(normal(rng, 70, 128)), kr.asarray(normal(rng, 128, 128))
    unpacked = kr.memory()
    kr.matmul(x, w)
    packed = kr.memory()
    assert packed.num_bytes == unpacked.num_bytes + 128 * 128 * 4
    kr.matmul(x[:33], w)
    assert kr.memory() == packed
    kr.dispose([x, w])
    assert kr.memory() == start


def test_numpy_operands_are_read_afresh_and_never_kept(rng):
    a, b = normal(rng, 70, 128), normal(rng, 128, 90)
    start, first, expected = kr.memory(), kr.matmul(a, b), oracles.matmul(a, b)
    assert kr.memory().num_bytes == start.num_bytes + 70 * 90 * 4
    b *= 2
    assert_close(kr.matmul(a, b).numpy(), 2 * expected)
    assert_close(first.numpy(), expected)


def test_a_new_shape_shares_code_and_folded_weights(rng):
    w = kr.asarray(normal(rng, 64, 32, 1, 1))
    f = kr.jit(lambda x: kr.nn.conv2d(x, kr.permute_dims(w, (2, 3, 1, 0))) * 3)
    f(normal(rng, 1, 12, 12, 32))
    memory, compiled = kr.memory(), loader.load.cache_info().misses
    x = normal(rng, 3, 18, 7, 32)
    assert_close(f(x).numpy(), 3 * np.float64(x) @ w.numpy()[:, :, 0, 0].T)
    assert (kr.memory(), loader.load.cache_info().misses) == (memory, compiled)


@pytest.mark.parametrize("name", ["grouped and dilated", "depthwise", "functions"])
def test_elementwise_ops_share_the_step_of_what_they_follow(name, rng):
    case = CASES[name](rng)
    assert len(routes(kr.jit(case.function), *case.inputs)) == 1


def test_a_nan_stays_in_its_window_when_eager_or_without_winograd(rng):
    x, w = normal(rng, 1, 24, 24, 64), normal(rng, 3, 3, 64, 64)
    x[0, 9, 10, 3] = np.nan
    expected = oracles.conv2d(x, w)

    def f(x):
        return kr.nn.conv2d(x, w)

    assert_close(f(x).numpy(), expected)
    assert np.isnan(kr.jit(f)(x).numpy()[np.isnan(expected)]).all()
    with kr.flags.override(winograd=False):
        assert_close(kr.jit(f)(x).numpy(), expected)


def test_a_kernel_can_compile_while_it_makes_a_cached_copy():
    code = """
        import signal, numpy as np, kernelry as kr

        getattr(signal, "alarm", int)(60)
        basis = kr.ones((2048, 1100))
        project = kr.jit(lambda w: w @ basis)
        kr.register_op("Project", ("w",), infer=lambda inputs, _: ((8, 1100), kr.float32))

        @kr.register_kernel("Project", "cpu")
        def kernel(call):
            w = call.inputs["w"]
            return w.cached("projected", lambda: project(w.numpy()).numpy())

        print(kr.run_kernel("Project", {"w": kr.ones((8, 2048))}).numpy().max())
    """
    assert output_of(code, KERNELRY_NUM_THREADS="2") == "2048.0"
