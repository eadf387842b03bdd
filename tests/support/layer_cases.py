"""Small networks that reach every part of the generated kernels, with their float64 results."""

import math
from typing import NamedTuple

import numpy as np

import kernelry as kr
from support import oracles


class Case(NamedTuple):
    function: object
    inputs: tuple
    expected: np.ndarray


def normal(rng, *shape, scale=1.0):
    return (rng.standard_normal(shape) * scale).astype(np.float32)


def matmul(rng, rows, depth, columns, activation="relu"):
    a, bias = normal(rng, rows, depth), normal(rng, columns)
    b = normal(rng, depth, columns, scale=depth**-0.5)
    expected = oracles.matmul(a, b, bias, activation=activation)
    return Case(lambda a: kr.fused.matmul(a, b, bias, activation=activation), (a,), expected)


def computed_matmul(rng, batch, rows, depth, columns, transposed):
    a, bias = normal(rng, batch, rows, depth), normal(rng, columns)
    b = normal(rng, batch, *((columns, depth) if transposed else (depth, columns)))
    options = {"transpose_b": transposed, "activation": "elu"}
    expected = oracles.matmul(a, b, bias, **options)
    return Case(lambda a, b: kr.fused.matmul(a, b, bias, **options), (a, b), expected)


def attention(rng):
    """Heads that lie between each other, and end within a vector."""
    q, k, v = (normal(rng, 2, 13, 3, 10) for _ in range(3))

    def function(*given):
        q, k, v = (kr.permute_dims(x, (0, 2, 1, 3)) for x in given)
        weights = kr.nn.softmax(kr.fused.matmul(q, k, transpose_b=True) * 0.3)
        return kr.permute_dims(weights @ v, (0, 2, 1, 3))

    powers = np.exp(np.einsum("bihd,bjhd->bhij", np.float64(q), k) * 0.3)
    expected = np.einsum("bhij,bjhd->bihd", powers / powers.sum(-1, keepdims=True), v)
    return Case(function, (q, k, v), expected)


def masked_attention(rng):
    """Heads that fill their vectors, and more keys than a block of queries has rows."""
    (q, k, v), mask = normal(rng, 3, 2, 37, 32), normal(rng, 37, 37, scale=5)
    powers = np.exp(np.float64(q) @ k.mT / 3 + mask)
    expected = powers / powers.sum(-1, keepdims=True) @ v
    return Case(lambda q, k, v: kr.nn.softmax(q @ k.mT / 3 + mask) @ v, (q, k, v), expected)


