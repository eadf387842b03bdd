import os
import pickle
import subprocess
import sys

import numpy as np

import kernelry as kr

X = np.ones((2, 100), np.float32)


def traced(x=X, last=1.0, alpha=0.2, swap=False, order=1):
    w = np.ones((100, 100), np.float32)
    w[57, 43] = last

    def f(x):
        a, b = (x @ w, x)[::order]
        y = kr.nn.leaky_relu(a - b, alpha)
        return (x, y) if swap else (y, x)

    return kr.graph.trace(f, x)


def test_any_difference_shows():
    changes = [{}, {"x": X[:1]}, {"last": 2.0}, {"alpha": 0.25}, {"swap": True}, {"order": -1}]
    assert len({traced(**change).fingerprint() for change in changes}) == len(changes)


def test_equal_graphs_agree_in_any_process():
    graph = kr.graph.optimize(traced())
    assert kr.graph.optimize(traced()).fingerprint() == graph.fingerprint()
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).fingerprint())"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output(
        [sys.executable, "-c", code], input=pickle.dumps(graph), env=environment
    )
    assert printed.decode().strip() == graph.fingerprint()
