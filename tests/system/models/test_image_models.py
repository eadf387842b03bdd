import numpy as np
import onnxruntime
import pytest

import kernelry as kr
from support.image_models import NAMES, model_path


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("backend", ["cpu", "wasm"], indirect=True)
def test_image_models_match_onnx_runtime(backend, name, rng):
    path = model_path(name)
    model, peer = kr.load(path), onnxruntime.InferenceSession(path)
    assert model.inputs == [("image", (None, 3, 224, 224), np.float32)]
    for batch in (1, 3):
        feeds = {"image": rng.standard_normal((batch, 3, 224, 224), np.float32)}
        (expected,) = peer.run(None, feeds)
        with kr.flags.override(fallback="error"), kr.profile() as profile:
            logits = model.run(feeds)["logits"]
        assert {(r.backend, r.reason) for r in profile.records} == {(backend, "compiled")}
        assert logits.shape == expected.shape
        assert np.abs(logits - expected).max() <= 1e-4 * np.abs(expected).max()
