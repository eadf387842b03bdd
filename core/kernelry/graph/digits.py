"""Telling weights that training left from those that someone wrote down.

A product with `[1, 2, 1] / 4`, a mask or a box filter has exact results, such as a count or a zero,
which a rewrite must not blur. A product with trained weights is rounded however it is computed.
"""

from weakref import WeakKeyDictionary

import numpy as np

from kernelry.engine.dtypes import Array
from kernelry.engine.storage import Storage
from kernelry.graph.constants import Folded

# Two such numbers have a product that float32 holds. Trained float16 weights span more bits.
_SHORT_BITS = 12
_FEW_MAGNITUDES = 16
_SAMPLE = 512
# The input of each op whose result looks trained if that input does.
_SOURCES = {"Transpose": "x", "Reshape": "x", "Multiply": "a"}

_verdicts = WeakKeyDictionary[Storage, bool]()


def looks_trained(storage: Storage) -> bool:
    """Whether a constant's numbers are neither short nor a few that repeat. It is read once."""
    if storage not in _verdicts:
        source = storage
        while isinstance(source, Folded) and source.op in _SOURCES:
            source = source.inputs[_SOURCES[source.op]]
        # The source spares computing a folded weight, unless it is a lone factor.
        inherits = source is not storage and source.spec.size == storage.spec.size
        _verdicts[storage] = (inherits and looks_trained(source)) or _is_varied(storage)
    return _verdicts[storage]


def is_short(numbers: Array) -> bool:
    """Whether they are whole, or are small whole numbers times one power of two."""
    with np.errstate(all="ignore"):
        wide = np.abs(numbers, dtype=np.float64)
        exponent = np.frexp(wide.max(initial=0))[1]
        return not np.any(np.ldexp(wide, max(_SHORT_BITS - exponent, 0)) % 1)


def are_powers_of_two(numbers: Array | float) -> bool:
    """Whether scaling by each of them, or by its negative, changes no digit."""
    return bool(np.all(np.abs(np.frexp(numbers)[0]) == 0.5))


def _is_varied(storage: Storage) -> bool:
    if storage.spec.dtype.kind != "f":
        return False
    weights = storage.peek().reshape(-1)
    # An odd step, so as not to stay in one channel. Sparse weights may need all of a scan.
    for part in (weights[:: weights.size // _SAMPLE | 1], weights):
        if not is_short(part):
            count = np.unique(np.abs(part)).size
            if count > _FEW_MAGNITUDES or 2 * count > weights.size:
                return True
    return False
