import numpy as np
import onnxruntime
import pytest

import kernelry as kr
from image_models import NAMES, model_path


@pytest.mark.parametrize("name", NAMES)
def test_image_models_match_onnx_runtime(name, rng):
    path = model_path(name)
    model, peer = kr.load(path), onnxruntime.InferenceSession(path)
    assert model.inputs == [("image", (None, 3, 224, 224), np.float32)]
    for batch in (1, 3):
        feeds = {"image": rng.standard_normal((batch, 3, 224, 224), np.float32)}
        (expected,) = peer.run(None, feeds)
        logits = model.run(feeds)["logits"]
        assert logits.shape == expected.shape
        assert np.abs(logits - expected).max() <= 1e-4 * np.abs(expected).max()
