"""A model holds each weight once, and still has the original when that is wanted."""

import gc
import os
import pickle
import tempfile
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import kernelry as kr
from support import quantized_models
from support.onnx_models import floats, parsed
from support.oracles import assert_close

TEXT = "(float[N, 512] x) => (y) { y = MatMul(x, wide) }"
X, W = floats(3, 512), floats(512, 1024)
EXPECTED = np.float64(X) @ W
pytestmark = pytest.mark.skipif(not hasattr(os, "preadv"), reason="weights stay in memory here")


@pytest.fixture
def packed(tmp_path):
    """It has run, and its file is gone."""
    (path := tmp_path / "model.onnx").write_bytes(parsed(TEXT, wide=W))
    model = kr.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    model(X)
    path.unlink()
    return model


def held_bytes(data):
    kr.load(data)(X)  # so that nothing is compiled below
    gc.collect()
    tracemalloc.start()
    model = kr.load(data)
    model(X)
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return held


def test_each_weight_is_held_once_and_stays_narrow():
    assert held_bytes(parsed(TEXT, wide=W)) < 1.2 * W.nbytes
    text = TEXT.replace("{", "{ wide = DequantizeLinear(w, scale)")
    assert held_bytes(parsed(text, w=np.int8(W * 20), scale=0.05)) < 0.35 * W.nbytes


@pytest.mark.parametrize(
    ("dtype", "widened", "share"),
    [
        (ml_dtypes.bfloat16, "Cast<to=1>(w)", 0.6),
        (np.float16, "Cast<to=1>(w)", 0.6),
        (ml_dtypes.int4, "DequantizeLinear(w, scale)", 0.25),
    ],
)
def test_narrow_weights_are_packed_narrow(dtype, widened, share):
    text = TEXT.replace("{", f"{{ wide = {widened}")
    data = parsed(text, opset=21, ir_version=10, w=W.astype(dtype), scale=0.05)
    assert held_bytes(data) < share * W.nbytes


def test_a_tfjs_model_holds_each_weight_once(packed, tmp_path):
    packed.save(tmp_path / "saved", {"x": X.shape})
    assert held_bytes(tmp_path / "saved") < 1.2 * W.nbytes


def test_other_shapes_and_backends(packed):
    assert_close(packed(X[:1]).numpy(), EXPECTED[:1])
    for backend in ("wasm", "reference", "cpu"):
        with kr.use_backend(backend):
            assert_close(packed(X).numpy(), EXPECTED)


def test_pickling_and_saving(packed, tmp_path):
    assert_close(pickle.loads(pickle.dumps(packed))(X).numpy(), EXPECTED)
    packed.save(tmp_path / "saved", {"x": X.shape})
    assert_close(kr.load(tmp_path / "saved")(X).numpy(), EXPECTED)


def test_gradients(packed):
    gradient = kr.grad(lambda x: kr.sum(packed(x)))(kr.asarray(X))
    assert_close(gradient.numpy(), np.tile(np.float64(W).sum(1), (3, 1)))


def test_without_room_for_a_temporary_file(monkeypatch):
    def full(**_):
        raise OSError("No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    model = kr.load(parsed(TEXT, wide=W))
    for backend in ("cpu", "reference"):
        with kr.use_backend(backend):
            assert_close(model(X).numpy(), EXPECTED)


@pytest.mark.parametrize(
    ("network", "tool", "settings"),
    [
        ("images", "statically", {}),
        ("images", "statically", {"form": "QOperator"}),
        ("tokens", "dynamically", {}),
        ("tokens", "in_blocks", {"block_size": 32}),
    ],
)
def test_a_quantized_model_is_pickled_and_saved(tmp_path, network, tool, settings):
    network, tool = (getattr(quantized_models, name) for name in (network, tool))
    path, feeds = quantized_models.made(tmp_path, network, tool, **settings)
    model, (x,) = kr.load(path), feeds.values()
    y = model(x).numpy()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(x), y)
    model.save(tmp_path / "saved", dict.fromkeys(feeds, x.shape))
    x = x.astype(np.int32) if x.dtype.kind == "i" else x
    np.testing.assert_allclose(kr.load(tmp_path / "saved")(x), y, atol=np.ptp(y) / 100)


def test_many_models_leave_descriptors_for_others():
    data, before = parsed(TEXT, wide=W[:, :32]), len(os.listdir("/dev/fd"))
    models = [kr.load(data) for _ in range(50)]
    for model in models:
        assert_close(model(X).numpy(), EXPECTED[:, :32])
    assert len(os.listdir("/dev/fd")) - before < 40
