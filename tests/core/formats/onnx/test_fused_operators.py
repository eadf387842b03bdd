"""ONNX Runtime's fused operators, in the forms that it runs, beside ONNX Runtime."""

from collections import Counter
from functools import partial

import numpy as np
import pytest

import kernelry as kr
from support.onnx_models import assert_matches, floats, one_node

matches = partial(assert_matches, domain="com.microsoft")
X, WEIGHTS, BIAS = floats(2, 5, 8), floats(8, 24) / 3, floats(24)
FLAGS = np.int32([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
MASKS = {
    "none": None,
    "ends": np.int32([3, 5]),
    "ends and starts": np.int32([3, 5, 0, 1]),
    "flags": FLAGS,
    "flags for each query": np.int32(floats(2, 5, 5) > -0.5) | np.eye(5, dtype=np.int32),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("attrs", [{}, {"scale": 0.3, "mask_filter_value": -3.0}])
def test_attention_with_each_form_of_mask(mask, attrs):
    matches("Attention", X, WEIGHTS, BIAS, mask, num_heads=2, **attrs)


def test_attention_with_a_past_a_bias_or_unequal_widths():
    mask, past = np.ones((2, 8), np.int32), floats(2, 2, 2, 3, 4)
    matches("Attention", X, WEIGHTS, BIAS, mask, past, num_heads=2, unidirectional=1, outputs=2)
    matches("Attention", X, WEIGHTS, BIAS, FLAGS, None, floats(1, 2, 5, 5), num_heads=2)
    matches("Attention", X, WEIGHTS, BIAS, num_heads=2, qkv_hidden_sizes=[6, 6, 12])


def test_multi_head_attention():
    attend = partial(matches, "MultiHeadAttention", num_heads=2)
    key, value, past = floats(2, 5, 8), floats(2, 5, 8), floats(2, 2, 2, 3, 4)
    attend(X, key, value, BIAS, FLAGS, fed=3)
    attend(X, key, value, None, np.int32([3, 5]), floats(2, 1, 5, 5), fed=3)
    attend(X, key, value, BIAS, None, None, *past, unidirectional=1, fed=3, outputs=3)
    attend(X, *past, fed=3)
    attend(floats(2, 1, 8), floats(2, 7, 8), floats(2, 7, 4), fed=3)


def test_packed_operands_are_those_given_apart():
    """ONNX Runtime takes these forms on a GPU alone."""

    def run(*operands):
        data, feeds = one_node("MultiHeadAttention", *operands, num_heads=2, domain="com.microsoft")
        return kr.load(data).run(feeds)["y0"]

    packed = floats(2, 5, 2, 3, 4)
    query, key, value = (packed[:, :, :, i].reshape(2, 5, 8) for i in range(3))
    np.testing.assert_allclose(run(packed), run(query, key, value), 1e-5, 1e-6)
    np.testing.assert_allclose(run(query, packed[:, :, :, 1:]), run(packed), 1e-5, 1e-6)


def test_embeddings_and_their_norm():
    ids, tables = np.int32([[3, 1, 0, 6, 2]] * 2), (floats(7, 8), floats(9, 8))
    embed = partial(matches, "EmbedLayerNormalization", ids, outputs=3)
    mask = np.sort(FLAGS)[:, ::-1].copy()
    embed(FLAGS, *tables, floats(2, 8), floats(8), floats(8), mask, epsilon=0.1)
    embed(None, *tables, None, floats(8), floats(8), None, ids[:1] + 2)


@pytest.mark.parametrize("flags", range(16))
def test_fused_matmul_with_every_transpose(flags):
    names = ("transA", "transB", "transBatchA", "transBatchB")
    attrs = {name: flags >> i & 1 for i, name in enumerate(names)}
    matches("FusedMatMul", floats(3, 3, 3, 3), floats(3, 3, 3, 3), alpha=0.5, **attrs)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", []), ("LeakyRelu", [0.3]), ("Clip", [-0.5, 1.0]), ("HardSigmoid", [0.3, 0.4])],
)
def test_a_product_with_an_activation(activation, parameters):
    listed = {"activation_params": parameters} if parameters else {}
    operands = floats(1, 4, 5, 5), floats(6, 2, 3, 3), floats(6), floats(1, 6, 5, 5)
    matches("FusedConv", *operands, group=2, pads=[1] * 4, activation=activation, **listed)
    if activation != "Clip":
        named = dict(zip(("activation_alpha", "activation_beta"), parameters, strict=False))
        operands = floats(2, 3), floats(4, 3), floats(4)
        matches("FusedGemm", *operands, transB=1, beta=2.0, activation=activation, **named)


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "layer"),
    [
        ("Attention", (X, WEIGHTS, BIAS, FLAGS), {"num_heads": 2}, "Attention"),
        ("MultiHeadAttention", (X, X, X), {"num_heads": 2}, "Attention"),
        ("SkipLayerNormalization", (X, X, floats(8)), {}, "LayerNorm"),
        ("SkipSimplifiedLayerNormalization", (X, X, floats(8)), {}, "RMSNorm"),
        ("BiasGelu", (X, floats(8)), {}, "Gelu"),
        ("FastGelu", (X,), {}, "Gelu"),
    ],
)
def test_the_importer_names_its_layer(op, operands, attrs, layer):
    data, feeds = one_node(op, *operands, domain="com.microsoft", **attrs)
    assert Counter(node.op for node in kr.load(data, optimize=False).trace(feeds).nodes)[layer] == 1


@pytest.mark.parametrize(
    ("operands", "attrs", "words"),
    [
        ((X, WEIGHTS, BIAS), {"num_heads": 3}, "does not split into 3 heads"),
        ((X, WEIGHTS, BIAS, np.int32([1, 2, 3])), {"num_heads": 2}, "its mask is"),
        ((X, WEIGHTS, BIAS), {"num_heads": 2, "do_rotary": 1}, "do_rotary=1"),
        ((X, WEIGHTS, BIAS, None, None, None, 3), {"num_heads": 2}, "past_sequence_length"),
    ],
)
def test_what_attention_cannot_do_is_refused(operands, attrs, words):
    data, feeds = one_node("Attention", *operands, domain="com.microsoft", **attrs)
    with pytest.raises(kr.ModelError, match=words):
        kr.load(data).run(feeds)
