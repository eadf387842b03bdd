"""Ctrl-C ends a long run, leaves the library usable, and lets the process exit."""

import os
import signal
import subprocess
import sys

import pytest

import kernelry as kr
from support import layer_cases, served
from support.fresh_process import output_of
from support.oracles import assert_close
from support.requirements import for_backends, require_backend

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

# Each run would take minutes.
LONG_RUNS = """
import os, signal, threading, time, numpy as np, kernelry as kr
from concurrent.futures import ThreadPoolExecutor
from kernelry.graph.plans.plan import Plan

signal.signal(signal.SIGINT, signal.default_int_handler)
w, x = kr.asarray(np.eye(2048, dtype=np.float32)), kr.asarray(np.ones((2048, 2048), np.float32))

def many_steps(x):
    for _ in range(1000):
        x = x @ w
    return x

def one_step(x):
    return kr.nn.max_pool(kr.reshape(x, (1, 1024, 512, 8)), (512, 256), strides=1, padding="same")

def run(function):
    plan = Plan(kr.graph.trace(function, x))
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    plan([x])[0].numpy()

try:
    # A device cannot stop a kernel that it has begun.
    run(many_steps if kr.get_backend() == "gpu" else one_step)
except KeyboardInterrupt:
    with ThreadPoolExecutor(1) as other:
        print(other.submit(lambda: np.unique((x[:99] @ w).numpy())).result())
    # Helpers drop the cancelled plan, and then use no processor.
    before = -1
    while time.process_time() - before > 0.01:
        before = time.process_time()
        time.sleep(0.2)
run(many_steps)
"""


@for_backends(served.BACKENDS)
def test_a_long_run_ends_and_so_does_the_process(name):
    require_backend(name)
    environment = os.environ | {"KERNELRY_BACKEND": name, "KERNELRY_NUM_THREADS": "2"}
    command = [sys.executable, "-c", LONG_RUNS]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.returncode) == ("[1.]\n", -signal.SIGINT), done.stderr
    assert done.stderr.endswith("\nKeyboardInterrupt\n")


@for_backends(served.BACKENDS)
def test_an_endless_loop_ends(name):
    require_backend(name)
    code = f"""
        import signal, numpy as np, kernelry as kr

        kr.set_backend({name!r})
        climb = kr.jit(lambda x: kr.while_loop(lambda x: x[0] < 3, lambda x: x * 2, x))
        climb(np.ones(4, np.float32))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            climb(np.zeros(4, np.float32))
        except KeyboardInterrupt:
            print(climb(np.ones(4, np.float32)).numpy())
    """
    assert output_of(code, **served.NO_SMALL_ROUTE) == "[4. 4. 4. 4.]"


@pytest.mark.parametrize(
    ("name", "threads"),
    [
        pytest.param(name, threads, marks=getattr(pytest.mark, name))
        for name, threads in [("cpu", 1), ("cpu", 3), ("wasm", 1)]
    ],
)
def test_a_plan_that_pauses_after_every_job_gives_the_same_answer(name, threads, rng, monkeypatch):
    package = "kernelry_cpu.native" if name == "cpu" else "kernelry_wasm"
    monkeypatch.setattr(f"{package}.executable.BUDGET", 1)
    for case in (layer_cases.matmul(rng, 301, 700, 333), layer_cases.attention(rng)):
        with kr.use_backend(name), kr.flags.override(num_threads=threads):
            assert_close(kr.jit(case.function)(*case.inputs).numpy(), case.expected)
            assert_close(layer_cases.run_compiled(case), case.expected)


@for_backends(served.BACKENDS)
def test_interrupts_at_random_moments_leave_no_lock_held_and_no_wrong_number(name):
    require_backend(name)
    code = f"""
        import random, signal, sys, numpy as np, kernelry as kr
        from concurrent.futures import ThreadPoolExecutor

        w = kr.asarray(np.ones((16, 16), np.float32))
        jitted = kr.jit(lambda x: x @ w)

        def call(value):
            x = np.full((3, 16), value, np.float32)
            with kr.use_backend({name!r}):
                return bool((jitted(x).numpy() == 16 * value).all() and
                            ((x @ w).numpy() == 16 * value).all())

        kr.set_backend("reference")
        call(0)
        swallowed = set()
        sys.unraisablehook = lambda event: swallowed.add(event.object.__module__.split(".")[0])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for i in range(1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 5e-4))
                for _ in range(10):
                    assert call(i)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
        print(ThreadPoolExecutor(1).submit(call, 7).result(30), kr.get_backend())
        assert swallowed <= {{"wasmtime"}}, swallowed
    """
    assert output_of(code, **served.NO_SMALL_ROUTE) == "True reference"
