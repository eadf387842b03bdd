import numpy as np
import pytest

import kernelry as kr
from kernelry.nn import conv2d, depthwise_conv2d, elu, leaky_relu, prelu, relu, relu6, sigmoid
from support import oracles
from support.rewrites import kernels, normal, optimized, positive

X, W, D, M = normal(2, 4, 4, 4) * 3, normal(2, 2, 4, 4), normal(2, 2, 4, 1), normal(4, 4)
B, A = normal(4), positive(4) - 1
PRODUCTS = {
    "FusedConv2D": (lambda x: conv2d(x, W), oracles.conv2d(X, W)),
    "FusedDepthwiseConv2D": (lambda x: depthwise_conv2d(x, D), oracles.depthwise_conv2d(X, D)),
    "_FusedMatMul": (lambda x: x @ M, oracles.matmul(X, M)),
}
SPELLINGS = [
    *((f.__name__, f) for f in (relu, relu6, elu, sigmoid)),
    ("leakyrelu", lambda y: leaky_relu(y, 0.3)),
    ("relu", lambda y: kr.maximum(0, y)),
    ("relu", lambda y: kr.clip(y, 0)),
    ("relu6", lambda y: kr.clip(y, 0, 6)),
    ("relu6", lambda y: kr.minimum(relu(y), 6)),
    ("relu6", lambda y: kr.maximum(kr.minimum(y, 6), 0)),
    ("prelu", lambda y: prelu(y, A)),
    ("prelu", lambda y: relu(y) + -A * relu(-y)),
    ("prelu", lambda y: relu(y * -1) * -kr.asarray(A) + relu(y)),
    ("prelu", lambda y: relu(y) - A * relu(-y)),
    ("prelu", lambda y: kr.maximum(y, 0) + A * kr.minimum(y, 0)),
    ("prelu", lambda y: relu(y) + A * (y - kr.abs(y)) * 0.5),
    ("prelu", lambda y: kr.where(y >= 0, y, A * y)),
    ("prelu", lambda y: kr.where(y < 0, y * A, y)),
]


@pytest.mark.parametrize("kernel", PRODUCTS)
@pytest.mark.parametrize(("activation", "spelling"), SPELLINGS)
def test_every_product_takes_every_activation(kernel, activation, spelling):
    product, y = PRODUCTS[kernel]
    for f, biased in ((product, y), (lambda x: B + product(x), y + B)):
        expected = oracles.activate(biased, activation, A, 0.3)
        for passes in (["fuse"], None):
            graph = optimized(lambda x, f=f: spelling(f(x)), X, passes=passes, expected=expected)
            assert kernels(graph) == f"{kernel}:{activation}"


def padded(x, batch=(0, 0), channels=(0, 0), **options):
    return kr.pad(x, [batch, (1, 0), (2, 1), channels], **options)


CASES = {
    "bias alone": (lambda x: conv2d(x, W) - B, "FusedConv2D"),
    "two biases": (lambda x: relu(kr.fused.conv2d(x, W, B) + 2), "FusedConv2D:relu"),
    "nothing to fuse": (lambda x: conv2d(x, W), "Conv2D"),
    "subtracted product": (lambda x: B - conv2d(x, W), "Conv2D Sub"),
    "bias along rows": (lambda x: relu(x[0, 0] @ M + B[:, None]), "Slice BatchMatMul Add Relu"),
    "slopes along rows": (lambda x: prelu(x @ M + B, A[:, None]), "_FusedMatMul Prelu"),
    "residual": (lambda x: relu(x @ M + B + x), "_FusedMatMul Add Relu"),
    "channels reshaped away": (lambda x: kr.reshape(x @ M, (-1, 2)) + B[:2], "BatchMatMul Add"),
    "NCHW": (
        lambda x: relu(conv2d(x, W, data_format="NCHW") + B[:, None, None]),
        "Transpose FusedConv2D:relu Transpose",
    ),
    "one image": (
        lambda x: relu(conv2d(kr.pad(x[0], [(1, 1), (0, 2), (0, 0)]), W) + B),
        "Slice FusedConv2D:relu",
    ),
    "not prelu": (lambda x: relu(x) + A * relu(x), "Relu Relu Multiply Add"),
    "steep maximum": (lambda x: kr.maximum(x, 2 * x), "Multiply Maximum"),
    "shallow maximum": (lambda x: kr.maximum(x, 0.1 * x), "Prelu"),
    "pad": (lambda x: conv2d(padded(padded(x)), W, padding=1, strides=2), "Conv2D"),
    "pad, depthwise": (lambda x: depthwise_conv2d(padded(x), D), "DepthwiseConv2dNative"),
    "pad, NCHW": (
        lambda x: conv2d(kr.pad(x, [(0, 0), (0, 0), (1, 2), (0, 1)]), W, data_format="NCHW"),
        "Transpose Conv2D Transpose",
    ),
    "pad with ones": (lambda x: conv2d(padded(x, constant_values=1), W), "PadV2 Conv2D"),
    "pad the batch": (lambda x: conv2d(padded(x, batch=(0, 1)), W), "PadV2 Conv2D"),
    "pad channels": (
        lambda x: conv2d(padded(x, channels=(1, 0)), normal(1, 1, 5, 2)),
        "PadV2 Conv2D",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_remaining_kernels(name):
    f, remaining = CASES[name]
    assert kernels(optimized(f, X, passes=["fuse"])) == remaining


def test_parameters_may_be_arguments_or_computed_later():
    def layer(x, w, bias, slopes):
        y = x @ w + kr.tanh(bias)
        return relu(y) + -slopes * relu(-y)

    expected = oracles.matmul(X[0, 0], M, np.tanh(B), activation="prelu", prelu_weights=A)
    graph = optimized(layer, X[0, 0], M, B, A, expected=expected)
    assert kernels(graph) == "Tanh _FusedMatMul:prelu"
