"""Telling weights that training left from those that someone wrote down.

A product with `[1, 2, 1] / 4`, a mask or a box filter has exact results, such as a count or a zero,
which a rewrite must not blur. A product with trained weights is rounded however it is computed.
"""

from enum import Enum
from weakref import WeakKeyDictionary

import numpy as np

from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.storage import Storage
from kernelry.graph.constants import Folded

# Two such numbers have a product that float32 holds. Trained float16 weights span more bits.
SHORT_BITS = 12
_FEW = 16
_SAMPLES = (1 << 9, 1 << 15)
# The input from which each op's result has its kind of numbers.
_SOURCES = {"Transpose": "x", "Reshape": "x", "Multiply": "a"}


class Origin(Enum):
    REPEATED = "a few magnitudes, over and over"
    SHORT = "whole numbers, perhaps times one power of two"
    # As in a Gaussian blur or a conversion to grey.
    UNCLEAR = "other numbers, but few of them or all of one sign"
    TRAINED = "the rest"


_origins = WeakKeyDictionary[Storage, Origin]()


def origin_of(storage: Storage) -> Origin:
    """What a constant's numbers look like. It is read once."""
    if storage not in _origins:
        source = storage
        while isinstance(source, Folded) and source.op in _SOURCES:
            source = source.inputs[_SOURCES[source.op]]
        inherits = source is not storage and source.spec.size == storage.spec.size
        # Many whole numbers times a scale are how trained weights are quantized.
        if inherits and origin_of(source) is not Origin.SHORT:
            _origins[storage] = _origins[source]
        else:
            _origins[storage] = _origin_by_reading(storage)
    return _origins[storage]


def is_short(numbers: Array) -> bool:
    """Whether they are whole, or are small whole numbers times one power of two."""
    with np.errstate(all="ignore"):
        wide = np.abs(numbers, dtype=np.float64)
        exponent = np.frexp(wide.max(initial=0))[1]
        return not np.any(np.ldexp(wide, max(SHORT_BITS - exponent, 0)) % 1)


def are_powers_of_two(numbers: Array | float) -> bool:
    """Whether scaling by each of them, or by its negative, changes no digit."""
    return bool(np.all(np.abs(np.frexp(numbers)[0]) == 0.5))


def _origin_by_reading(storage: Storage) -> Origin:
    if storage.spec.dtype.kind != "f":
        return Origin.SHORT
    weights = storage.peek().reshape(-1)
    # An odd step, so as not to stay in one channel. Sparse weights need the larger sample.
    for size in _SAMPLES:
        if (origin := _origin(weights[:: weights.size // size | 1])) is Origin.TRAINED:
            break
    return origin


def _origin(weights: Array) -> Origin:
    count, nonzero = np.unique(np.abs(weights)).size, weights[weights != 0]
    if count <= _FEW and 2 * count <= weights.size:
        return Origin.REPEATED
    # Some channels may be written down beside others that are not.
    if is_short(weights) or 4 * np.count_nonzero(nonzero == np.round(nonzero)) > nonzero.size:
        return Origin.SHORT
    mixed = weights.min() < 0 < weights.max()
    return Origin.TRAINED if count > _FEW and mixed else Origin.UNCLEAR
