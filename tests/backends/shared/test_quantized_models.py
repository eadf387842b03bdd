"""Files from ONNX Runtime's quantizers, and from its optimizer after them."""

from functools import cache

import numpy as np
import pytest

import kernelry as kr
from support import quantized_models as models
from support.onnx_models import onnx_runtime
from support.quantized_models import dynamically, halved, images, in_blocks, statically, tokens
from support.routes import PRODUCTS

BYTES = {"QuantizedConv2D", "QuantizedDepthwiseConv2D", "QuantizedMatMul"}
BLOCKS, SIGNED = {"MatMulNBits"}, {"data": "QInt8"}
# The network, the tool and its settings, and the kernels that cpu and wasm must run.
FILES = {
    "qdq": (images, statically, {"per_channel": True}, BYTES),
    "qdq, signed": (images, statically, SIGNED, BYTES),
    "qdq, unsigned weights": (images, statically, {"weights": "QUInt8"}, BYTES),
    "qdq, 4-bit weights": (images, statically, {"weights": "QInt4", "per_channel": True}, BYTES),
    "qdq, 16 bits": (images, statically, {"data": "QUInt16"}, set()),
    "qdq, tokens": (tokens, statically, SIGNED | {"per_channel": True}, {"QuantizedMatMul"}),
    "operators": (images, statically, {"form": "QOperator", "per_channel": True}, BYTES),
    "operators, signed": (images, statically, SIGNED | {"form": "QOperator"}, BYTES),
    "operators, tokens": (tokens, statically, {"form": "QOperator"}, {"QuantizedMatMul"}),
    "dynamic": (tokens, dynamically, {"per_channel": True}, {"QuantizedMatMul"}),
    "dynamic, unsigned": (images, dynamically, {"weights": "QUInt8"}, BYTES),
    "4 bits": (tokens, in_blocks, {"block_size": 32, "is_symmetric": True, "level": 4}, BLOCKS),
    "a table": (
        tokens,
        in_blocks,
        {"block_size": 16, "ops": ("MatMul", "Gather")},
        BLOCKS,
    ),
    "4 bits, qdq": (tokens, in_blocks, {"block_size": 32, "form": "QDQ"}, BLOCKS),
    "8 bits": (tokens, in_blocks, {"block_size": 128, "bits": 8, "level": 4}, BLOCKS),
    "float16": (tokens, halved, {}, set()),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    @cache
    def make(name):
        network, tool, settings, _ = FILES[name]
        path, feeds = models.made(tmp_path_factory.mktemp("narrow"), network, tool, **settings)
        plain = onnx_runtime(path.read_bytes(), feeds)[0]
        optimized, fused = models.optimized(path, feeds)
        # A rare tie may round the other way, so allow a part of what quantizing itself costs.
        cost = noise(plain, onnx_runtime(network()[0], feeds)[0])
        answers, allowed = [plain, fused], max(1.5 * noise(fused, plain), cost / 2)
        if "level" in settings:  # which lets a kernel round its rows, or not
            folder, unrounded = tmp_path_factory.mktemp("narrow"), settings | {"level": None}
            other, _ = models.made(folder, network, tool, **unrounded)
            answers.append(onnx_runtime(other.read_bytes(), feeds)[0])
        if tool is halved:  # ONNX Runtime computes in float32, and a backend need not
            allowed = np.finfo(np.float16).eps * noise(plain, 0)
        return (path, optimized), feeds, answers, allowed

    return make


def noise(a, b):
    return np.sqrt(np.mean(np.square(a - b, dtype=float)))


@pytest.mark.parametrize("is_optimized", [False, True], ids=["as made", "optimized"])
@pytest.mark.parametrize("name", FILES)
def test_agrees_with_onnx_runtime(backend, files, name, is_optimized):
    if backend == "gpu" and "," in name:
        pytest.skip("each of its formulas would be a build, and it has the plain form")
    paths, feeds, answers, allowed = files(name)
    with kr.profile() as profile:
        (got,) = kr.load(paths[is_optimized]).run(feeds).values()
    assert (got.shape, got.dtype) == (answers[0].shape, answers[0].dtype)
    assert min(noise(got, answer) for answer in answers) <= allowed
    if backend in ("cpu", "wasm", "gpu"):
        assert {(r.backend, r.route) for r in profile.records} == {(backend, "native")}, profile
        ran = {record.name for record in profile.records}
        assert FILES[name][3] <= ran
        assert FILES[name][3] != BYTES or not ran & PRODUCTS
