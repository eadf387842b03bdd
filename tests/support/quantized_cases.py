"""A call for each path of the generated quantized kernels, with its result by definition."""

import numpy as np

import kernelry as kr
from support.layer_cases import Case, normal
from support.quantized_definitions import DEFINITIONS

U8, I8 = np.uint8, np.int8
SAME = {"padding": ((1, 1), (1, 1))}


def levels(rng, dtype, *shape):
    """A third each of the two ends, which is where pairs of products saturate."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    anywhere = rng.integers(low, high + 1, shape)
    return np.asarray(np.choose(rng.integers(0, 3, shape), [anywhere, low, high]), dtype)


def call(kernel, inputs, fed=1, **attrs):
    names, arrays = [*inputs][:fed], [*inputs.values()][:fed]

    def function(*given):
        return kr.run_kernel(kernel, inputs | dict(zip(names, given, strict=True)), attrs)

    return Case(function, tuple(arrays), DEFINITIONS[kernel](**inputs, **attrs))


def requantizing(rng, channels, terms, dtype):
    return {
        "bias": rng.integers(-9999, 9999, channels, np.int32),
        "multiplier": np.float32(rng.uniform(0.5, 2, channels) / (150 * terms**0.5)),
        "y_zero": np.array(100 if dtype == U8 else -3, dtype),
    }


def sums(left, right, rows=13, fed=1, seven_bits=False):
    def make(rng):
        a, b = levels(rng, left, 1, rows, 150), levels(rng, right, 1, 150, 70)
        return call("IntegerMatMul", {"a": a, "b": b >> 1 if seven_bits else b}, fed)

    return make


def largest_sums(rng):
    a, b = np.full((1, 3, 33024), 255, U8), np.full((1, 33024, 2), 255, U8)
    return call("IntegerMatMul", {"a": a, "b": b})


def largest_convolution(rng):
    x, filter = np.full((1, 14, 14, 256), 255, U8), np.zeros((3, 3, 256, 64), U8)
    return call(CONV, {"x": x, "filter": filter, "filter_zero": np.full(64, 255, U8)})


def dense(dtype, has_zeros=False):
    def make(rng):
        inputs = {"a": levels(rng, dtype, 1, 9, 64), "b": levels(rng, I8, 1, 64, 35)}
        inputs |= {"a_zero": np.array(77, dtype)} | requantizing(rng, 35, 64, dtype)
        inputs |= {"b_zero": levels(rng, I8, 35) // 8} if has_zeros else {}
        return call("QuantizedMatMul", inputs, low=2, high=120)

    return make


def image(kernel, dtype, shape, filter, has_zeros=False, **attrs):
    def make(rng):
        inputs = {"x": levels(rng, dtype, *shape), "filter": levels(rng, I8, *filter)}
        is_depthwise = "Depthwise" in kernel
        channels = np.prod(filter[2 if is_depthwise else 3 :])
        inputs |= {"x_zero": np.array(101, dtype)}
        inputs |= {"filter_zero": levels(rng, I8, channels) // 8} if has_zeros else {}
        inputs |= requantizing(rng, channels, np.prod(filter) / channels, dtype)
        return call(kernel, inputs, **attrs)

    return make


def blocks(bits, size, rows, has_zeros, rounds):
    def make(rng):
        depth, table = 3 * size - 5, (37, 3)
        # Rounding loses nothing of these.
        a = np.float32(rng.integers(-127, 128, (rows, depth)) / 64)
        a[:, ::size] = -127 / 64
        inputs = {"a": a, "b": levels(rng, U8, *table, size * bits // 8)}
        inputs |= {"scales": normal(rng, *table, scale=0.1 / 2**bits), "bias": normal(rng, 37)}
        inputs |= {"zeros": np.float32(rng.integers(0, 2**bits, table))} if has_zeros else {}
        return call("MatMulNBits", inputs, bits=bits, block_size=size, rounds_a=rounds)

    return make


def pooled_sum(rng):
    """As the file of a residual network has it."""
    x, y = levels(rng, U8, 2, 1, 9, 11, 21)

    def parameters(x, scale, zero):
        return {"x": x, "scale": np.float32(scale), "zero": U8(zero)}

    def function(x, y):
        a, b = (kr.run_kernel("Dequantize", parameters(*p)) for p in ((x, 0.5, 9), (y, 0.25, 200)))
        return kr.nn.max_pool(kr.run_kernel("Quantize", parameters(a + b, 1, 31)), 2, strides=1)

    total = DEFINITIONS["Quantize"]((x - 9.0) / 2 + (y - 200.0) / 4, 1, U8(31))
    windows = np.lib.stride_tricks.sliding_window_view(total, (2, 2), (1, 2))
    return Case(function, (x, y), windows.max((-1, -2)))


CONV, DEPTHWISE = "QuantizedConv2D", "QuantizedDepthwiseConv2D"
CASES = {
    "unsigned by signed": sums(U8, I8),
    "signed by signed": sums(I8, I8),
    "unsigned by unsigned": sums(U8, U8, rows=1),
    "signed by unsigned, computed": sums(I8, U8, fed=2),
    "unsigned by 7 bits": sums(U8, I8, seven_bits=True),
    "signed by 7 bits": sums(I8, U8, seven_bits=True),
    "largest sums": largest_sums,
    "dense": dense(U8),
    "dense, with the weights' zero points": dense(I8, has_zeros=True),
    "stem": image(CONV, U8, (2, 9, 11, 3), (3, 3, 3, 21), strides=(2, 2), **SAME),
    "padded": image(CONV, I8, (1, 5, 9, 18), (3, 3, 18, 33), dilations=(1, 2), **SAME),
    "grouped": image(CONV, U8, (1, 5, 6, 10), (2, 2, 5, 6), True, groups=2, **SAME),
    "with the filter's zero points": image(CONV, U8, (1, 5, 6, 20), (3, 3, 20, 9), True, **SAME),
    "winograd": image(CONV, U8, (2, 9, 11, 64), (3, 3, 64, 80), True, **SAME),
    "winograd, dilated": image(CONV, I8, (1, 14, 15, 64), (3, 3, 64, 64), dilations=(2, 1), **SAME),
    "winograd, largest sums": largest_convolution,
    "depthwise": image(DEPTHWISE, U8, (1, 5, 19, 21), (3, 3, 21, 1), **SAME),
    "wide depthwise": image(DEPTHWISE, I8, (2, 6, 9, 3), (2, 5, 3, 2), True, strides=(2, 1)),
    "4 bits by floats": blocks(4, 32, 7, False, False),
    "8 bits by floats": blocks(8, 16, 1, True, False),
    "4 bits by bytes": blocks(4, 32, 7, False, True),
    "4 bits by bytes, with zero points": blocks(4, 128, 1, True, True),
    "8 bits by bytes": blocks(8, 16, 5, False, True),
    "sum and pool": pooled_sum,
}
