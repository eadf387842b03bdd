"""A wrong call is refused with its op, its values and the valid choices, before a kernel runs."""

from contextlib import suppress
from fractions import Fraction

import numpy as np
import pytest

import kernelry as kr
from kernelry.testing import samples
from support.routes import BUILT_IN


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


X, W, A = ones(1, 4, 4, 3), ones(3, 3, 3, 2), ones(1, 2, 2)
CONV, MATMUL = {"x": X, "filter": W}, {"a": A, "b": A}
FUNCTIONS = [
    (lambda: kr.add(ones(2, 3), ones(4)), kr.ShapeError, "Add|(2, 3)|(4,)|equal or 1"),
    (lambda: kr.add([True], [True]), kr.DTypeError, "Add|bool|float32"),
    (lambda: kr.add("one", 1), kr.DTypeError, "Add|U3|float32"),
    (lambda: kr.add(np.uint8([1]), 300), ValueError, "Add|300|uint8"),
    (lambda: kr.asarray([[1], [2, 3]]), kr.ShapeError, "asarray"),
    (lambda: kr.asarray([1], dtype="float33"), kr.DTypeError, "asarray|float33|float32"),
    (lambda: kr.asarray(np.array([1j]), kr.float32), kr.DTypeError, "asarray|imaginary"),
    (lambda: kr.asarray([1], copy=False), ValueError, "asarray|copy=False|list"),
    (lambda: kr.asarray([1], device="cpuu"), kr.BackendError, "'cpuu'|mean 'cpu'|reference"),
    (lambda: kr.astype([1j], kr.int32), kr.DTypeError, "Cast|complex64|int32"),
    (lambda: kr.matmul(ones(2, 3), ones(2, 3)), kr.ShapeError, "MatMul|(2, 3)|Transposing b"),
    (lambda: kr.matmul(ones(2, 1, 1), ones(3, 1, 1)), kr.ShapeError, "MatMul|(2,)|(3,)"),
    (lambda: kr.matmul(2.0, A), kr.ShapeError, "MatMul|()|multiply"),
    (lambda: kr.fused.matmul(A, A, ones(3)), kr.ShapeError, "_FusedMatMul|bias (3,)|(2,)"),
    (lambda: kr.fused.matmul(A, A, ones(2, 2, 2)), kr.ShapeError, "bias (2, 2, 2)|(1, 2, 2)"),
    (lambda: kr.fused.matmul(A, A, activation="rleu"), ValueError, "'rleu'|mean 'relu'|sigmoid"),
    (lambda: kr.fused.matmul(A, A, activation="prelu"), ValueError, "_FusedMatMul|prelu_weights"),
    (lambda: kr.fused.matmul([[1]], [[1]], activation="elu"), kr.DTypeError, "elu|int64|float32"),
    (lambda: kr.fused.conv2d(ones(1, 3, 4, 4), W), kr.ShapeError, "FusedConv2D|(1, 3, 4, 4)|NCHW"),
    (lambda: kr.fused.conv2d(X, W, padding="SAME"), ValueError, "'SAME'|same, valid"),
    (lambda: kr.fused.conv2d(X, W, padding=-1), ValueError, "padding is -1|negative"),
    (lambda: kr.fused.conv2d(X, W, strides=0), ValueError, "strides is 0|>= 1"),
    (lambda: kr.fused.conv2d(X, W, strides=(1, 2, 2, 1)), ValueError, "(1, 2, 2, 1)|height"),
    (lambda: kr.fused.conv2d(X, W, strides=2**32), kr.ShapeError, "4294967296|2147483647"),
    (lambda: kr.fused.conv2d(X, W, dilations=2), kr.ShapeError, "(5, 5)|(4, 4)"),
    (lambda: kr.fused.conv2d(X, W, data_format="HWC"), ValueError, "'HWC'|NHWC, NCHW"),
    (lambda: kr.fused.conv2d(X, W, leakyrelu_alpha="x"), ValueError, "leakyrelu_alpha|'x'"),
    (lambda: kr.nn.conv2d(X, ones(1, 1, 1, 2), groups=3), kr.ShapeError, "groups=3|multiple"),
    (lambda: kr.nn.conv2d(X, W, groups=1.0), ValueError, "Conv2D|groups is 1.0"),
    (lambda: kr.nn.conv2d(ones(4, 4), W), kr.ShapeError, "Conv2D|(4, 4)|rank 3"),
    (lambda: kr.nn.conv2d(X.astype(int), W.astype(int)), kr.DTypeError, "Conv2D|int64|float32"),
    (lambda: kr.nn.depthwise_conv2d(X, W[0]), kr.ShapeError, "(3, 3, 2)|multiplier"),
    (lambda: kr.nn.max_pool(X, 2, padding=2), ValueError, "MaxPool|only padding"),
    (lambda: kr.nn.avg_pool(X, 2, padding=5, dilations=6), ValueError, "AvgPool|only padding"),
    (lambda: kr.nn.avg_pool(ones(0, 0, 1), 2, padding=1), ValueError, "AvgPool|only padding"),
    (lambda: kr.nn.batch_norm(X, ones(4), ones(3)), kr.ShapeError, "mean (4,)|(3,)"),
    (lambda: kr.nn.softmax(A, 3), IndexError, "Softmax|axis 3|-3 to 2"),
    (lambda: kr.sum(A, axis=(0, -3)), kr.ShapeError, "Sum|(0, -3)|repeat"),
    (lambda: kr.max(ones(0, 2)), kr.ShapeError, "Max|(0, 2)|empty"),
    (lambda: kr.reshape(A, (3, -1)), kr.ShapeError, "Reshape|(3, -1)|product is 4"),
    (lambda: kr.zeros((2**40, 2**40)), kr.ShapeError, "1099511627776|bytes"),
    (lambda: kr.permute_dims(A, (1, 0)), kr.ShapeError, "Transpose|(1, 0)|3 axes"),
    (lambda: kr.squeeze(A, 1), kr.ShapeError, "squeeze|(1, 2, 2)|choices: 0"),
    (lambda: kr.concat([A, X]), kr.ShapeError, "Concat|(1, 2, 2)|(1, 4, 4, 3)"),
    (lambda: kr.where(A, A, A), kr.DTypeError, "condition|float32|bool"),
    (lambda: kr.take(A, [0.5], axis=0), kr.DTypeError, "indices|float32|int32"),
    (lambda: kr.asarray(A)[0, 2], IndexError, "index 2|axis 1|-2 to 1"),
]
KERNELS = [
    ("FusedConv2d", CONV, {}, "'FusedConv2d'|mean 'FusedConv2D'|kernelry kernels"),
    (["Add"], MATMUL, {}, "Unknown kernel ['Add']"),
    ("Add", [A, A], {}, "Add|list|a, b"),
    ("Add", {"a": A}, {}, "Add|'b' is missing"),
    ("Add", {"a": A, "b": A, "c": A}, {}, "Add|'c'|a, b"),
    ("Add", {"a": A, "b": np.float64(1)}, {}, "Add|float32, float64"),
    ("Conv2D", CONV, {"stride": 2}, "Conv2D|mean 'strides'"),
    ("Conv2D", CONV, {"padding": "same"}, "Conv2D|((1, 1), (1, 1))|'same'"),
    ("Conv2D", CONV, {"strides": np.array([1, 1])}, "Conv2D|strides|hashable"),
    ("Conv2D", CONV, {"strides": (True, True)}, "Conv2D|(1, 1)|(True, True)"),
    ("FusedConv2D", CONV | {"bias": ones(1)}, {}, "bias (1,)|(2,)"),
    ("FusedConv2D", CONV | {"bias": ones(2, dtype=np.float16)}, {}, "float32, float16"),
    ("FusedConv2D", CONV | {"prelu_weights": ones(2)}, {}, "prelu_weights|'linear'"),
    ("FusedConv2D", CONV, {"activation": "gelu"}, "'gelu'|relu6"),
    ("BatchMatMul", {"a": A[0], "b": A}, {}, "BatchMatMul|rank 3|(2, 2)"),
    ("BatchMatMul", MATMUL, {"transpose_a": "no"}, "transpose_a|'no'"),
    ("Sum", {"x": A}, {"axes": (-1,)}, "Sum|(2,)|(-1,)"),
    ("Concat", {"tensors": []}, {}, "Concat|at least one"),
    ("Concat", {"tensors": A}, {}, "Concat|list or a tuple"),
    ("Slice", {"x": ones(3)}, {"begin": [1], "size": [3], "strides": [1]}, "Slice|(3,)|(1,)"),
    ("Slice", {"x": ones(3)}, {"begin": [-9], "size": [0], "strides": [1]}, "Slice|(-9,)"),
    ("PadV2", {"x": np.int8(1)}, {"constant_value": 300}, "PadV2|300|int8"),
]


