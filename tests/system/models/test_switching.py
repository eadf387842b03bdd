"""One program moves live tensors and a loaded model through every backend, and back."""

import gc
import itertools

import numpy as np
import onnxruntime
import pytest

import kernelry as kr
from support.image_models import model_path
from support.requirements import require_backend

pytestmark = pytest.mark.gpu

BACKENDS = ("cpu", "gpu", "wasm")


@pytest.fixture(autouse=True)
def restore_the_default():
    require_backend("gpu")
    before = kr.get_backend()
    yield
    kr.set_backend(before)


def test_a_model_and_its_tensors_follow_the_backend(rng):
    path, pixels = model_path("mobilenet_v2"), rng.standard_normal((1, 3, 224, 224), np.float32)
    peer = onnxruntime.InferenceSession(path)
    gc.collect()  # earlier tests' cycles
    start = kr.memory()
    model, image, results = kr.load(path), kr.asarray(pixels), []
    for name in (*BACKENDS, "cpu"):
        kr.set_backend(name)
        # Each image is made by the backend that comes before the one that reads it.
        with kr.profile() as profile:
            results.append((model(image), peer.run(None, {"image": pixels})[0]))
        assert {(r.backend, r.route) for r in profile.records} == {(name, "native")}
        image, pixels = image * 0.5, pixels * 0.5
    for logits, expected in results:
        assert np.abs(logits.numpy() - expected).max() <= 1e-4 * np.abs(expected).max()
    kr.dispose([model, image, results])
    assert kr.memory() == start


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(BACKENDS, 2)))
def test_a_reshaped_tensor_outlives_its_source_and_its_backend(first, second):
    gc.collect()  # earlier tests' cycles
    start = kr.memory()
    kr.set_backend(first)
    with kr.flags.override(small_route=False):
        x = kr.asarray([0.0, 1.0]) + 1
        column = kr.reshape(x, (2, 1))
        kr.set_backend(second)
        kr.dispose(x)
        assert (column + 1).numpy().tolist() == [[2], [3]]
    kr.dispose(column)
    assert kr.memory() == start
