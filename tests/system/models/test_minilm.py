import numpy as np
import onnxruntime
import pytest

import kernelry as kr
from support.image_models import minilm_path


@pytest.mark.parametrize("backend", ["cpu", "gpu", "wasm"], indirect=True)
def test_minilm_matches_onnx_runtime(backend, rng):
    path = minilm_path()
    model, peer = kr.load(path), onnxruntime.InferenceSession(path)
    for batch, length in ((1, 1), (1, 16), (3, 37)):
        mask = np.arange(length) < np.linspace(length, length / 3, batch)[:, None]
        feeds = {
            "input_ids": rng.integers(0, 30522, (batch, length)),
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": rng.integers(0, 2, (batch, length)),
        }
        with kr.profile() as profile:
            (states,) = model.run(feeds).values()
        assert {record.backend for record in profile.records if "MatMul" in record.name} == {
            backend
        }
        np.testing.assert_allclose(states, peer.run(None, feeds)[0], rtol=0, atol=1e-4, strict=True)
