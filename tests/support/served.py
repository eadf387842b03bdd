"""A small model with free dimensions, and its answers in float64, for the tests of serving."""

import numpy as np

import kernelry as kr
from support import oracles

BACKENDS = ("cpu", "wasm", "gpu")
# For a fresh process: every call that a backend can run is its own.
NO_SMALL_ROUTE = {"KERNELRY_SMALL_ROUTE": "0"}
_FILTER = np.random.default_rng(0).standard_normal((3, 3, 16, 16), np.float32) / 12


def network(x, filter=_FILTER):
    return kr.mean(kr.fused.conv2d(x, filter, padding="same", activation="relu"), axis=(1, 2))


def expected(x):
    return np.maximum(oracles.conv2d(x, _FILTER, padding="same"), 0).mean((1, 2))


def image(seed, height=6, width=7):
    return np.random.default_rng(seed).standard_normal((1, height, width, 16), np.float32)


def model_bytes():
    """`network` as an ONNX model from `x` to `y`."""
    from support.onnx_models import parsed

    text = """(float[n, h, w, 16] x) => (float[n, 16] y) {
        planes = Transpose<perm = [0, 3, 1, 2]>(x)
        sums = Conv<pads = [1, 1, 1, 1]>(planes, filter)
        positive = Relu(sums)
        y = ReduceMean<axes = [2, 3], keepdims = 0>(positive)
    }"""
    return parsed(text, filter=_FILTER.transpose(3, 2, 0, 1))


def forms():
    """The network as a model, a jitted function and eager calls, each from an array to an array."""
    model, filter = kr.load(model_bytes()), kr.asarray(_FILTER)
    jitted = kr.jit(lambda x: network(x, filter))
    return [
        lambda x: model.run({"x": x})["y"],
        lambda x: jitted(x).numpy(),
        lambda x: network(x, filter).numpy(),
    ]
