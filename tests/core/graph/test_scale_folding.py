import numpy as np
import pytest

import kernelry as kr
from kernelry.nn import avg_pool, batch_norm, conv2d, leaky_relu, max_pool, prelu, relu, sigmoid
from support.rewrites import floats, kernels, normal, optimized, positive

X, W, W1, B = normal(2, 4, 4, 4), normal(3, 3, 4, 4), normal(1, 1, 4, 4), normal(4)
P, SIGNED, ZEROS, M = positive(4), floats([1, 2, -3, 4]), floats([2, 0, 1e-38, -1]), normal(4, 4)


def conv(x):
    return conv2d(x, W, padding="same")


def norm(x, scale=P):
    return batch_norm(x, B, P, SIGNED, scale)


def unblocked(x):
    return kr.reshape(kr.permute_dims(x, (0, 2, 3, 1, 4)), X.shape)


def blocked(x):
    return kr.permute_dims(kr.reshape(x, (2, 4, 4, 2, 2)), (0, 3, 1, 2, 4))


def declare(name, scaling, function):
    parts = [kr.Decomposition(lambda inputs, _: function(inputs["x"]))]
    kr.register_op(name, ("x",), infer=lambda i, _: i["x"], scaling=scaling, decompositions=parts)
    return lambda x: kr.run_kernel(name, {"x": x})


triple = declare("ScalingLinear", "linear", lambda x: x * 3)
magnitude = declare("ScalingPositive", "positive", kr.abs)
square = declare("ScalingUndeclared", None, kr.square)

# What stands between the scale and the convolution, the scale, and whether it folds.
BETWEEN = {
    "nothing": (lambda x: x, ZEROS, True),
    "a number": (lambda x: x, floats(-2), True),
    "add": (lambda x: x + B, SIGNED, True),
    "subtract from": (lambda x: B - x, SIGNED, True),
    "relu": (relu, P, True),
    "relu, one negative": (relu, SIGNED, False),
    "relu, one zero": (relu, np.abs(ZEROS), False),
    "leaky relu": (leaky_relu, P, True),
    "prelu": (lambda x: prelu(x, B), P, True),
    "spelt-out prelu": (lambda x: relu(x) + -B * relu(-x), P, True),
    "relu as a clip": (lambda x: kr.clip(x, 0), P, True),
    "sigmoid": (sigmoid, P, False),
    "max pool": (lambda x: max_pool(x, 2), P, True),
    "max pool, one negative": (lambda x: max_pool(x, 2), SIGNED, False),
    "average pool": (lambda x: avg_pool(x, 2), SIGNED, True),
    "mean over pixels": (lambda x: kr.mean(x, axis=(1, 2), keepdims=True), SIGNED, True),
    "reversed channels": (lambda x: x[..., ::-1], P, False),
    "swapped axes": (lambda x: kr.permute_dims(x, (0, 1, 3, 2)), P, False),
    "custom linear": (triple, SIGNED, True),
    "custom positive": (magnitude, P, True),
    "custom positive, one negative": (magnitude, SIGNED, False),
    "custom undeclared": (square, P, False),
    "along the width": (lambda x: x, P[:, None], False),
    "infinite": (lambda x: x, floats([1, np.inf, 1, 1]), False),
}


@pytest.mark.parametrize("name", BETWEEN)
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_scale_crosses_what_the_maths_allows(direction, name):
    between, scale, folds = BETWEEN[name]
    f = {
        "forward": lambda x: conv(between(x * scale)),
        "backward": lambda x: between(conv(x)) * scale,
    }
    graph = optimized(f[direction], X, passes=[f"fold_scale_axis_{direction}"])
    assert ("Multiply" not in kernels(graph)) == folds


