"""Decoding token by token, with a key/value cache that starts empty and grows at each call."""

from itertools import pairwise

import numpy as np
import pytest

import kernelry as kr
from support import decoders
from support.onnx_models import onnx_runtime, parsed, runtime_session
from support.oracles import assert_close

WORDS, HEADS, DEPTH, LONGEST = 29, 2, 8, 32
WIDTH = HEADS * DEPTH
PAST = f"float[1, {HEADS}, past, {DEPTH}]"
DECODER = f"""(int64[1, new] tokens, {PAST} past_keys, {PAST} past_values)
    => (logits, keys, values) {{
    cache_shape = Shape(past_keys)
    seen = Gather(cache_shape, two)
    tokens_shape = Shape(tokens)
    count = Gather(tokens_shape, one)
    total = Add(seen, count)
    positions = Range(seen, total, one)
    meanings = Gather(word_table, tokens)
    places = Gather(place_table, positions)
    x = Add(meanings, places)

    normal = LayerNormalization(x, gain)
    projected = MatMul(normal, qkv)
    parts = Reshape(projected, three_times_the_heads)
    by_head = Transpose<perm = [0, 2, 1, 3]>(parts)
    q, k, v = Split<axis = 1>(by_head)
    keys = Concat<axis = 2>(past_keys, k)
    values = Concat<axis = 2>(past_values, v)

    columns = Transpose<perm = [0, 1, 3, 2]>(keys)
    products = MatMul(q, columns)
    scores = Div(products, root)
    key_positions = Range(zero, total, one)
    query_positions = Unsqueeze(positions, last_axis)
    visible = LessOrEqual(key_positions, query_positions)
    masked = Where(visible, scores, hidden)
    weights = Softmax(masked)
    mixed = MatMul(weights, values)

    by_token = Transpose<perm = [0, 2, 1, 3]>(mixed)
    joined = Reshape(by_token, one_row_a_token)
    y = Add(x, joined)
    logits = MatMul(y, vocabulary)
}}"""
NO_CACHE = dict.fromkeys(["past_keys", "past_values"], np.zeros((1, HEADS, 0, DEPTH), np.float32))


@pytest.fixture
def decoder(rng):
    shapes = {
        "word_table": (WORDS, WIDTH),
        "place_table": (LONGEST, WIDTH),
        "gain": (WIDTH,),
        "qkv": (WIDTH, 3 * WIDTH),
        "vocabulary": (WIDTH, WORDS),
    }
    return parsed(
        DECODER,
        **{name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()},
        zero=0,
        one=1,
        two=2,
        last_axis=[-1],
        root=DEPTH**0.5,
        hidden=-np.inf,
        three_times_the_heads=[1, -1, 3 * HEADS, DEPTH],
        one_row_a_token=[1, -1, WIDTH],
    )


@pytest.mark.parametrize("backend", ["cpu", "wasm", "gpu"], indirect=True)
def test_each_step_matches_onnx_runtime_on_the_whole_text(backend, decoder, rng):
    text = rng.integers(0, WORDS, (1, 19))
    logits, keys, values = onnx_runtime(decoder, {"tokens": text, **NO_CACHE})
    model = kr.load(decoder)
    # A prompt, then single tokens past a vector's width; then again, with a piece in the middle.
    for ends in (range(4, 20), (1, 2, 7, 8)):
        cache, start = NO_CACHE, 0
        for end in ends:
            with kr.profile() as profile:
                results = model.run({"tokens": text[:, start:end], **cache})
            products = [r for r in profile.records if "MatMul" in r.name]
            assert {(r.backend, r.reason) for r in products} == {(backend, "compiled")}
            assert_close(results["logits"], logits[:, start:end])
            assert_close(results["keys"], keys[:, :, :end])
            assert_close(results["values"], values[:, :, :end])
            cache, start = {"past_keys": results["keys"], "past_values": results["values"]}, end


@pytest.mark.parametrize("backend", ["cpu", "wasm", "gpu"], indirect=True)
def test_a_session_appends_to_a_plain_exports_cache(backend, decoder, rng):
    text = rng.integers(0, WORDS, (1, 12))
    logits, keys, _ = onnx_runtime(decoder, {"tokens": text, **NO_CACHE})
    session = kr.load(decoder).session({"past_keys": "keys", "past_values": "values"})
    for start, end in pairwise([0, 4, 5, 6, 11, 12]):
        with kr.profile() as profile:
            results = session.run({"tokens": text[:, start:end]})
        assert_close(results["logits"], logits[:, start:end])
        names = {record.name for record in profile.records}
        assert backend == "gpu" or ("UpdateCache" in names and "Concat" not in names)
    assert_close(session.state["past_keys"], keys)


@pytest.mark.parametrize("backend", ["cpu", "wasm", "gpu"], indirect=True)
def test_logits_follow_onnx_runtime_through_two_turns(backend):
    data, tokens = decoders.grouped_decoder(), 2 if backend == "gpu" else 300
    model, counts = kr.load(data), [11, *[1] * tokens, 9, 1]
    session, traces = model.session(), []
    for feeds, past, expected in decoders.following(runtime_session(data), decoders.turns(counts)):
        with kr.profile() as profile:
            assert_close(session.run(feeds)["logits"], expected["logits"])
        traces += profile.traces
        products = [record for record in profile.records if record.name == "BatchMatMul"]
        # A full cache moves to a larger room by eager calls, on a device with memory of its own.
        moving = {("Slice", "wasm", ""), ("PadV2", "wasm", "")}
        others = [r for r in profile.records if (r.name, r.backend, r.reason) not in moving]
        checked = products if backend == "gpu" else others
        assert {(r.backend, r.reason) for r in checked} == {(backend, "compiled")}
        assert backend == "gpu" or "Attention" in {record.name for record in checked}
        for name, y in model.run(feeds | past).items():
            assert_close(y, expected[name])
    assert len(traces) == 2  # for one token, and for several after a past
