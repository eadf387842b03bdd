"""Nodes of ai.onnx.ml, with the attributes that converters write."""

import numpy as np
import onnx
from onnx import helper

from support.onnx_models import floats

DOMAIN = "ai.onnx.ml"
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")
FEATURES = 4


def numbers(*shape):
    return floats(*shape).ravel().tolist()


def node(op, inputs=("x",), outputs=("y",), **attrs):
    return helper.make_node(op, inputs, outputs, domain=DOMAIN, **attrs)


def model(nodes, outputs, x, opset=3):
    """The bytes of a model that takes any number of rows like those of `x`."""
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    inputs = [helper.make_tensor_value_info("x", element, [None, *x.shape[1:]])]
    graph = helper.make_graph(nodes, "g", inputs, [onnx.ValueInfoProto(name=y) for y in outputs])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(DOMAIN, opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


def rows(count):
    """Halves, which often equal a threshold, and some missing values."""
    x = np.round(floats(count, FEATURES) * 2) / 2
    return np.where(floats(count, FEATURES) > 1.3, np.nan, x)


def forest(prefix, targets, trees=7, modes=MODES, weight=lambda rng: rng.standard_normal()):
    """Trees of uneven depth, whose leaves vote for all `targets`."""
    rng, nodes, votes = np.random.default_rng(trees), [], []
    for tree in range(trees):
        depths = [0]
        for number, depth in enumerate(depths):
            if depth < 5 and rng.random() < 1 - depth / 6:
                test = rng.choice(modes), int(rng.integers(FEATURES)), rng.integers(-2, 3) / 2
                ways = len(depths), len(depths) + 1, int(rng.integers(2))
                nodes.append((tree, number, *test, *ways))
                depths += [depth + 1] * 2
            else:
                nodes.append((tree, number, "LEAF", 0, 0.0, 0, 0, 0))
                votes += [(tree, number, target, weight(rng)) for target in targets]
    names = "treeids nodeids modes featureids values truenodeids falsenodeids"
    names = [f"nodes_{name}" for name in (*names.split(), "missing_value_tracks_true")]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = (*zip(*nodes, strict=True), *zip(*votes, strict=True))
    return {name: list(column) for name, column in zip(names, columns, strict=True)}
