"""Real models run wholly on the device."""

import numpy as np
import onnxruntime
import pytest

import kernelry as kr
from support import decoders, quantized_models
from support.image_models import NAMES, minilm_path, model_path
from support.onnx_models import floats, onnx_runtime, parsed, runtime_session
from support.oracles import assert_close


@pytest.mark.parametrize("name", NAMES)
def test_image_models_match_onnx_runtime(runtime, name, rng):
    if "llvmpipe" in runtime.limits.name:
        pytest.skip("llvmpipe takes over a minute for the smallest")
    path = model_path(name)
    model, peer = kr.load(path), onnxruntime.InferenceSession(path)
    for batch in (1, 2):
        feeds = {"image": rng.standard_normal((batch, 3, 224, 224), np.float32)}
        (expected,) = peer.run(None, feeds)
        with kr.profile() as profile:
            logits = model.run(feeds)["logits"]
        assert {(r.backend, r.reason) for r in profile.records} == {("gpu", "compiled")}
        assert np.abs(logits - expected).max() <= 1e-4 * np.abs(expected).max()


def launches_of(run, feeds):
    with kr.profile() as profile:
        results = run(feeds)
    records = [record for record in profile.records if record.route != "traced"]
    assert {(r.backend, r.reason) for r in records} == {("gpu", "compiled")}
    return results, records


@pytest.mark.download
def test_minilm_is_at_most_70_launches(rng):
    feeds = {"input_ids": rng.integers(0, 30522, (1, 16)), "attention_mask": np.ones((1, 16), int)}
    feeds["token_type_ids"] = np.zeros((1, 16), int)
    with kr.flags.override(gpu_tuning="local"):
        results, records = launches_of(kr.load(minilm_path()).run, feeds)
    assert len(records) <= 70
    assert_close(results["last_hidden_state"], onnx_runtime(minilm_path(), feeds)[0], 1e-4)


@pytest.mark.parametrize(("network", "tool"), [("images", "statically"), ("tokens", "in_blocks")])
def test_quantized_models_run_wholly_on_the_device(network, tool, tmp_path):
    network, tool = (getattr(quantized_models, name) for name in (network, tool))
    path, feeds = quantized_models.made(tmp_path, network, tool)
    with kr.flags.override(gpu_tuning="local"):
        results, _ = launches_of(kr.load(path).run, feeds)
    # A sum that rounds the other way moves a result by a level.
    assert_close(next(iter(results.values())), onnx_runtime(path, feeds)[0], 1e-2)


@pytest.mark.parametrize("tuning", ["local", "registers"])
@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
def test_narrow_weights_stay_narrow(runtime, launches, kind, tuning):
    w, x = floats(40, 480), floats(9, 40)
    w = (
        np.float32(np.float16(w))
        if kind == "float16"
        else (w.view("u4") >> 16 << 16).view("f") * 2**40
    )
    model = kr.load(parsed("(float[9, 40] x) => (y) { y = MatMul(x, w) }", w=w))
    with kr.flags.override(gpu_tuning=tuning):
        assert_close(model.run({"x": x})["y"], x.astype(float) @ w)
    assert launches[-1]["WEIGHT"] == {"float16": "half", "bfloat16": "ushort"}[kind]


def test_a_sessions_cache_never_leaves_the_device(runtime, monkeypatch):
    data, shapes, download = decoders.grouped_decoder(), [], runtime.download
    monkeypatch.setattr(runtime, "download", lambda *a: shapes.append(a[1]) or download(*a))
    session = kr.load(data).session()
    # It outgrows its first room.
    for feeds, _, expected in decoders.following(
        runtime_session(data), decoders.turns([62, 1, 1, 1, 3])
    ):
        assert_close(session.run(feeds)["logits"], expected["logits"], 1e-4)
    assert max(map(len, shapes)) == 3
