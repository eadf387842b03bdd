"""Small ONNX models, and mutations of their structure."""

import warnings
from contextlib import suppress

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from core.formats.onnx import test_importers, test_layers, test_subgraphs
from kernelry.formats.onnx.tensors import DTYPES
from support import decoders
from support.fuzz.damage import FLOATS, INTS, TEXTS, damaged_bytes, other_array, other_list
from support.onnx_models import floats, one_node, parsed
from tools.operator_table import operators

NETWORK = """(float[n,3,8,8] x) => (float[] y) {
    padded = Pad(x, pads)
    conv = Conv<strides=[1,1], dilations=[1,1], group=1>(padded, filter, bias)
    normal = BatchNormalization<epsilon=0.001>(conv, bias, bias, bias, variance)
    active = Relu(normal)
    deep = Conv<group=4, pads=[1,1,1,1], kernel_shape=[3,3]>(active, depthwise)
    sum = Add(deep, active)
    up = ConvTranspose<strides=[2,2], group=4, output_padding=[1,1]>(sum, depthwise)
    big = Resize<mode="linear">(up, , scales)
    most = MaxPool<kernel_shape=[2,2], strides=[2,2]>(big)
    mean = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(most)
    pooled = GlobalAveragePool(mean)
    flat = Reshape(pooled, shape)
    logits = Gemm<transB=1>(flat, matrix, bias)
    y = Softmax<axis=1>(logits)
}"""
_OPERATORS = sorted(operators())
_DTYPES = [entry[0] for entry in DTYPES.values()]


def originals():
    """Groups of models, each model as its bytes and its feeds."""
    weights = {
        "pads": [0, 0, 1, 1] * 2,
        "filter": floats(4, 3, 3, 3),
        "bias": floats(4),
        "variance": [1.0] * 4,
        "depthwise": floats(4, 1, 3, 3),
        "scales": [1.0, 1.0, 2.0, 2.0],
        "shape": [-1, 4],
        "matrix": floats(4, 4),
    }
    nested = [
        (parsed(getattr(test_subgraphs, name), zero=0.0, ten=10.0, most=15), {"x": floats(3)})
        for name in ("NESTED_BRANCHES", "DOUBLING", "BACKWARDS", "FUNCTIONS")
    ]
    single = [
        one_node(op, *operands, **settings)
        for op, operands, settings in (*test_importers.CASES, *test_layers.CASES)
    ]
    return [[(parsed(NETWORK, **weights), {"x": floats(1, 3, 8, 8)})], nested, single, single]


def decoding_originals():
    past = dict.fromkeys(decoders.PASTS, floats(1, decoders.KV_HEADS, 2, decoders.DEPTH))
    feeds = {"input_ids": np.int64([[1, 2]]), "attention_mask": np.ones((1, 4), np.int64), **past}
    blocks = {"K": 32, "N": 3, "bits": 4, "block_size": 16, "domain": "com.microsoft"}
    levels = np.arange(48, dtype=np.uint8).reshape(3, 2, 8)
    quantized = one_node("MatMulNBits", floats(2, 32), levels, floats(6), **blocks)
    return [[(decoders.grouped_decoder(), feeds)]] * 3 + [[quantized]]


def standard_originals():
    """The onnx package's node tests, grouped by operator. All inputs but one become weights."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        cases = collect_testcases(None)
    groups = {}
    for case in cases:
        graph, arrays = case.model.graph, case.data_sets[0][0]
        plain = all(
            isinstance(x, np.ndarray | np.generic) and x.dtype in _DTYPES and x.size < 5000
            for x in arrays
        )
        if (
            plain
            and len(graph.node) == 1
            and (graph.node[0].domain, graph.node[0].op_type) in _OPERATORS
        ):
            feeds = {x.name: np.asarray(a) for x, a in zip(graph.input, arrays, strict=True)}
            graph.initializer.extend(
                numpy_helper.from_array(feeds[x.name], x.name) for x in graph.input[1:]
            )
            del graph.input[1:]
            groups.setdefault(graph.node[0].op_type, []).append(
                (case.model.SerializeToString(), feeds)
            )
    return list(groups.values())


def write_mutant(rng, original, folder):
    """The path of a mutant of `original`, and the original's feeds."""
    data, feeds = original
    if rng.random() < 0.15:
        data = damaged_bytes(rng, data)
    else:
        model = onnx.ModelProto.FromString(data)
        for mutate in rng.choices(_MUTATIONS, k=rng.choice((1, 1, 2, 3))):
            # The model may lack the part, or an earlier mutation may have spoilt it.
            with suppress(LookupError, TypeError, ValueError, DecodeError):
                mutate(rng, model)
        data = model.SerializeToString()
    (folder / "model.onnx").write_bytes(data)
    return folder / "model.onnx", feeds


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(inner)


def _all(model, *kinds):
    return [message for message in _messages(model) if isinstance(message, kinds)]


