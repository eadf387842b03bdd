"""GroupQueryAttention and the rotary embeddings, beside ONNX Runtime."""

import numpy as np
import pytest

import kernelry as kr
from support.onnx_models import assert_matches, floats, one_node, onnx_runtime

HEADS, KV_HEADS, DEPTH = 4, 2, 32
MICROSOFT = {"domain": "com.microsoft"}
COUNTS = {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "outputs": 3, "fed": 7, **MICROSOFT}
# The new tokens, the room in the past, and how many tokens each of the batch then has.
STEPS = {
    "a padded prompt": (5, 0, [5, 3]),
    "a prompt into a buffer": (5, 9, [5]),
    "a padded token": (1, 6, [7, 4]),
    "a token into a buffer": (1, 12, [7, 7]),
    "a second prompt": (4, 6, [10]),
}


def operands(new, room, lengths):
    batch = len(lengths)
    return [
        *(floats(batch, new, heads * DEPTH) for heads in (HEADS, KV_HEADS, KV_HEADS)),
        *(floats(batch, KV_HEADS, room, DEPTH) for _ in range(2)),
        np.int32(lengths) - 1,
        np.int32(max(lengths)),
    ]


@pytest.fixture(autouse=True)
def without_compiling():
    with kr.use_backend("reference"):
        yield


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_group_query_attention(step):
    new, _, lengths = step
    given, unused, batch, total = operands(*step), [None] * 3, len(lengths), max(lengths)
    whole, half = ([floats(20, pairs) / 2 for _ in range(2)] for pairs in (DEPTH // 2, DEPTH // 4))
    packed = [np.concatenate(given[:3], axis=2), None, None, *given[3:]]
    positions = np.arange(batch * new).reshape(batch, new)[::-1] + 2
    for inputs, attrs in [
        (given, {}),
        (given, {"scale": 0.1, "softcap": 1.5, "local_window_size": 3}),
        (given, {"smooth_softmax": 1}),
        (given, {"causal": 0}),
        ([*packed, *whole], {"do_rotary": 1}),
        ([*given, *half], {"do_rotary": 1, "rotary_interleaved": 1}),
        ([*given, *half, positions], {"do_rotary": 1}),
        ([*given, *unused, floats(1, HEADS, new, total)], {"softcap": 2.0}),
        ([*given, *unused, floats(batch, 1, new, total), floats(HEADS)], {}),
    ]:
        assert_matches("GroupQueryAttention", *inputs, **attrs, **COUNTS)


def test_a_cache_of_one_window_gives_the_same_results():
    settings = {"sliding_window_cache": 1, "local_window_size": 3, **COUNTS}
    ours = theirs = operands(1, 4, [1])[3:5]
    for total in range(1, 9):
        given = operands(1, 0, [total])
        y, *theirs = onnx_runtime(
            *one_node("GroupQueryAttention", *given[:3], *theirs, *given[5:], **settings)
        )
        data, feeds = one_node("GroupQueryAttention", *given[:3], *ours, *given[5:], **settings)
        result, *ours = kr.load(data).run(feeds).values()
        np.testing.assert_allclose(result, y, 1e-5, 1e-5, strict=True)


def test_queries_and_keys_may_be_normalized_first():
    given, scales = operands(1, 6, [7]), [floats(DEPTH), floats(DEPTH)]
    data, feeds = one_node("GroupQueryAttention", *given, *[None] * 7, *scales, **COUNTS)
    for i, scale in enumerate(scales):
        x = given[i].reshape(-1, DEPTH).astype(float)
        x = x / np.sqrt(np.square(x).mean(1, keepdims=True) + 1e-6) * scale
        given[i] = x.reshape(given[i].shape).astype(np.float32)
    expected = onnx_runtime(*one_node("GroupQueryAttention", *given, **COUNTS))
    for y, wanted in zip(kr.load(data).run(feeds).values(), expected, strict=True):
        np.testing.assert_allclose(y, wanted, 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize(
    ("change", "attrs", "message"),
    [
        ({}, {"qk_output": 1}, "qk_output=1"),
        ({}, {"k_quant_type": "PER_TENSOR"}, "k_quant_type"),
        ({}, {"do_rotary": 1}, "needs the inputs cos_cache"),
        ({2: None}, {}, "only one of key and value"),
        ({3: floats(1, KV_HEADS, 6, 8)}, {}, "does not fit"),
        ({5: np.int32([7])}, {}, "out of range"),
        ({5: np.int32([-5])}, {}, "out of range"),
        ({6: np.int32(9)}, {}, "attention mask must cover"),
    ],
)
def test_what_cannot_be_honoured_is_refused(change, attrs, message):
    given = [change.get(i, x) for i, x in enumerate(operands(1, 6, [7]))]
    data, feeds = one_node("GroupQueryAttention", *given, **attrs, **COUNTS)
    with pytest.raises(kr.ModelError, match=message):
        kr.load(data).run(feeds)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("shape", [(2, 3, 24), (2, 3, 3, 8)])
def test_both_rotary_embeddings(shape, interleaved):
    x, positions = floats(*shape), np.int64([[0, 1, 2], [7, 3, 3]])
    for pairs, attrs in ((4, {}), (2, {"rotary_embedding_dim": 4, "num_heads": 3})):
        cos, sin, attrs = floats(9, pairs), floats(9, pairs), attrs | {"interleaved": interleaved}
        for places in (positions, [4]):
            assert_matches("RotaryEmbedding", x, places, cos, sin, fed=2, **attrs, **MICROSOFT)
        attrs |= {"num_heads": 3, "opset": 23}
        assert_matches("RotaryEmbedding", x, cos, sin, positions, **attrs)
        assert_matches("RotaryEmbedding", x, cos[positions], sin[positions], **attrs)
