"""Simplifying, sinking transposes, and whole networks."""

from collections import Counter

import numpy as np
import pytest

import kernelry as kr
from kernelry.nn import conv2d, relu, sigmoid, softmax
from support.image_models import model_path
from support.random_graphs import check_seed
from support.rewrites import kernels, normal, optimized

X, W, C = normal(2, 4, 3, 5), normal(1, 1, 4, 4), normal(4, 1, 1)


def conv(x):
    return conv2d(x, W, data_format="NCHW")


def flip(x):
    return kr.permute_dims(x, (3, 2, 1, 0))


def excite(x):
    gate = sigmoid(kr.mean(x, axis=(2, 3)) @ W[0, 0])
    return kr.reshape(gate, (2, 4, 1, 1)) * x


SIMPLIFIED = {
    "neutral numbers": (lambda x: (1 * x + 0 - 0) ** 1 / 1, ""),
    "whole": (lambda x: kr.concat([kr.pad(kr.broadcast_to(x[:], x.shape), 0)]), ""),
    "inverses": (lambda x: kr.negative(-flip(flip(x))), ""),
    "twice": (lambda x: relu(relu(x)), "Relu"),
    "repeats": (lambda x: kr.exp(x + C) * kr.exp(C + x), "Add Exp Multiply"),
    "broadcast operand": (lambda x: x + kr.broadcast_to(x[0], x.shape), "Slice Add"),
    "no axes": (lambda x: kr.sum(kr.squeeze(x, ()), axis=()), ""),
    "times zero": (lambda x: x * 0, "Multiply"),
    "from zero": (lambda x: 0 - x, "Sub"),
    "stretching ones": (lambda x: x * np.ones((2, 1, 1, 1, 1), "f"), "Multiply"),
    "reversed": (lambda x: x[::-1], "Slice"),
    "other order": (lambda x: (x - C, C - x), "Sub Sub"),
    "other attributes": (lambda x: (softmax(x, 0), softmax(x, 1)), "Softmax Softmax"),
    "rounded": (lambda x: kr.astype(kr.astype(x, kr.int32), kr.float32), "Cast Cast"),
}
BETWEEN_CONVOLUTIONS = {
    "elementwise": lambda x, y: kr.where(y > 0, y * C, normal(5)),
    "input used twice": lambda x, y: x + y,
    "pad and slice": lambda x, y: kr.pad(y, [(0, 0), (0, 0), (1, 2), (0, 3)])[:, ::-1, 1:],
    "concat": lambda x, y: kr.concat([y, relu(y), x], axis=2),
    "softmax": lambda x, y: softmax(y, axis=1),
    "reduction": lambda x, y: y - kr.max(y, axis=(1, 3), keepdims=True),
    "excitation by matmul": lambda x, y: excite(y),
    "excitation by convolution": lambda x, y: (
        y * sigmoid(conv(kr.mean(y, axis=(2, 3), keepdims=True)))
    ),
}


@pytest.mark.parametrize("name", SIMPLIFIED)
def test_simplify(name):
    f, remaining = SIMPLIFIED[name]
    assert kernels(optimized(f, X, passes=["simplify"])) == remaining


@pytest.mark.parametrize("name", BETWEEN_CONVOLUTIONS)
def test_transposes_remain_at_the_ends_only(name):
    between = BETWEEN_CONVOLUTIONS[name]
    graph = optimized(lambda x: conv(between(x, conv(x))), X, passes=["sink_transposes"])
    assert [i for i, n in enumerate(graph.nodes) if n.op == "Transpose"] == [
        0,
        len(graph.nodes) - 1,
    ]


@pytest.mark.parametrize("transposed", [False, True])
def test_a_classifier_takes_the_transpose_before_its_flatten(transposed):
    w = normal(7, 60) if transposed else normal(60, 7)

    def f(x):
        return kr.fused.matmul(kr.reshape(relu(conv(x)), (2, -1)), w, transpose_b=transposed)

    assert kernels(optimized(f, X)) == "Transpose FusedConv2D:relu _FusedMatMul"


def test_transposes_do_not_multiply():
    def fork(x, other):
        y = flip(x)
        z = y + other
        return relu(y), kr.exp(y), z, kr.sum(z, axis=0)

    assert kernels(optimized(fork, X, X.T)).count("Transpose") == 1


def test_moving_axes_of_length_one_is_a_reshape():
    assert [node.op for node in optimized(flip, C[None]).nodes] == ["Reshape"]


def test_constants_fold_and_dead_nodes_go():
    def f(x):
        kr.tanh(x)
        return x + kr.exp(C)

    assert kernels(optimized(f, X, passes=["remove_dead"])) == "Exp Add"
    assert kernels(optimized(f, X, passes=["fold_constants"], expected=X + np.exp(C))) == "Add"


def test_large_half_precision_weights_are_widened_once():
    w = np.ones((1024, 1024), np.float16)
    assert kernels(optimized(lambda x: x @ w, normal(1, 1024))) == "BatchMatMul"


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_random_graphs_keep_their_results(first):
    for seed in range(first, first + 50):
        check_seed(seed)


@pytest.mark.parametrize(("name", "convolutions"), [("resnet50", 53), ("mobilenet_v2", 52)])
def test_image_models_are_fused_convolutions(name, convolutions):
    graph = kr.load(model_path(name)).trace({"image": normal(1, 3, 224, 224)})
    counts = Counter(node.op for node in graph.nodes)
    assert counts.pop("FusedConv2D") + counts.pop("FusedDepthwiseConv2D", 0) == convolutions
    assert counts.pop("Transpose", 0) <= 1
    assert set(counts) <= {"Add", "Relu", "MaxPool", "Mean", "Reshape", "_FusedMatMul"}
