import sys

import numpy as np
import pytest

from kernelry.engine.registry import backends
from support import image_models
from support.onnx_models import onnx_runtime, parsed


@pytest.fixture(autouse=True)
def forget_imports(monkeypatch, tmp_path):
    """Undoes --import after each test, and gives a function that does so sooner."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    known = set(backends.list_backends())

    def forget():
        for name in set(backends._entries) - known:
            backends._entries.pop(name).announce_change()
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(tmp_path)):
                del sys.modules[name]

    yield forget
    forget()


@pytest.fixture(scope="session")
def resnet18():
    """Its path, two images, and what ONNX Runtime makes of them."""
    path = image_models.model_path("resnet18")
    images = np.random.default_rng(0).standard_normal((2, 3, 224, 224), np.float32)
    return path, images, onnx_runtime(path.read_bytes(), {"image": images})[0]


@pytest.fixture
def small_model(tmp_path):
    """The file of a network in which each layer has something that the others lack."""
    rng = np.random.default_rng(0)
    shapes = {"w1": (8, 3, 3, 3), "w2": (8, 8, 3, 3), "w3": (72, 8, 1, 1), "w4": (72, 72)}
    weights = {name: rng.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    text = """(float[N, 3, H, W] x) => (float[N, N] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
        b = Relu(a)
        c = Conv <dilations = [2, 2]> (b, w2, b1)
        d = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
        e = Conv <strides = [2, 2]> (d, w3, b3)
        f = GlobalAveragePool(e)
        g = Flatten(f)
        h = MatMul(g, w4)
        y = Gemm <transB = 1> (h, g)
    }"""
    biases = {"b1": np.float32(rng.random(8) - 0.5), "b3": np.float32(rng.random(72))}
    (tmp_path / "small.onnx").write_bytes(parsed(text, **weights, **biases))
    return tmp_path / "small.onnx"
