"""What the quantized kernels mean. float64 holds all of their sums exactly."""

import numpy as np

from support import oracles


def _saturated(steps, zero, low=-np.inf, high=np.inf):
    limits = np.iinfo(zero.dtype)
    levels = np.clip(np.rint(steps) + np.float64(zero), low, high)
    return np.clip(levels, limits.min, limits.max).astype(zero.dtype)


def _finished(sums, bias=0, multiplier=None, y_zero=None, low=-128, high=255):
    sums = sums + bias
    if multiplier is None:
        return sums.astype(np.int32)
    return _saturated(np.float32(sums) * np.float32(multiplier), y_zero, low, high)


def matmul(a, b, a_zero=0, b_zero=0, transpose_a=False, transpose_b=False, **rest):
    a, b = np.int64(a.mT if transpose_a else a), np.int64(b.mT if transpose_b else b)
    return _finished((a - a_zero) @ (b - b_zero), **rest)


def _geometry(rest):
    return {k: rest.pop(k) for k in ("strides", "dilations", "padding", "groups") if k in rest}


def conv2d(x, filter, x_zero=0, filter_zero=0, **rest):
    sums = oracles.conv2d(np.int64(x) - x_zero, np.int64(filter) - filter_zero, **_geometry(rest))
    return _finished(sums, **rest)


def depthwise(x, filter, x_zero=0, filter_zero=None, **rest):
    weights = np.int64(filter) - (
        0 if filter_zero is None else filter_zero.reshape(filter.shape[2:])
    )
    sums = oracles.depthwise_conv2d(np.int64(x) - x_zero, weights, **_geometry(rest))
    return _finished(sums, **rest)


def block_matmul(a, b, scales, bits, block_size, zeros=None, bias=0, rounds_a=False):
    y = np.zeros((len(a), len(b)))
    for k in range(a.shape[1]):
        block, place = divmod(k, block_size)
        level = np.int64(b[:, block, place * bits // 8]) >> place * bits % 8 & 2**bits - 1
        zero = 2 ** (bits - 1) if zeros is None else zeros[:, block]
        y += np.outer(a[:, k], (level - zero) * np.float64(scales[:, block]))
    return y + bias


DEFINITIONS = {
    "Quantize": lambda x, scale, zero: _saturated(x / scale, zero),
    "Dequantize": lambda x, scale, zero: (np.int64(x) - zero) * scale,
    "IntegerMatMul": matmul,
    "QuantizedMatMul": matmul,
    "QuantizedConv2D": conv2d,
    "QuantizedDepthwiseConv2D": depthwise,
    "MatMulNBits": block_matmul,
}
