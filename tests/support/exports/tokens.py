"""A small model with a free length and an index."""

import numpy as np

import kernelry as kr
from support.onnx_models import parsed

_rng = np.random.default_rng(0)
WORDS = 50
TABLE, WEIGHTS = (_rng.standard_normal(shape, np.float32) for shape in [(WORDS, 64), (64, 48)])
IDS = _rng.integers(0, WORDS, (2, 7))


def model(weights=WEIGHTS):
    text = """(int64[2, n] ids) => (float[2, n, 48] y) {
        rows = Gather(table, ids)
        sums = MatMul(rows, weights)
        y = Relu(sums)
    }"""
    return kr.load(parsed(text, table=TABLE, weights=weights))


def expected(ids=IDS, weights=WEIGHTS):
    return np.maximum(TABLE[ids].astype(float) @ weights, 0)
