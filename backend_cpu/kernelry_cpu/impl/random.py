"""Random numbers that depend on the key alone.

NumPy promises that Philox's raw words never change. It makes no such promise for its
distributions, and its `log` and `sin` differ between machines in the last place. So all that
follows the words is made of operations that IEEE 754 defines exactly.
"""

import math
from typing import Any

import numpy as np

from kernelry_cpu.impl.backend import Array, implements

Shape = tuple[int, ...]
# Each use of a key reads its own part of the counter's range.
_SPLIT, _UNIFORM, _NORMAL, _INTEGERS, _PERMUTATION, _LOW_BITS = range(6)
_LN2 = 0.6931471805599453
_ATANH_SERIES = [2 / (2 * k + 1) for k in range(11)]
_SIN_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(12)]


def _stream(key: Array, use: int) -> "np.random.Philox":
    whole = int.from_bytes(key.astype("<u4").tobytes(), "little")
    return np.random.Philox(key=whole, counter=use << 192)


def _words(key: Array, use: int, count: int) -> Array:
    return _stream(key, use).random_raw(count)


def _half_words(key: Array, use: int, count: int) -> Array:
    return _words(key, use, (count + 1) // 2).astype("<u8", copy=False).view("<u4")[:count]


def _fractions(words: Array, dtype: np.dtype[Any]) -> Array:
    """From 0 up to 1, with as many of each word's leading bits as `dtype` holds."""
    bits = np.finfo(dtype).nmant + 1
    # Signed integers convert faster.
    leading = (words >> (8 * words.itemsize - bits)).view(f"i{words.itemsize}")
    fractions: Array = leading.astype(dtype)
    fractions *= 2.0**-bits
    return fractions


def _odd_series(x: Array, coefficients: list[float]) -> Array:
    square, total = x * x, np.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total *= square
        total += coefficient
    total *= x
    return total


def _log(x: Array) -> Any:
    exponent = np.frexp(x * math.sqrt(2))[1] - 1
    near_one = np.ldexp(x, -exponent)
    return exponent * _LN2 + _odd_series((near_one - 1) / (near_one + 1), _ATANH_SERIES)


@implements("RandomSplit")
def split(key: Array, count: int) -> Array:
    return _half_words(key, _SPLIT, count * key.size).astype(key.dtype).reshape(count, key.size)


@implements("RandomPermutation")
def permutation(key: Array, count: int) -> Array:
    return np.argsort(_words(key, _PERMUTATION, count), kind="stable").astype(np.int64)


@implements("RandomUniform")
def uniform(key: Array, minval: Array, maxval: Array, shape: Shape) -> Any:
    dtype = minval.dtype
    words = _half_words(key, _UNIFORM, math.prod(shape))
    if dtype == np.float64:
        # The same leading bits, so that a wider dtype only refines a key's numbers.
        words = words.astype(np.uint64) << 32 | _half_words(key, _LOW_BITS, words.size)
    fractions = _fractions(words, dtype).reshape(shape)
    if not minval.any() and (maxval == 1).all():
        return fractions
    wide = fractions.astype(np.float64)
    y = np.asarray(minval * (1 - wide) + maxval * wide, dtype)
    # Rounding may have reached the excluded end, or passed the other.
    last = np.nextafter(maxval, minval)
    return np.clip(y, np.minimum(minval, last), np.maximum(minval, last))


@implements("RandomStandardNormal")
def normal(key: Array, shape: Shape, dtype: np.dtype[Any]) -> Any:
    """Box and Muller's transform. Half a turn is enough for a sine to take all its values."""
    words = _words(key, _NORMAL, 2 * math.prod(shape))
    first, second = (_fractions(words[i::2], np.dtype(np.float64)) for i in (0, 1))
    radius = np.sqrt(-2 * _log(1 - first))
    y = radius * _odd_series((second - 0.5) * math.pi, _SIN_SERIES)
    return y.astype(dtype).reshape(shape)


@implements("RandomUniformInt")
def randint(key: Array, shape: Shape, dtype: np.dtype[Any], minval: int, maxval: int) -> Any:
    stream, span = _stream(key, _INTEGERS), maxval - minval
    words = stream.random_raw(math.prod(shape))
    # Keep a whole multiple of the span, so that every remainder is equally likely.
    while (biased := words < 2**64 % span).any():
        words[biased] = stream.random_raw(int(biased.sum()))
    offsets = words if span == 2**64 else words % np.uint64(span)
    return (offsets + np.uint64(minval % 2**64)).astype(dtype).reshape(shape)