def _name(rng, model):
    used = [name for node in _all(model, onnx.NodeProto) for name in (*node.input, *node.output)]
    return rng.choice(used if used and rng.random() < 0.8 else TEXTS)


def _change_field(rng, model, message, field):
    def new():
        if field.type == field.TYPE_STRING:
            return _name(rng, model)
        if field.type == field.TYPE_BYTES:
            return rng.choice(TEXTS).encode()
        if field.enum_type:
            return rng.choice(field.enum_type.values).number
        if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
            return rng.choice(FLOATS)
        return rng.choice(INTS if rng.random() < 0.8 else range(30))

    old = getattr(message, field.name)
    if hasattr(old, "add"):
        items = other_list(rng, list(old), lambda: rng.choice(old or [old.add()]))
        encoded = [item.SerializeToString() for item in items]
        del old[:]
        for data in encoded:
            old.add().ParseFromString(data)
    elif field.message_type:
        message.ClearField(field.name)
    elif hasattr(old, "append"):
        old[:] = other_list(rng, list(old), new)
    else:
        setattr(message, field.name, new())


def _any_field(rng, model):
    """Names, declared shapes, types, opsets, and the lists of nodes, inputs and weights."""
    message = rng.choice(list(_messages(model)))
    present = [field for field, _ in message.ListFields()]
    fields = present if present and rng.random() < 0.8 else message.DESCRIPTOR.fields
    _change_field(rng, model, message, rng.choice(fields))


def _attribute_value(rng, model):
    attr = rng.choice(_all(model, onnx.AttributeProto))
    values = [field for field, _ in attr.ListFields() if field.name not in ("name", "type")]
    _change_field(rng, model, attr, rng.choice(values))


def _new_attribute(rng, model):
    """One that the operator has, of any type."""
    node = rng.choice(_all(model, onnx.NodeProto))
    if onnx.defs.has(node.op_type, node.domain):
        name = rng.choice(sorted(onnx.defs.get_schema(node.op_type, node.domain).attributes))
        number = rng.choice(INTS)
        tensor = numpy_helper.from_array(np.array([number]))
        others = (rng.choice(FLOATS), [rng.choice(FLOATS)], rng.choice(TEXTS), ["a"], tensor)
        value = rng.choice((number, number, [number] * rng.randint(1, 4), rng.choice(others)))
        node.attribute.append(helper.make_attribute(name, value))


def _weight(rng, model):
    tensor = rng.choice(_all(model, onnx.TensorProto))
    if not tensor.data_location:
        array = other_array(rng, numpy_helper.to_array(tensor), _DTYPES)
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _input(rng, model):
    given = rng.choice(model.graph.input).type.tensor_type
    if rng.random() < 0.4:
        given.elem_type = rng.choice(list(DTYPES))
    else:
        lengths = other_list(rng, [d.dim_value for d in given.shape.dim], lambda: rng.randrange(9))
        given.shape.CopyFrom(helper.make_tensor_type_proto(1, lengths).tensor_type.shape)


def _free_length(rng, model):
    rng.choice(rng.choice(model.graph.input).type.tensor_type.shape.dim).dim_param = "n"


def _wiring(rng, model):
    """Also makes cycles."""
    node = rng.choice(_all(model, onnx.NodeProto))
    names = node.input if rng.random() < 0.8 else node.output
    names[:] = other_list(rng, list(names), lambda: _name(rng, model))


def _operator(rng, model):
    """May make a function call itself."""
    node = rng.choice(_all(model, onnx.NodeProto))
    functions = [(function.domain, function.name) for function in model.functions]
    node.domain, node.op_type = rng.choice(functions or _OPERATORS)
    if not functions:
        del node.attribute[:]


def _nesting(rng, model):
    """Moves the nodes into branches, or into functions that each call the last one twice."""
    graph, depth = model.graph, rng.choice((1, 3, 20, 31, 40, 70))
    results = [value.name for value in graph.output]
    given = list(dict.fromkeys(value.name for value in (*graph.input, *graph.initializer)))
    nodes, in_branches = list(graph.node), rng.random() < 0.5
    for level in range(min(depth, 31) if in_branches else depth):
        if in_branches:
            body, empty = (helper.make_graph(n, "body", [], graph.output) for n in (nodes, []))
            del empty.output[:]
            nodes = [helper.make_node("If", ["yes"], results, then_branch=body, else_branch=empty)]
        else:
            name = f"Level{level}"
            model.functions.append(helper.make_function("", name, given, results, nodes, []))
            nodes = [helper.make_node(name, given, outputs) for outputs in (results, [])]
    graph.initializer.append(numpy_helper.from_array(np.array(True), "yes"))
    del graph.node[:]
    graph.node.extend(nodes)


_MUTATIONS = (
    *(_any_field, _attribute_value, _new_attribute, _weight, _input) * 4,
    *(_free_length, _wiring, _operator) * 2,
    _nesting,
)
