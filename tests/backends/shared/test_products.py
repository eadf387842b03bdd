"""Matrix products, convolutions and pools of seeded odd shapes, against float64."""

import numpy as np
import pytest

import kernelry as kr
from support import oracles
from support.oracles import ACTIVATIONS, assert_close
from support.routes import run, run_jitted

LENGTHS = (1, 2, 3, 5, 7, 15, 16, 17, 33, 65)


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def pair(rng, low, high):
    return tuple(rng.integers(low, high + 1, 2).tolist())


def epilogue(rng, seed, channels):
    activation = {"activation": ACTIVATIONS[seed % 7], "leakyrelu_alpha": -0.3}
    if activation["activation"] == "prelu":
        activation["prelu_weights"] = normal(rng, channels)
    return (3 * normal(rng, channels) if seed % 3 else None), activation


def geometry(rng, seed):
    """An image size, a window that fits it, and the attributes."""
    window, dilations = pair(rng, 1, 4), pair(rng, 1, 1 + seed % 3)
    size = [(w - 1) * d + int(rng.integers(1, 9)) for w, d in zip(window, dilations, strict=True)]
    padding = ("valid", "same", 1, (pair(rng, 0, 3), pair(rng, 0, 3)))[seed % 4]
    return size, window, {"strides": pair(rng, 1, 3), "dilations": dilations, "padding": padding}


@pytest.mark.parametrize("seed", range(28))
def test_matmul(backend, seed):
    rng = np.random.default_rng(seed)
    m, k, n = rng.choice(LENGTHS, 3)
    batches = [((), ()), ((3,), ()), ((), (2,)), ((2, 1), (1, 3)), ((2, 3), (2, 3))][seed % 5]
    flips = {"transpose_a": bool(seed & 1), "transpose_b": bool(seed & 2)}
    a = normal(rng, *batches[0], *((k, m) if seed & 1 else (m, k)))
    b = normal(rng, *batches[1], *((n, k) if seed & 2 else (k, n)))
    bias, activation = epilogue(rng, seed, n)
    want = oracles.matmul(a, b, 0 if bias is None else bias, **flips, **activation)

    def layer(a, b):
        return kr.fused.matmul(a, b, bias, **flips, **activation)

    assert_close(run("_FusedMatMul", layer, a, b), want)
    assert_close(run_jitted("_FusedMatMul", layer, a, b), want)
    plain = run("BatchMatMul", kr.matmul, a.mT if seed & 1 else a, b.mT if seed & 2 else b)
    assert_close(plain, oracles.matmul(a, b, **flips))


@pytest.mark.parametrize("seed", range(14))
def test_a_dense_layer_of_tensors(backend, seed):
    rng = np.random.default_rng(seed)
    m, k, n = rng.choice(LENGTHS, 3)
    flips = {"transpose_a": bool(seed & 1), "transpose_b": bool(seed & 2)}
    a = normal(rng, *((k, m) if seed & 1 else (m, k)))
    b = normal(rng, *((n, k) if seed & 2 else (k, n)))
    bias, activation = epilogue(rng, seed, n)
    arrays = (a, b) if bias is None else (a, b, bias[:1] if seed == 8 else bias)
    want = oracles.matmul(*arrays, **flips, **activation)

    def layer(*given):
        return kr.fused.matmul(*map(kr.asarray, given), **flips, **activation)

    assert_close(run("_FusedMatMul", layer, *arrays), want)
    assert_close(run_jitted("_FusedMatMul", layer, *arrays), want)


@pytest.mark.parametrize("transform", [lambda f: f, kr.jit, kr.grad])
@pytest.mark.parametrize(
    ("shape", "options", "error", "words"),
    [
        ((2, 2), {"activation": "rleu"}, ValueError, "'rleu'.*mean 'relu'"),
        ((2, 2), {"activation": "prelu"}, ValueError, "prelu_weights"),
        ((2, 2), {"bias": kr.ones(3)}, kr.ShapeError, r"bias \(3,\)"),
        ((3, 2), {}, kr.ShapeError, r"a \(2, 2\) and b \(3, 2\)"),
    ],
)
def test_a_malformed_dense_layer_of_tensors_is_refused(transform, shape, options, error, words):
    with pytest.raises(error, match=f"_FusedMatMul.*{words}"):
        transform(lambda a: kr.sum(kr.fused.matmul(a, kr.ones(shape), **options)))(kr.ones((2, 2)))


