"""Small networks of the layers around convolutions, with their float64 results."""

from functools import partial

import numpy as np

import kernelry as kr
from support import oracles
from support.layer_cases import Case, normal

# The shapes of the inputs, a function for kernelry or NumPy, and the tile that AVX2 uses.
WALKS = {
    "square": ([(19, 35)], lambda xp, x: x.T, 8, "rows columns"),
    "planes to pixels": ([(3, 37)], lambda xp, x: x.T, 3, "columns rows"),
    "pixels to planes": ([(37, 3)], lambda xp, x: x.T, 3, "rows columns"),
    "two halves": ([(5, 2, 21)], lambda xp, x: x.mT, 2, "columns rows"),
    "six planes": ([(6, 37)], lambda xp, x: x.T, 1, "scattered rows"),
    "every third": ([(2, 101)], lambda xp, x: x[:, ::-3], 1, "rows scattered"),
    "tiny": ([(3, 2)], lambda xp, x: x.T, 1, "scattered scattered"),
    "short rows": ([(9, 7), (7,)], lambda xp, x, c: x - c, 1, "rows rows rows"),
    "few channels": (
        [(41, 3), (3,), (41, 1)],
        lambda xp, x, c, p: (x - c) * p,
        3,
        "columns columns fixed rows",
    ),
    "long formula": (
        [(17, 23), (23, 17)],
        lambda xp, x, y: xp.tanh(x.T + y),
        8,
        "rows columns rows",
    ),
}


def both_ways(rng, shapes, function):
    """`function` takes kernelry or NumPy, and then inputs of these shapes."""
    inputs = tuple(normal(rng, *shape) for shape in shapes)
    return Case(partial(function, kr), inputs, function(np, *map(np.float64, inputs)))


def conv(xp, x, w, **geometry):
    return (kr.nn.conv2d if xp is kr else oracles.conv2d)(x, w, **geometry)


def depthwise(xp, x, w):
    return (kr.nn.depthwise_conv2d if xp is kr else oracles.depthwise_conv2d)(x, w, padding="same")


def max_pool(xp, x):
    pool = kr.nn.max_pool if xp is kr else partial(oracles.pool, np.max)
    return pool(x, (3, 3), strides=(1, 1), padding="same")


def branches(rng, size=(9, 10)):
    """Every kind of producer writes its own channels, and one is read from there."""
    shapes = [(1, 1, 48, 48), (3, 3, 48, 48), (1, 1, 48, 1), (3, 3, 48, 1), (1, 1, 48, 19)]
    w = [normal(rng, *shape, scale=0.1) for shape in shapes]

    def function(xp, x):
        first = conv(xp, x, w[0]) + x
        parts = [first, conv(xp, first, w[1], padding="same") * x, xp.tanh(conv(xp, x, w[2]))]
        parts += [max_pool(xp, x) - x, conv(xp, depthwise(xp, x, w[3]), w[4]), xp.abs(x)]
        parts += [xp.tanh(conv(xp, x, w[i], padding="same")) for i in (1, 4)]
        return xp.concat(parts, axis=3)

    return both_ways(rng, [(2, *size, 48)], function)


def dense_block(rng):
    weights = [normal(rng, 1, 1, 5 + 3 * i, 3) for i in range(3)]

    def function(xp, x):
        features = [-x]
        for w in weights:
            features.append(conv(xp, xp.abs(xp.concat(features, axis=3)), w))
        return xp.concat(features, axis=3)

    return both_ways(rng, [(2, 3, 5, 5)], function)


def borders(rng):
    def function(xp, x):
        y = xp.pad(x * x, ((0, 0), (2, 1), (0, 3), (0, 0)), "reflect")
        y = xp.pad(y, ((0, 0), (0, 0), (0, 0), (3, 2)), "edge")
        return xp.pad(xp.pad(y, ((1, 0), (0, 0), (2, 2), (0, 0)), "wrap"), 1, constant_values=7)

    return both_ways(rng, [(2, 4, 5, 9)], function)


def blend(xp, x, axis, indices, weights):
    if xp is kr:
        inputs = {"x": x, "indices": indices, "weights": weights}
        return kr.run_kernel("Resample", inputs, {"axis": axis})
    matrix = np.zeros((x.shape[axis], indices.shape[1]))
    np.add.at(matrix, (indices, np.arange(indices.shape[1])), weights)
    return np.moveaxis(np.moveaxis(x, axis, -1) @ matrix, -1, axis)


def resizing(rng, channels):
    """Along each axis in turn, and then into part of a concatenation."""
    shape, taps = (2, 3, 4, channels), [(3, 2, channels), (2, 4, 21), (1, 2, 5)]
    tables = [
        (axis, (normal(rng, t, n) * 99).astype(int) % shape[axis] - 1, normal(rng, t, n))
        for axis, t, n in taps
    ]

    def function(xp, x, skip):
        for table in tables:
            x = blend(xp, x, *table)
        return xp.concat([x, xp.take(skip, [1, 1, 0, 0, 1], axis=1)], axis=3)

    return both_ways(rng, [shape, (2, 2, 21, 5)], function)


def group_norm(rng):
    """Channels first and flattened by group, as exporters write it."""
    scale = normal(rng, 3, 1)

    def function(xp, x):
        groups = xp.reshape(xp.permute_dims(x, (0, 3, 1, 2)), (2, 3, -1))
        centred = groups - xp.mean(groups, axis=2, keepdims=True)
        y = centred / xp.sqrt(xp.mean(centred * centred, axis=2, keepdims=True) + 1e-5) * scale
        return xp.permute_dims(xp.reshape(y, (2, 21, 5, 3)), (0, 2, 3, 1))

    return both_ways(rng, [(2, 5, 3, 21)], function)


IMAGE_CASES = {
    **{name: partial(both_ways, shapes=walk[0], function=walk[1]) for name, walk in WALKS.items()},
    "branches": branches,
    "dense block": dense_block,
    "borders": borders,
    "group norm": group_norm,
    "resizing": partial(resizing, channels=19),
    "resizing three channels": partial(resizing, channels=3),
}
# These are eager kernels, since a plan holds no integers.
ARGMAX_CASES = {
    "argmax of planes": partial(
        both_ways, shapes=[(2, 5, 71)], function=lambda xp, x: xp.argmax(x, axis=1)
    ),
    "argmin of pixels": partial(
        both_ways, shapes=[(37, 5)], function=lambda xp, x: xp.argmin(x, axis=1)
    ),
}
