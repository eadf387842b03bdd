"""Seeded random functions, made of the patterns that the optimizer looks for and near misses."""

import numpy as np

import kernelry as kr
from support.oracles import ACTIVATIONS

nn = kr.nn


class Builder:
    """Draws the same function for the same seed. Every value that it keeps has rank 4."""

    def __init__(self, seed, dtype):
        self.rng, self.dtype = np.random.default_rng(seed), dtype
        self.values, self.weights = [], {}

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def normal(self, shape):
        return self.rng.standard_normal(shape).astype(np.float32).astype(self.dtype)

    def weight(self, shape):
        if shape not in self.weights or self.rng.random() < 0.4:
            self.weights[shape] = kr.asarray(self.normal(shape) / 2)
        return self.weights[shape]

    def parameter(self, shape):
        """A constant that broadcasts against `shape`: mostly per channel, and of any sign."""
        rank = len(shape)
        axes = self.pick([rank - 1], [rank - 1], [rank - 1], [1], [], [rank - 2, rank - 1], [0])
        array = self.normal(
            [n if i in axes else 1 for i, n in enumerate(shape)][min([*axes, rank]) :]
        )
        kind = self.pick("positive", "positive", "signed", "with a zero")
        array = np.array(array if kind == "signed" else np.abs(array) + 0.25)
        if kind == "with a zero":
            array.flat[0] = 0
        return array

    def scale(self, x):
        s = self.parameter(x.shape)
        return self.pick(lambda: x * s, lambda: s * x, lambda: x / (np.abs(s) + 0.5))()

    def shift(self, x):
        c = self.parameter(x.shape)
        return self.pick(lambda: x + c, lambda: c + x, lambda: x - c, lambda: c - x)()

    def batch_norm(self, x):
        axis = self.pick(3, 3, 1)
        mean, variance, offset, scale = (self.normal(x.shape[axis]) for _ in range(4))
        scale = self.pick(scale, np.abs(scale), np.maximum(scale, 0), None)
        mean = mean * self.pick(1, 1, 1, 30)
        return nn.batch_norm(x, mean, variance**2 + 0.5, self.pick(offset, None), scale, axis=axis)

    def activation(self, x):
        a = self.parameter(x.shape)
        return self.pick(
            *[nn.relu] * 3, nn.relu6, nn.elu, nn.sigmoid, kr.abs, kr.negative, kr.tanh,
            lambda x: nn.leaky_relu(x, -0.5),
            lambda x: nn.prelu(x, a),
            lambda x: nn.relu(x) + -a * nn.relu(-x),
            lambda x: nn.relu(x) - nn.relu(-x) * a,
            lambda x: a * nn.relu(-x) - nn.relu(x),
            lambda x: kr.maximum(x, 0) + a * (x - kr.abs(x)) / 2,
            lambda x: kr.where(x > 0, x, x * a),
            lambda x: kr.where(x > 0, x * a, x),
            lambda x: kr.maximum(x, x * a),
            lambda x: kr.minimum(x, a),
            lambda x: kr.clip(x, self.pick(0, None, -1), self.pick(6, None, 1)),
        )(x)  # fmt: skip

    def epilogue(self, channels):
        return {
            "bias": self.pick(self.normal(channels), None),
            "activation": self.pick("linear", *ACTIVATIONS),
            "prelu_weights": self.normal(channels),
        }

    def convolution(self, x):
        layout, size = self.pick("NHWC", "NHWC", "NCHW"), self.pick(1, 1, 2)
        channels = x.shape[layout.index("C")]
        image = [x.shape[layout.index(axis)] for axis in "HW"]
        padding = self.pick("same", "valid") if min(image) >= size else "same"
        options = {"padding": padding, "data_format": layout}
        if self.rng.random() < 0.3:
            multiplier = self.pick(1, 2) if channels < 5 else 1
            name, shape = "depthwise_conv2d", (size, size, channels, multiplier)
            outputs = channels * multiplier
        else:
            groups = options["groups"] = self.pick(1, 2) if channels % 2 == 0 else 1
            outputs = self.pick(channels, channels, 2 * groups, 4)
            name, shape = "conv2d", (size, size, channels // groups, outputs)
        if self.rng.random() < 0.3:
            return getattr(kr.fused, name)(
                x, self.weight(shape), **self.epilogue(outputs), **options
            )
        return getattr(nn, name)(x, self.weight(shape), **options)

    def matmul(self, x):
        (rows, depth), fused = x.shape[2:], kr.fused.matmul
        return self.pick(
            lambda: x @ self.weight((depth, depth)),
            lambda: x @ self.weight((*x.shape[:2], depth, 3)),
            lambda: self.weight((rows, rows)) @ x,
            lambda: fused(x, self.weight((4, depth)), transpose_b=True, **self.epilogue(4)),
            lambda: fused(x, self.weight((rows, 4)), transpose_a=True),
            lambda: fused(self.weight((rows, 2)), x, transpose_a=True, **self.epilogue(depth)),
            lambda: fused(self.weight((2, depth)), x, transpose_b=True),
            lambda: kr.reshape(
                kr.reshape(x, (len(x), -1)) @ self.weight((x.size // len(x), 4)), (-1, 1, 2, 2)
            ),
        )()  # fmt: skip

    def rearrangement(self, x):
        n, h, w, c = x.shape
        perm = tuple(self.rng.permutation(4))
        pads = self.pick([(0, 0), (1, 0), (0, 1), (0, 0)], [(0, 0), (0, 0), (1, 0), (1, 0)])
        return self.pick(
            lambda: kr.permute_dims(x, perm),
            lambda: kr.permute_dims(self.step(kr.permute_dims(x, (0, 3, 1, 2))), (0, 2, 3, 1)),
            lambda: kr.reshape(x, self.pick((n, w, h, c), (n, h, c, w), (n, 1, h, w * c))),
            lambda: kr.reshape(self.scale(kr.reshape(x, (n, h, w, -1, 2 - c % 2))), x.shape),
            lambda: kr.pad(x, pads, constant_values=self.pick(0, 0, 1)),
            lambda: self.pick(x[:, ::-1], x[..., ::-1], x[:, :, : max(1, w - 1)], x[..., c // 2 :]),
            lambda: nn.softmax(x, axis=perm[0]),
        )()

    def reduction(self, x):
        reduce, axes = self.pick(kr.mean, kr.sum, kr.max, kr.min), self.pick((1, 2), (2, 3), (3,))
        return self.pick(
            lambda: self.pick(nn.max_pool, nn.avg_pool)(x, 2, strides=1, padding="same"),
            lambda: reduce(x, axis=axes, keepdims=True),
            lambda: kr.expand_dims(reduce(x, axis=axes), self.pick(axes, tuple(range(len(axes))))),
        )()

    def join(self, x):
        fitting = [
            y
            for y in self.values
            if all(n in (1, m) for n, m in zip(y.shape, x.shape, strict=True))
        ]
        y = self.pick(x, *fitting, *fitting)
        if y.shape == x.shape and x.size < 300 and self.rng.random() < 0.25:
            return kr.concat([x, y], axis=self.pick(3, 3, 1))
        return self.pick(kr.add, kr.add, kr.subtract, kr.maximum, lambda a, b: a * kr.tanh(b))(x, y)

    def residual(self, x):
        arms = [nn.conv2d(x, self.weight((1, 1, x.shape[3], 4))) for _ in range(2)]
        arms[0] = self.pick(self.scale, self.shift, self.activation)(arms[0])
        return self.pick(kr.add, kr.subtract, lambda *both: kr.concat(both, axis=3))(*arms)

    def step(self, x):
        return self.pick(
            *[self.scale, self.convolution] * 3,
            *[self.shift, self.activation, self.rearrangement, self.batch_norm] * 2,
            *[self.matmul, self.reduction, self.join, self.residual],
        )(x)

    def __call__(self, x):
        self.values = [x]
        for _ in range(self.rng.integers(3, 14)):
            start = self.values[-1] if self.rng.random() < 0.85 else self.pick(*self.values)
            self.values.append(self.step(start))
        return [self.values[-1], *(y for y in self.values if self.rng.random() < 0.1)]


def random_graph(seed, dtype):
    """A graph, and an input for it."""
    builder = Builder(seed, dtype)
    x = builder.normal([builder.pick(*n) for n in ((1, 2), (1, 3, 4), (3, 4), (1, 2, 4, 4))])
    return kr.graph.trace(builder, x), x


def check_seed(seed):
    """Float64 leaves no room for a wrong rewrite to hide in rounding."""
    graph, x = random_graph(seed, np.float64)
    text, names = str(graph), list(kr.graph.optimizer.PASSES)
    shuffled = list(np.random.default_rng(seed).permutation(names))
    once = kr.graph.optimize(graph)
    with kr.use_backend("reference"):
        wanted = [y.numpy() for y in graph(x)]
        for optimized in (once, kr.graph.optimize(once), kr.graph.optimize(graph, shuffled)):
            for got, want in zip(optimized(x), wanted, strict=True):
                tolerance = 1e-9 * max(1, np.abs(want).max())
                np.testing.assert_allclose(
                    got, want, rtol=0, atol=tolerance, err_msg=f"seed {seed}"
                )
    assert str(graph) == text
    sunk = kr.graph.optimize(graph, ["sink_transposes"])
    assert str(sunk).count("Transpose") <= text.count("Transpose")