FORWARD = {
    "two convolutions": (lambda x: (conv(y := relu(x * P)), conv2d(y, W1)), "Relu Conv2D Conv2D"),
    "one consumer cannot": (lambda x: (conv(y := x * P), sigmoid(y)), "Multiply Conv2D Sigmoid"),
    "one needs positive": (
        lambda x: (conv(y := x * SIGNED), conv(relu(y))),
        "Multiply Conv2D Relu Conv2D",
    ),
    "also an output": (lambda x: (conv(y := x * P), y), "Multiply Conv2D"),
    "blocked": (
        lambda x: conv(unblocked(relu(blocked(x) * P.reshape(2, 1, 1, 2)))),
        "Transpose Relu Transpose Conv2D",
    ),
    "division": (lambda x: conv(x / SIGNED), "Conv2D"),
    "two scales": (lambda x: conv(relu(x * P) * SIGNED), "Relu Conv2D"),
    "matmul": (lambda x: (x * SIGNED) @ M, "BatchMatMul"),
    "weights on the left": (lambda x: M @ (x * SIGNED[:, None]), "BatchMatMul"),
    "rows of a matmul": (lambda x: (x * SIGNED[:, None]) @ M, "Multiply BatchMatMul"),
    "flattened": (lambda x: kr.reshape(x * P, (2, 64)) @ normal(64, 3), "BatchMatMul"),
    "zero before a shift": (lambda x: conv(x * ZEROS + B), "Multiply Add Conv2D"),
    "tiny before a shift": (
        lambda x: conv(x * floats([1, 1e-38, 1, 1]) + 9),
        "Multiply Add Conv2D",
    ),
}
BACKWARD = {
    "residual": (
        lambda x: relu(conv(x) + relu(conv2d(x, W1) + B)) * P,
        "Conv2D Conv2D Add Relu Add Relu",
    ),
    "one arm is the input": (lambda x: (conv(x) + x) * P, "Conv2D Add Multiply"),
    "one arm needs positive": (
        lambda x: (conv(x) + relu(conv2d(x, W1))) * SIGNED,
        "Conv2D Conv2D Relu Add Multiply",
    ),
    "concatenated": (
        lambda x: kr.concat([conv(x), conv2d(x, W1)], axis=3) * normal(8),
        "Conv2D Conv2D Concat",
    ),
    "blocked": (lambda x: relu(blocked(conv(x))) * P.reshape(2, 1, 1, 2), "Conv2D Transpose Relu"),
    "fused": (lambda x: kr.fused.conv2d(x, W, B, activation="relu") / P, "FusedConv2D:relu"),
    "fused elu": (
        lambda x: kr.fused.conv2d(x, W, B, activation="elu") * P,
        "FusedConv2D:elu Multiply",
    ),
    "matmul": (
        lambda x: kr.fused.matmul(x, normal(3, 4), B[:3], transpose_b=True) * P[:3],
        "_FusedMatMul",
    ),
    "weights vary": (lambda x: (x @ x) * P, "BatchMatMul Multiply"),
    "stretches the result": (lambda x: conv2d(x, normal(1, 1, 4, 1)) * P, "Conv2D Multiply"),
}
NORMS = {
    "after": (lambda x: relu(norm(conv(x), ZEROS)), "FusedConv2D:relu"),
    "before": (lambda x: conv2d(norm(x, ZEROS), W), "FusedBatchNorm Conv2D"),
    "before matmul": (lambda x: norm(x) @ M + B, "FusedBatchNorm _FusedMatMul"),
    "before pooling": (
        lambda x: kr.mean(norm(x), axis=(1, 2)) @ M,
        "FusedBatchNorm Mean BatchMatMul",
    ),
    "between": (
        lambda x: conv2d(norm(relu(conv(x))), W1),
        "FusedConv2D:relu FusedBatchNorm Conv2D",
    ),
    "each keeps its bias": (lambda x: conv2d(norm(conv(x)), W1), "FusedConv2D Conv2D"),
    "before padding": (lambda x: conv(norm(x)), "FusedBatchNorm Conv2D"),
    "alone": (norm, "FusedBatchNorm"),
    "negative before relu": (lambda x: conv(relu(norm(x, SIGNED))), "FusedBatchNorm Relu Conv2D"),
    "of batch statistics": (
        lambda x: batch_norm(conv(x), x[0, 0, 0], P),
        "Conv2D Slice FusedBatchNorm",
    ),
}


@pytest.mark.parametrize(
    ("f", "remaining", "passes"),
    [
        pytest.param(*case, passes, id=f"{kind}, {name}")
        for kind, cases, passes in (
            ("forward", FORWARD, ["fold_scale_axis_forward"]),
            ("backward", BACKWARD, ["fold_scale_axis_backward"]),
            ("batch norm", NORMS, None),
        )
        for name, case in cases.items()
    ],
)
def test_remaining_kernels(f, remaining, passes):
    assert kernels(optimized(f, X, passes=passes)) == remaining


@pytest.mark.parametrize(
    ("x", "s", "w"), [(1e-30, 1e10, 1e30), (1e-30, 1e30, 1e10), (1e30, 1e-30, 1e-20)]
)
def test_weights_neither_overflow_nor_vanish(x, s, w):
    for f in (lambda x: (x * s) @ floats([[w]]), lambda x: (x @ floats([[w]])) * s):
        y = optimized(f, floats([[x]]))(floats([[x]]))
        np.testing.assert_allclose(y.numpy(), x * s * w, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.int32])
def test_narrow_and_integer_products_keep_their_scale(dtype):
    x, w = np.array([[0, 1]], dtype), np.array([[1000], [2]], dtype)
    graph = optimized(lambda x: (x @ w) * 100, x, expected=200)
    assert kernels(graph) == "BatchMatMul Multiply"


def test_data_far_from_zero_is_centred_before_anything_else():
    x, mean = floats([[1e6 + 1, 1e6 - 2]]), floats([1e6, 1e6])
    for w, expected in ((np.eye(2, dtype="f"), [1 / 3, -2 / 3]), (floats([[0.3], [0.6]]), -0.3)):
        optimized(lambda x, w=w: batch_norm(x, mean, 9.0, epsilon=0) @ w, x, expected=expected)


def test_a_new_input_shape_shares_the_folded_weights():
    w = kr.asarray(normal(3, 3, 32, 32))
    statistics = kr.asarray(normal(32)), kr.asarray(positive(32))

    def packed(shape):
        graph = kr.graph.trace(lambda x: batch_norm(conv2d(x, w), *statistics), normal(*shape))
        (node,) = kr.graph.optimize(graph).nodes
        return node, node.inputs["filter"].cached("packed", lambda: np.zeros(1))

    first, second = packed((1, 5, 5, 32)), packed((2, 7, 4, 32))
    assert first[1] is second[1]