@pytest.mark.parametrize(
    ("a", "b"), [((5,), (5,)), ((5,), (5, 3)), ((3, 5), (5,)), ((2, 3, 5), (5,)), ((5,), (2, 5, 3))]
)
def test_matmul_of_vectors(backend, rng, a, b):
    a, b = normal(rng, *a), normal(rng, *b)
    want = np.float64(a) @ np.float64(b)
    bias = normal(rng, *want.shape[-1:])
    assert_close(run("BatchMatMul", kr.matmul, a, b), want)
    assert_close(run("_FusedMatMul", kr.fused.matmul, a, b, bias), want + bias)


@pytest.mark.parametrize("seed", range(28))
@pytest.mark.parametrize("name", ["conv2d", "depthwise_conv2d"])
def test_convolution(backend, name, seed):
    rng = np.random.default_rng(seed)
    size, window, attrs = geometry(rng, seed)
    depth, outputs = rng.choice(LENGTHS[:8], 2)
    if name == "conv2d":
        kernels, groups = ("Conv2D", "FusedConv2D"), (1, 1, 2, 1, 3)[seed % 5]
        attrs["groups"], filter = groups, normal(rng, *window, depth, outputs * groups)
    else:
        kernels, groups = ("DepthwiseConv2dNative", "FusedDepthwiseConv2D"), 1
        filter = normal(rng, *window, depth, (1, 1, 2, 1, 3)[seed % 5])
    x = normal(rng, 1 + seed % 2, *size, depth * groups)
    product = getattr(oracles, name)(x, filter, **attrs)
    bias, activation = epilogue(rng, seed, product.shape[3])
    want = oracles.activate(product + (0 if bias is None else bias), **activation)

    def layer(x, **layout):
        return getattr(kr.fused, name)(x, filter, bias, **attrs, **activation, **layout)

    assert_close(run(kernels[0], getattr(kr.nn, name), x, filter, **attrs), product)
    assert_close(run(kernels[1], layer, x), want)
    assert_close(run_jitted(kernels[1], layer, x), want)
    one_image = run(kernels[1], layer, x[0].transpose(2, 0, 1), data_format="NCHW")
    assert_close(one_image, want[0].transpose(2, 0, 1))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(
    ("kernel", "function", "reduce"),
    [("MaxPool", kr.nn.max_pool, np.max), ("AvgPool", kr.nn.avg_pool, np.mean)],
    ids=["max", "average"],
)
def test_pool(backend, kernel, function, reduce, seed):
    rng = np.random.default_rng(seed)
    size, window, attrs = geometry(rng, seed)
    if attrs["padding"] != "valid":
        attrs["dilations"] = (1, 1)
    if not isinstance(attrs["padding"], str):
        attrs["padding"] = tuple(pair(rng, 0, length - 1) for length in window)
    x = normal(rng, 1 + seed % 2, *size, rng.choice(LENGTHS)) - 1
    want = oracles.pool(reduce, x, window, **attrs)
    assert_close(run(kernel, function, x, window, **attrs), want)
    assert_close(run_jitted(kernel, lambda x: function(x, window, **attrs), x), want)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 2e-3), (np.float64, 1e-13)])
def test_products_keep_other_float_dtypes(backend, rng, dtype, tolerance):
    x, filter = (rng.standard_normal(s).astype(dtype) for s in ((1, 5, 4, 3), (2, 2, 3, 4)))
    for got, want in (
        (kr.nn.conv2d(x, filter), oracles.conv2d(x, filter)),
        (kr.nn.depthwise_conv2d(x, filter), oracles.depthwise_conv2d(x, filter)),
        (kr.matmul(x, filter[0, 0]), oracles.matmul(x, filter[0, 0])),
    ):
        assert got.dtype == dtype
        assert_close(got.numpy(), want, tolerance)
