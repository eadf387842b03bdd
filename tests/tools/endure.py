"""A session, a loop and a quantized model under Ctrl-C, threads, a fork and many calls.

It runs in a process of its own, on the current backend, and prints how much its memory grew.
"""

import gc
import os
import random
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

import kernelry as kr
from support import decoders, no_telemetry  # noqa: F401
from support.onnx_models import floats, onnx_runtime, parsed, runtime_session
from support.oracles import assert_close

LOOP = "(float[n, 1, 6] x) => (y) { all, y = LSTM<hidden_size = 8>(x, w, r) }"
QUANTIZED = """(float[n, 1, 6] x) => (y) {
    levels = QuantizeLinear(x, scale, zero)
    sums = MatMulInteger(levels, w, zero)
    y = Cast<to = 1>(sums)
}"""


def stateless(data):
    model, calls = kr.load(data), [{"x": floats(n, 1, 6)} for n in (3, 9, 20)]
    answers = [onnx_runtime(data, feeds)[0] for feeds in calls]
    return lambda i: assert_close(model.run(calls[i % 3])["y"], answers[i % 3], 1e-4)


def conversation():
    data = decoders.grouped_decoder()
    model = kr.load(data)
    steps = [*decoders.following(runtime_session(data), decoders.turns([60, *[1] * 8]))]

    def talk(i, attempt=lambda run: run()):
        session = model.session()
        for feeds, _, expected in steps:
            # An interrupt may also strike just after the state has moved on.
            while session.state[decoders.PASTS[0]].shape[2] < feeds["attention_mask"].shape[1]:
                if results := attempt(lambda feeds=feeds: session.run(feeds)):
                    assert_close(results["logits"], expected["logits"], 1e-4)

    return talk


def interrupted(run):
    with suppress(KeyboardInterrupt):
        try:
            signal.setitimer(signal.ITIMER_REAL, random.choice([0, random.uniform(1e-5, 1e-3)]))
            return run()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    return None


def main():
    levels = {"scale": 0.03125, "zero": np.uint8(128), "w": np.int8(floats(6, 16) * 20)}
    models = parsed(LOOP, w=floats(1, 32, 6), r=floats(1, 32, 8)), parsed(QUANTIZED, **levels)
    talk, others = conversation(), [*map(stateless, models)]

    def work(i):
        for each in (talk, *others):
            each(i)

    def memory(rounds):
        [*map(work, range(rounds))]
        gc.collect()
        return np.array([*kr.memory(), sys.getallocatedblocks()])

    warm = memory(12)
    print(*memory(48) - warm)
    with ThreadPoolExecutor(4) as pool:
        [*pool.map(work, range(12))]
    sys.unraisablehook = lambda event: None  # wasmtime's finalizers can swallow an interrupt
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for i in range(20):
        talk(i, interrupted)
        for each in others * 5:
            interrupted(lambda each=each, i=i: each(i))
    work(0)
    if kr.get_backend() != "gpu":
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
        if not os.fork():
            work(1)
            os._exit(0)
        assert os.wait()[1] == 0


if __name__ == "__main__":
    main()
