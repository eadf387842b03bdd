"""Whole models under Node and from C, against ONNX Runtime and TF.js."""

import numpy as np
import pytest

import kernelry as kr
from support import decoders, quantized_models
from support.exports import exported, for_targets, target_case
from support.image_models import minilm_path, model_path
from support.onnx_models import floats, onnx_runtime, parsed, runtime_session
from support.tfjs.graph_models import SAMPLES, sample
from support.tfjs.real_tfjs import assert_close

everywhere = for_targets("wasm", "native", "neon")


def assert_match(results, source, calls, tolerance=1e-4):
    peer = runtime_session(source)
    for got, feeds in zip(results, calls, strict=True):
        assert isinstance(got, dict), got
        for output, want in zip(peer.get_outputs(), peer.run(None, feeds), strict=True):
            assert got[output.name].dtype == want.dtype
            assert_close(got[output.name], want, tolerance)


def assert_small(folder, source):
    code = [*folder.glob("*.wasm"), *folder.glob("*.mjs")]
    assert sum(file.stat().st_size for file in code) < 150_000
    assert (folder / "weights.bin").stat().st_size <= 1.05 * source.stat().st_size


@pytest.mark.download
@pytest.mark.parametrize("name", ["mobilenet_v2", "resnet18"])
@everywhere
def test_an_image_model(name, target, tmp_path):
    path, calls = model_path(name), [{"image": floats(1, 3, 224, 224)}]
    run = exported(kr.load(path), tmp_path / "out", target)
    assert_match(run(calls), path, calls)
    if target == "wasm":
        calls.append({"image": floats(2, 3, 224, 224)})
        assert_match(run(calls, relaxed=True), path, calls)
        assert_small(tmp_path / "out", path)


@pytest.mark.download
@everywhere
def test_minilm_with_free_lengths(target, tmp_path, rng):
    shapes = [(1, 1), (3, 5), (1, 19)] + [(2, 1), (1, 512)] * (target != "neon") + [(1, 513)]
    calls = [
        {
            "input_ids": rng.integers(0, 30522, shape),
            "attention_mask": np.int64(rng.random(shape) < 0.8) | (np.arange(shape[1]) == 0),
            "token_type_ids": rng.integers(0, 2, shape),
        }
        for shape in shapes
    ]
    *results, too_long = exported(kr.load(minilm_path()), tmp_path / "out", target)(calls)
    assert_match(results, minilm_path(), calls[:-1])
    if target == "wasm":
        assert "out of the model's range: batch_size = 1, sequence_length = 513" in too_long
        assert_small(tmp_path / "out", minilm_path())
    else:
        assert too_long == 2


@pytest.mark.parametrize(
    ("target", "name"),
    [target_case(target, name) for name in SAMPLES for target in ("wasm", "native")]
    # The others are slow under QEMU.
    + [target_case("neon", name) for name in ("blazeface-front", "facemesh")],
)
def test_a_published_tfjs_model(name, target, tmp_path):
    folder, feeds, expected, tolerance = sample(name)
    shapes = {key: x.shape for key, x in feeds.items()}
    options = {"input_shapes": shapes, "outputs": [*expected]}
    (results,) = exported(kr.load(folder), tmp_path / "out", target, **options)([feeds])
    for output, want in expected.items():
        assert_close(results[output], want, tolerance)


@pytest.mark.parametrize(
    ("network", "tool", "settings"),
    [
        ("images", "statically", {"per_channel": True}),
        ("tokens", "dynamically", {}),
        ("tokens", "in_blocks", {"block_size": 32}),
        ("images", "halved", {}),
    ],
)
@everywhere
def test_a_quantized_model(network, tool, settings, target, tmp_path):
    network, tool = (getattr(quantized_models, name) for name in (network, tool))
    path, feeds = quantized_models.made(tmp_path, network, tool, **settings)
    # A sum that rounds the other way moves a result by a level.
    assert_match(exported(kr.load(path), tmp_path / "out", target)([feeds]), path, [feeds], 1e-2)


@everywhere
def test_a_decoder(target, tmp_path):
    data, steps = decoders.grouped_decoder(), decoders.turns([5, 1, 1, 90, 1])
    calls = [feeds | past for feeds, past, _ in decoders.following(runtime_session(data), steps)]
    shapes = dict.fromkeys(decoders.PASTS, (1, decoders.KV_HEADS, None, decoders.DEPTH))
    run = exported(kr.load(data), tmp_path / "out", target, input_shapes=shapes)
    assert_match(run(calls), data, calls)


@everywhere
def test_a_recurrent_layer_and_a_loop_that_ends_by_its_data(target, tmp_path):
    data = parsed(
        """(float[steps, 1, 6] x) => (float[1, 1, 8] y, int64 count) {
            states, last = LSTM<hidden_size = 8>(x, w, r)
            y, count = Loop("", yes, last, zero) <body = turn (
                int64 i, bool going, float[1, 1, 8] h, int64 before
            ) => (bool more, float[1, 1, 8] twice, int64 after) {
                twice = Add(h, h)
                after = Add(before, one)
                size = ReduceL1<keepdims = 0>(twice)
                more = Less(size, limit)
            }>
        }""",
        w=floats(1, 32, 6),
        r=floats(1, 32, 8),
        limit=300.0,
        yes=True,
        zero=0,
        one=1,
    )
    calls = [{"x": floats(steps, 1, 6)} for steps in (1, 2, 40, 300)]
    assert onnx_runtime(data, calls[0])[1] > 3
    assert_match(exported(kr.load(data), tmp_path / "out", target)(calls), data, calls)


@everywhere
def test_every_size_of_image(target, tmp_path):
    data = parsed(
        """(float[1, 3, h, w] x) => (y, means) {
            a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, first)
            b = Relu(a)
            c = Conv(b, second)
            y = Resize<mode = "linear">(c, "", scales)
            means = GlobalAveragePool(c)
        }""",
        first=floats(16, 3, 3, 3),
        second=floats(16, 16, 3, 3) / 12,
        scales=np.float32([1, 1, 2, 2]),
    )
    sizes = [(5, 5), (6, 700), (33, 7), (64, 65), (4, 9)]
    calls = [{"x": floats(1, 3, *size)} for size in sizes]
    *results, too_small = exported(kr.load(data), tmp_path / "out", target)(calls)
    assert_match(results, data, calls[:-1])
    assert too_small == 2 or "h = 4, w = 9" in too_small
