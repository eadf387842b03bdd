from collections import Counter

import numpy as np
import onnxruntime
import pytest

import kernelry as kr
from support.graph_compiler import give_compiler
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


FEEDS = {
    "input_ids": np.arange(100, 124).reshape(2, 12),
    "attention_mask": np.int64(np.arange(12) < [[12], [7]]),
    "token_type_ids": np.zeros((2, 12), np.int64),
}
LAYERS = {"Attention": 6, "LayerNorm": 13, "Gelu": 6}


def test_minilm_traces_to_its_layers():
    nodes = kr.load(minilm_path()).trace(FEEDS).nodes
    assert Counter(node.op for node in nodes if node.traits.layer) == LAYERS


@pytest.mark.parametrize("refuses", [LAYERS, ("_FusedMatMul", "Softmax")], ids="+".join)
def test_a_compiler_that_refuses_what_has_pieces_gets_minilm_whole(npu, refuses):
    graphs = give_compiler(npu, refuses=refuses)
    with kr.flags.override(fallback="error"):
        (states,) = kr.load(minilm_path(), backend="npu").run(FEEDS).values()
    assert len(graphs) == 1
    expected = onnxruntime.InferenceSession(minilm_path()).run(None, FEEDS)[0]
    np.testing.assert_allclose(states, expected, rtol=0, atol=1e-4)