def assert_refused(call, error, words):
    with kr.profile() as profile, pytest.raises(error) as raised:
        call()
    assert isinstance(raised.value, kr.KernelryError)
    assert not profile.records
    for word in words.split("|"):
        assert word in str(raised.value)


@pytest.mark.parametrize(("call", "error", "words"), FUNCTIONS, ids=[c[2] for c in FUNCTIONS])
def test_through_the_functions(call, error, words):
    assert_refused(call, error, words)


@pytest.mark.parametrize(("name", "inputs", "attrs", "words"), KERNELS, ids=[c[3] for c in KERNELS])
def test_through_run_kernel(name, inputs, attrs, words):
    assert_refused(lambda: kr.run_kernel(name, inputs, attrs), kr.KernelryError, words)


def test_a_cached_route_lets_no_equal_value_of_another_type_through():
    kr.run_kernel("Conv2D", CONV, {"strides": (2, 2)})
    with pytest.raises(ValueError, match=r"strides is \(2.0, 2.0\)"):
        kr.run_kernel("Conv2D", CONV, {"strides": (2.0, 2.0)})


JUNK = (None, "x", b"\1\1", True, -1, 0, 1, 3, 2**70, 1.0, np.nan, 1j, Fraction(1, 2), (), range(2))


def spoiled(value):
    """Junk in place of `value`, and of each of its parts."""
    yield from (*JUNK, np.dtype("int8"), (value,))
    if isinstance(value, tuple):
        yield from (value[:-1], value + value[-1:], value[::-1])
        for i, item in enumerate(value):
            yield from ((*value[:i], other, *value[i + 1 :]) for other in spoiled(item))


