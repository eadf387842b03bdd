"""Each attribute that onnx.defs knows, in each opset, is obeyed, refused or without effect.

It counts as obeyed if the result of a case in operator_cases.py changes when it is left out.
test_operator_sweep.py holds that result to an oracle.
"""

import re
from collections import defaultdict

import numpy as np
import pytest
from onnx import AttributeProto, defs, helper

import kernelry as kr
from kernelry.formats.onnx import schema_functions
from kernelry.formats.onnx.registry import IMPORTERS, importer_for
from support.onnx_models import floats, one_node
from support.operator_cases import CASES, hard_operands
from support.operator_oracles import model_of
from tools.operator_table import operators

# (operator, attribute), where None is any operator -> why no case shows its effect
UNSEEN = {
    (None, "saturate"): "it concerns the 8-bit floats, which are refused",
    (None, "round_mode"): "it concerns the 8-bit floats, which are refused",
    (None, "stash_type"): "only types at least as exact as the default are accepted",
    (None, "softmax_precision"): "the standard's function casts to it, which moves last digits",
    (None, "seed"): "test_random_operators.py has it, and Dropout refuses to train",
    (None, "hidden_size"): "it must agree with the weights",
    ("Conv", "kernel_shape"): "it must agree with the weights",
    ("ConvInteger", "kernel_shape"): "it must agree with the weights",
    ("ConvTranspose", "kernel_shape"): "it must agree with the weights",
    ("QLinearConv", "kernel_shape"): "it must agree with the weights",
    ("BatchNormalization", "momentum"): "before opset 14 it acts on outputs that are refused",
    ("BatchNormalization", "spatial"): "the parameters' shapes show it too",
    ("Dropout", "ratio"): "it acts in training, which is refused",
    ("LinearAttention", "chunk_size"): "the standard calls it a hint",
    **dict.fromkeys(
        [
            *(("ConcatFromSequence", name) for name in ("axis", "new_axis")),
            *(("SplitToSequence", name) for name in ("axis", "keepdims")),
            *[("Optional", "type"), ("SequenceEmpty", "dtype"), ("SequenceMap", "body")],
        ],
        "test_sequences.py has it, since a case has only tensors",
    ),
    ("TopK", "sorted"): "sorted is one of the orders that 0 allows",
}


def schemas():
    """(what runs it, opset, schema) for each opset in which an operator loads."""
    for domain, op in operators():
        if domain == "ai.onnx.ml":  # test_classical_models.py has those
            continue
        for opset in range(1, 2 if domain else defs.onnx_opset_version() + 1):
            if defs.has(op, opset, domain) and (runner := runner_of(domain, op, opset)):
                yield runner, opset, defs.get_schema(op, opset, domain)


def runner_of(domain, op, opset):
    """The operator, with the first opset of its importer. None if it does not load."""
    versions = [since for since in IMPORTERS.get((domain, op), ()) if since <= opset]
    if versions or schema_functions.find(domain, op, opset):
        return domain, op, max(versions, default=0)
    return None


def outcome(case, **changes):
    operands = next(hard_operands(case))[1]
    data, feeds = model_of(case, operands, **changes)
    try:
        with kr.use_backend("reference"):
            results = kr.load(data, optimize=False).run(feeds).values()
    except (kr.ModelError, kr.ShapeError):
        return None
    return [(y.shape, y.dtype, y.tobytes()) for y in results]


def refusal(schema, opset, name, value):
    """What loading says of a node that has this attribute."""
    data, _ = one_node(schema.name, opset=opset, domain=schema.domain, **{name: value})
    try:
        kr.load(data)
    except kr.ModelError as error:
        return str(error)
    return ""


def test_no_attribute_is_ignored():
    obeyed = defaultdict(set)
    for case in CASES:
        shown = obeyed[runner_of(case.domain, case.op, case.opset)]
        if names := case.attrs.keys() - shown:
            usual = outcome(case)
            assert usual, case.name
            shown |= {name for name in names if outcome(case, **{name: None}) != usual}
    ignored = {
        (schema.name, runner[2], name)
        for runner, opset, schema in schemas()
        for name in schema.attributes.keys() - obeyed[runner]
        if not UNSEEN.keys() & {(None, name), (schema.name, name)}
        and f"with the attribute {name}" not in refusal(schema, opset, name, 1)
    }
    assert not ignored, f"{sorted(ignored)} need cases whose results depend on them"