def normalizations(rng):
    def function(x):
        y = kr.nn.softmax(kr.nn.gelu(kr.nn.layer_norm(x, scale)))
        return y / kr.max(y, axis=0)

    x, scale = normal(rng, 11, 93), normal(rng, 93)
    y = (x - np.float64(x).mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * scale
    y = np.exp(y * (1 + np.vectorize(math.erf)(y / 2**0.5)) / 2)
    y /= y.sum(1, keepdims=True)
    return Case(function, (x,), y / y.max(0))


def masks_and_integers(rng):
    n = (normal(rng, 43) * 20).astype(np.int8)
    mask = normal(rng, 3, 43) > 0
    expected = np.where(mask, n / 4, 1)
    return Case(lambda m, n: kr.where(m, kr.astype(n, kr.float32) / 4, 1.0), (mask, n), expected)


def residual_conv(rng, image, window, outputs, groups=1, **geometry):
    x, bias = normal(rng, *image), normal(rng, outputs)
    depth = image[3] // groups
    w = normal(rng, *window, depth, outputs, scale=(depth * window[0] * window[1]) ** -0.5)
    y = oracles.conv2d(x, w, groups, **geometry) + bias
    skip = normal(rng, *y.shape)

    def function(x, skip):
        return kr.nn.relu(kr.fused.conv2d(x, w, bias, groups=groups, **geometry) + skip)

    return Case(function, (x, skip), np.maximum(y + skip, 0))


def depthwise_silu(rng, image, window, multiplier=1, **geometry):
    x, w = normal(rng, *image), normal(rng, *window, image[3], multiplier)

    def function(x):
        y = kr.nn.depthwise_conv2d(x, w, **geometry)
        return y * kr.nn.sigmoid(y)

    y = oracles.depthwise_conv2d(x, w, **geometry)
    return Case(function, (x,), y / (1 + np.exp(-y)))


def inverted_residual(rng, image, inner, window, **geometry):
    """Large enough to go a line at a time."""
    channels = image[3]
    x, expand = normal(rng, *image), normal(rng, 1, 1, channels, inner)
    w, project = normal(rng, *window, inner, 1), normal(rng, 1, 1, inner, channels)
    y = oracles.depthwise_conv2d(np.clip(oracles.conv2d(x, expand), 0, 6), w, **geometry)
    y = oracles.conv2d(np.maximum(y, 0), project)
    skip = normal(rng, *y.shape)

    def function(x, skip):
        y = kr.nn.depthwise_conv2d(kr.fused.conv2d(x, expand, activation="relu6"), w, **geometry)
        return kr.nn.conv2d(kr.nn.relu(y), project) + skip

    return Case(function, (x, skip), y + skip)


def pooled_conv(rng):
    x, w = normal(rng, 2, 19, 29, 9), normal(rng, 2, 3, 9, 93)
    geometry = {"strides": (3, 2), "padding": ((1, 1), (0, 1))}

    def function(x):
        return kr.nn.max_pool(kr.nn.conv2d(x, w, padding="same"), (2, 3), **geometry)

    y = oracles.conv2d(x, w, padding="same")
    return Case(function, (x,), oracles.pool(np.max, y, (2, 3), **geometry))


def pools(rng, image, window, **geometry):
    def function(x):
        return kr.nn.max_pool(x, window, **geometry) - kr.nn.avg_pool(x, window, **geometry)

    x = normal(rng, *image)
    largest, mean = (oracles.pool(f, x, window, **geometry) for f in (np.max, np.mean))
    return Case(function, (x,), largest - mean)


def movement_and_reductions(rng):
    def function(x):
        y = kr.concat([x[:, ::-1], kr.pad(x, ((0, 0), (0, 0), (1, 2)))], axis=2)
        y = kr.take(y, [4, -1, 0], axis=1)
        return kr.mean(y, axis=1) - kr.max(kr.permute_dims(y, (0, 2, 1)), axis=(1, 2))[:, None]

    x = normal(rng, 3, 5, 17)
    y = np.concatenate([x[:, ::-1], np.pad(x, ((0, 0), (0, 0), (1, 2)))], 2)[:, [4, -1, 0]]
    return Case(function, (x,), np.float64(y).mean(1) - y.max((1, 2))[:, None])


def functions(rng):
    def function(x):
        return kr.log1p(abs(x) ** x) + kr.floor(x) * kr.tanh(x) - kr.sqrt(kr.exp(x))

    x = normal(rng, 37)
    wide = np.float64(x)
    expected = np.log1p(abs(wide) ** wide) + np.floor(wide) * np.tanh(wide) - np.exp(wide / 2)
    return Case(function, (x,), expected)


CASES = {
    "matmul": lambda rng: matmul(rng, 23, 12, 70),
    "matmul with a long epilogue": lambda rng: matmul(rng, 7, 5, 19, "elu"),
    "matmul in parts": lambda rng: matmul(rng, 3, 12007, 64),
    "attention": attention,
    "masked attention": masked_attention,
    "normalizations": normalizations,
    "masks and integers": masks_and_integers,
    "first layer": lambda rng: residual_conv(
        rng, (2, 13, 11, 3), (5, 5), 9, strides=(2, 2), padding="same"
    ),
    "grouped and dilated": lambda rng: residual_conv(
        rng, (2, 7, 9, 10), (3, 2), 22, groups=2, dilations=(2, 3), padding=((2, 1), (0, 3))
    ),
    "convolution in parts": lambda rng: residual_conv(
        rng, (1, 4, 3, 1283), (3, 3), 64, strides=(2, 1), padding=1
    ),
    "few rows": lambda rng: computed_matmul(rng, 2, 3, 14, 2091, transposed=False),
    "few rows, transposed": lambda rng: computed_matmul(rng, 3, 2, 37, 21, transposed=True),
    "one column": lambda rng: matmul(rng, 21, 75, 1, "elu"),
    "two channels a group": lambda rng: residual_conv(
        rng, (2, 6, 7, 86), (3, 2), 4, groups=2, padding="same"
    ),
    "winograd, small": lambda rng: residual_conv(rng, (1, 6, 9, 144), (3, 3), 80, padding="same"),
    "winograd, large": lambda rng: residual_conv(
        rng, (2, 23, 30, 48), (3, 3), 80, padding=((0, 2), (1, 0))
    ),
    "winograd, dilated": lambda rng: residual_conv(
        rng, (1, 25, 23, 48), (3, 3), 48, dilations=(3, 2), padding="same"
    ),
    "mostly padding": lambda rng: residual_conv(
        rng, (2, 5, 19, 9), (3, 3), 21, dilations=(4, 11), padding="same"
    ),
    "small groups": lambda rng: residual_conv(
        rng, (2, 5, 21, 22), (2, 3), 22, groups=11, strides=(1, 2), padding="same"
    ),
    "depthwise": lambda rng: depthwise_silu(rng, (2, 5, 27, 19), (3, 3), padding="same"),
    "wide depthwise": lambda rng: depthwise_silu(
        rng, (1, 4, 21, 3), (2, 9), multiplier=2, strides=(1, 2), padding="same"
    ),
    "long depthwise": lambda rng: depthwise_silu(rng, (1, 4, 61, 16), (3, 5), padding="same"),
    "chain of three": lambda rng: inverted_residual(
        rng, (2, 21, 27, 7), 91, (2, 3), dilations=(2, 1), padding=((3, 1), (1, 1))
    ),
    "chain of two": pooled_conv,
    "pools": lambda rng: pools(rng, (2, 7, 37, 5), (3, 3), strides=(2, 2), padding="same"),
    "movement and reductions": movement_and_reductions,
    "functions": functions,
}


def run_compiled(case):
    """The case's result under `jit`, all of it from the current backend's own plan."""
    with kr.profile() as profile:
        result = kr.jit(case.function)(*case.inputs).numpy()
    assert {(r.backend, r.reason) for r in profile.records} == {(kr.get_backend(), "compiled")}
    return result


def lowered(case, target, threads=1):
    from kernelry_cpu.lowering.lower import lower

    graph = kr.graph.optimize(kr.graph.trace(case.function, *case.inputs))
    return graph, lower(graph, target, threads)


def given_array(buffer, graph, case):
    """The contents of a program's input, constant or literal."""
    if buffer.literal is not None:
        return buffer.literal
    if not buffer.value.is_constant:
        return case.inputs[graph.inputs.index(buffer.value)]
    return buffer.layout[1](buffer.value.constant) if buffer.layout else buffer.value.constant
