"""Rewrites that other optimizers have got wrong, with answers worked out on paper."""

import numpy as np
import pytest

import kernelry as kr
from kernelry.nn import batch_norm, conv2d, depthwise_conv2d, max_pool, relu, relu6
from support.rewrites import floats, kernels, optimized

ONE, TWO = floats(1, (1, 1, 1, 1)), kr.asarray(floats(2, (1, 1, 1, 1)))
DEPTHWISE = floats([1, 2, 3, 4], (1, 1, 2, 2))


def row(*pixels):
    return floats(pixels, (1, 1, -1, 1))


def pixel(*channels):
    return floats(channels, (1, 1, 1, -1))


def sideways(left, right):
    return (0, 0), (left, right)


def norm(y):
    return batch_norm(y, floats([3]), floats([0.75]), floats([1]), floats([2]), epsilon=0.25)


# The function, its input, its result, and the kernels that remain.
CASES = {
    "second consumer": (
        lambda x: (c := conv2d(x, ONE)) + relu(c),
        row(-1, 2),
        [-1, 4],
        "Conv2D Relu Add",
    ),
    "output as consumer": (
        lambda x: (c := conv2d(x, ONE), relu(c)),
        row(-1, 2),
        ([-1, 2], [0, 2]),
        "Conv2D Relu",
    ),
    "shared weight": (
        lambda x: (conv2d(x, TWO) * 3, conv2d(x, TWO, strides=2)),
        row(1),
        (6, 2),
        "Conv2D Conv2D",
    ),
    "shared product": (
        lambda x: (conv2d(x, TWO) * 3, conv2d(x, TWO)),
        row(1),
        (6, 2),
        "Conv2D Multiply",
    ),
    "negative after relu": (
        lambda x: relu(conv2d(x, ONE)) * -1,
        row(-1, 2),
        [0, -2],
        "FusedConv2D:relu Multiply",
    ),
    "negative before relu": (
        lambda x: conv2d(relu(x * -1), ONE),
        row(-1, 2),
        [1, 0],
        "Multiply Relu Conv2D",
    ),
    "negative after max pool": (
        lambda x: max_pool(conv2d(x, ONE), (1, 2)) * -1,
        row(1, 3),
        -3,
        "Conv2D MaxPool Multiply",
    ),
    "scale after relu6": (
        lambda x: 2 * relu6(conv2d(x, ONE)),
        row(4),
        8,
        "FusedConv2D:relu6 Multiply",
    ),
    "scale before a clip": (
        lambda x: conv2d(kr.clip(2 * x, 0, 5), ONE),
        row(4),
        5,
        "Multiply ClipByValue Conv2D",
    ),
    "shift before padding": (
        lambda x: conv2d(x + 1, floats([1, 1, 1], (1, 3, 1, 1)), padding="same"),
        row(0, 0, 0),
        [2, 3, 2],
        "Add Conv2D",
    ),
    "pad before max pool": (
        lambda x: max_pool(kr.pad(x, [(0, 0), *sideways(1, 1), (0, 0)]), (1, 2)),
        row(-3, -2),
        [0, 0],
        "PadV2 MaxPool",
    ),
    "crop before convolution": (
        lambda x: conv2d(x[:, :, 1:], floats([1, 1], (1, 2, 1, 1))),
        row(1, 2, 3, 4),
        [5, 7],
        "Slice Conv2D",
    ),
    "own epsilon": (
        lambda x: batch_norm(conv2d(x, ONE), 0.0, 0.0, epsilon=0.01),
        row(1),
        10,
        "Conv2D",
    ),
    "old bias is scaled": (
        lambda x: norm(kr.fused.conv2d(x, ONE, floats([1]))),
        row(0),
        -3,
        "FusedConv2D",
    ),
    "new bias": (lambda x: norm(conv2d(x, ONE)), row(0), -5, "FusedConv2D"),
    "depthwise outputs": (
        lambda x: depthwise_conv2d(x, DEPTHWISE) * floats([1, 2, 3, 4]),
        pixel(1, 10),
        [1, 4, 90, 160],
        "DepthwiseConv2dNative",
    ),
    "depthwise inputs": (
        lambda x: depthwise_conv2d(x * floats([2, 3]), DEPTHWISE),
        pixel(1, 10),
        [2, 4, 90, 120],
        "DepthwiseConv2dNative",
    ),
    "groups": (
        lambda x: conv2d(x * floats([1, 2, 3, 4]), np.ones_like(DEPTHWISE), groups=2),
        pixel(1, 1, 1, 1),
        [3, 7],
        "Conv2D",
    ),
    "width is not channels": (
        lambda x: conv2d(x, floats([1, 1], (1, 1, 1, 2)), data_format="NCHW") * floats([1, 10]),
        np.ones((1, 1, 2, 2), "f"),
        [1, 10] * 4,
        "Conv2D Multiply Transpose",
    ),
    "shift after activation": (
        lambda x: batch_norm(relu(conv2d(x, ONE)), 0.0, 1.0, 1.0, epsilon=0),
        row(-2),
        1,
        "FusedConv2D:relu Add",
    ),
    "clip to 4": (
        lambda x: kr.clip(x @ floats([[1, 2, 3]]) + floats([-2, 3, 4]), 0, 4),
        floats([[1]]),
        [0, 4, 4],
        "_FusedMatMul ClipByValue",
    ),
    "shared ancestor": (
        lambda x: (conv2d(p := max_pool(conv2d(x, ONE) * 3, (1, 2)), ONE), conv2d(p, TWO)),
        row(1, 2),
        (6, 12),
        "Conv2D MaxPool Conv2D Conv2D",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_trap(name):
    f, x, expected, remaining = CASES[name]
    once = optimized(f, x, expected=expected)
    assert kernels(once) == kernels(optimized(once, x, expected=expected)) == remaining


@pytest.mark.parametrize(
    "make",
    [
        lambda: kr.ones((4096, 4096)),
        lambda: kr.tile(floats([[1, 2], [3, 4]]), (2048, 2048)),
        lambda: np.ones((4096, 1), "f") * kr.asarray(np.ones((1, 4096), "f")),
    ],
)
def test_folding_does_not_make_a_huge_constant(make):
    graph = kr.graph.optimize(kr.graph.trace(lambda x: x + make(), floats(1)))
    constants = [value for node in graph.nodes for value in node.operands() if value.is_constant]
    assert graph.outputs[0].shape == (4096, 4096)
    assert max(value.spec.size for value in constants) <= 4096