def test_an_unknown_word_is_refused_at_load():
    accepted = {
        (schema.name, name)
        for _, opset, schema in schemas()
        for name, attr in schema.attributes.items()
        if attr.type == AttributeProto.STRING
        and not re.search(
            f"{name}='other'|the attribute {name}", refusal(schema, opset, name, "other")
        )
    }
    assert accepted == {("Einsum", "equation"), ("Cast", "round_mode"), ("CastLike", "round_mode")}


def test_the_defaults_are_the_standards():
    others = set()
    for _, opset, schema in schemas():
        importer = importer_for(schema.domain, schema.name, opset)
        for name, attr in schema.attributes.items():
            if importer and attr.default_value.type and name in importer.keywords:
                own = helper.make_attribute(name, importer.keywords[name].default or 0)
                values = [helper.get_attribute_value(each) for each in (own, attr.default_value)]
                if values[0] != values[1]:
                    others.add((schema.name, name))
    # These spell the same thing otherwise: "linear" for "bilinear", and none for Tanh.
    assert others == {("GridSample", "mode"), ("RNN", "activations")}


SIGNAL, TAPS = floats(1, 1, 4), floats(1, 1, 2)


@pytest.mark.parametrize(
    ("op", "operands", "settings", "words"),
    [
        ("Conv", [SIGNAL, TAPS], {"kernel_shape": [3]}, "kernel_shape is"),
        ("ConvTranspose", [SIGNAL, TAPS], {"kernel_shape": [3]}, "kernel_shape is"),
        ("Conv", [SIGNAL, TAPS], {"auto_pad": "VALID", "pads": [1, 0]}, "contradicts"),
        (
            "ConvTranspose",
            [SIGNAL, TAPS],
            {"auto_pad": "SAME_UPPER", "pads": [1, 0]},
            "contradicts",
        ),
        ("RNN", [floats(1, 1, 1)] * 3, {"hidden_size": 2}, "hidden_size=2"),
        ("RNN", [floats(1, 1, 1)] * 3, {"activations": ["Other"]}, "'Other' is unknown"),
        ("ReverseSequence", [floats(2, 2), [1, 1]], {"time_axis": 1}, "are both 1"),
        ("NonMaxSuppression", [SIGNAL, floats(1, 1, 1)], {"center_point_box": 2}, "box=2"),
        ("Attention", [SIGNAL[None]] * 3, {"opset": 23, "qk_matmul_output_mode": 4}, "mode=4"),
        ("Attention", [SIGNAL[None]] * 3, {"opset": 23, "is_causal": 2}, "is_causal=2"),
        ("LayerNormalization", [SIGNAL, floats(4)], {"stash_type": 16}, "stash_type=16"),
        ("GlobalLpPool", [SIGNAL], {"p": 0}, "needs a positive one"),
        ("LpPool", [SIGNAL], {"kernel_shape": [5]}, "the window covers .* has only"),
        ("AveragePool", [floats(1, 1, 4, 2, 2)], {"kernel_shape": [5, 1, 1]}, "fit an axis of 4"),
        ("Resize", [np.float32([]), None, None, [2]], {}, "is empty, so it cannot get 2"),
        ("AffineGrid", [floats(1, 2, 2), [1, 1, 2, 2]], {"opset": 20}, r"\(batch, 2, 3\)"),
        (
            "AveragePool",
            [floats(1, 1, 2, 2, 2)],
            {"kernel_shape": [1, 1, 1], "pads": [1] * 6},
            "holds only padding",
        ),
    ],
)
def test_an_attribute_that_cannot_be_obeyed_is_refused(op, operands, settings, words):
    data, feeds = one_node(op, *operands, **settings)
    with pytest.raises(kr.ModelError, match=words):
        kr.load(data).run(feeds)