def misshapen(x):
    if isinstance(x, tuple):
        yield from ((*x[:-1], other) for other in misshapen(x[-1]))
        return
    yield from (None, x[None], x[..., None], x.ravel(), x.T)
    yield from (np.ones(x.shape, dtype) for dtype in (bool, np.int8, np.float64, np.complex64))
    for axis, length in enumerate(x.shape):
        for other in (0, 1, length + 1):
            yield np.ones((*x.shape[:axis], other, *x.shape[axis + 1 :]), x.dtype)


def leaf_types(value):
    return (
        {t for item in value for t in leaf_types(item)} if type(value) is tuple else {type(value)}
    )


@pytest.mark.parametrize("name", sorted(BUILT_IN))
def test_whatever_passes_the_shape_rule_can_be_computed(name):
    """With `strict`, NumPy must accept the call and return the promised shape and dtype."""
    refused = 0
    for inputs, attrs in samples(name)[1:12:5]:
        calls = [(inputs | {k: x}, attrs) for k in inputs for x in misshapen(inputs[k])]
        calls += [(inputs, attrs | {k: v}) for k in attrs for v in spoiled(attrs[k])]
        for call in calls:
            try:
                (node,) = kr.graph.trace(lambda call=call: kr.run_kernel(name, *call)).nodes
            except kr.KernelryError:
                refused += 1
                continue
            for key in attrs.keys() - {"dtype", "constant_value"}:
                assert leaf_types(node.attrs[key]) <= (leaf_types(attrs[key]) or {int}), node
            if "indices" not in inputs or 0 not in call[0]["x"].shape:  # indices are data
                # So are nodes and starts.
                astray = [kr.IndexingError] if name in ("TreeEnsemble", "UpdateCache") else []
                with kr.use_backend("reference"), suppress(kr.linalg.LinAlgError, *astray):
                    kr.run_kernel(name, call[0] | fitting_indices(call[0]), call[1])
    assert refused


def fitting_indices(inputs):
    return {"indices": np.zeros_like(inputs["indices"])} if "indices" in inputs else {}
