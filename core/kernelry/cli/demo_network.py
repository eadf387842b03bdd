"""A network shaped like MobileNetV2, written in plain ops, with seeded weights."""

import math

import numpy as np

import kernelry as kr

IMAGE_SHAPE = (1, 224, 224, 3)
# How much a block widens its input, its output channels, and the strides of its repeats.
_BLOCKS = (
    (1, 16, [1]),
    (6, 24, [2, 1]),
    (6, 32, [2, 1, 1]),
    (6, 64, [2, 1, 1, 1]),
    (6, 96, [1, 1, 1]),
    (6, 160, [2, 1, 1]),
    (6, 320, [1]),
)


class _Layer:
    """A convolution and its batch norm. A depthwise one has no `outputs` of its own."""

    def __init__(
        self, rng: np.random.Generator, size: int, inputs: int, outputs: int = 0, stride: int = 1
    ) -> None:
        self._convolve = kr.nn.conv2d if outputs else kr.nn.depthwise_conv2d
        self._stride = stride
        self._filter = _weights(rng, (size, size, inputs, outputs or 1), inputs if outputs else 1)
        mean, variance, offset, scale = rng.random((4, outputs or inputs), np.float32) / 4
        self._norm = [
            kr.asarray(p) for p in (mean - 0.125, variance + 1, offset - 0.125, scale + 1)
        ]

    def __call__(self, x: kr.Tensor) -> kr.Tensor:
        y = self._convolve(x, self._filter, strides=self._stride, padding="same")
        return kr.nn.batch_norm(y, *self._norm)


def _weights(rng: np.random.Generator, shape: tuple[int, ...], depth: int) -> kr.Tensor:
    """Scaled so that a product with `depth` inputs at each position keeps its input's size."""
    return kr.asarray(
        rng.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[:-2]) * depth)
    )


class MobileNet:
    def __init__(self, rng: np.random.Generator) -> None:
        channels = 32
        self._stem = _Layer(rng, 3, IMAGE_SHAPE[3], channels, stride=2)
        self._blocks = []
        for widening, outputs, strides in _BLOCKS:
            for stride in strides:
                wide = channels * widening
                layers = [_Layer(rng, 1, channels, wide)] if widening > 1 else []
                layers += [_Layer(rng, 3, wide, stride=stride), _Layer(rng, 1, wide, outputs)]
                self._blocks.append(layers)
                channels = outputs
        self._head = _Layer(rng, 1, channels, 1280)
        self._classifier = _weights(rng, (1280, 1000), 1280)

    def __call__(self, images: kr.Tensor) -> kr.Tensor:
        x = kr.nn.relu6(self._stem(images))
        for *hidden, projection in self._blocks:
            y = x
            for layer in hidden:
                y = kr.nn.relu6(layer(y))
            y = projection(y)
            x = x + y if y.shape == x.shape else y
        return kr.mean(kr.nn.relu6(self._head(x)), axis=(1, 2)) @ self._classifier
