"""Real models run wholly on the device."""

import numpy as np
import onnxruntime
import pytest

import kernelry as kr
from support.image_models import NAMES, model_path


@pytest.mark.parametrize("name", NAMES)
def test_image_models_match_onnx_runtime(name, rng):
    path = model_path(name)
    model, peer = kr.load(path), onnxruntime.InferenceSession(path)
    for batch in (1, 2):
        feeds = {"image": rng.standard_normal((batch, 3, 224, 224), np.float32)}
        (expected,) = peer.run(None, feeds)
        with kr.profile() as profile:
            logits = model.run(feeds)["logits"]
        assert {(r.backend, r.reason) for r in profile.records} == {("gpu", "compiled")}
        assert np.abs(logits - expected).max() <= 1e-4 * np.abs(expected).max()
