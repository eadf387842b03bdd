"""Attributes that hold weights, and the input that they apply to."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from kernelry.engine.data.conversion import borrow
from kernelry.engine.data.dtypes import Array, DType, float32
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.registry import imports
from kernelry.ops.creation import astype
from kernelry.ops.manipulation import reshape

DOMAIN = "ai.onnx.ml"
imports_ml = partial(imports, domain=DOMAIN)
constant = partial(borrow, "load")


def _vector(kinds: str, words: str, name: str, given: Any, *lengths: int) -> Array:
    """`given`, which must have one of the `lengths`, if there are any."""
    array = np.asarray(given).ravel()
    if array.size and array.dtype.kind not in kinds:
        raise ModelError(f"{name} must be a list of {words}.")
    if lengths and array.size not in lengths:
        needed = " or ".join(map(str, sorted(set(lengths))))
        raise ModelError(f"{name} has {array.size} entries, but needs {needed}.")
    return array


def integers(name: str, given: Any, *lengths: int) -> Array:
    return _vector("iu", "integers", name, given, *lengths).astype(np.int64, copy=False)


def reals(name: str, given: Any, *lengths: int, dtype: Any = np.float32) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        return _vector("fiu", "numbers", name, given, *lengths).astype(dtype, copy=False)


def texts(name: str, given: Any) -> Sequence[bytes]:
    if not isinstance(given, list | tuple):
        raise ModelError(f"{name} must be a list of strings.")
    return given


def matrix(name: str, given: Any, rows: int) -> Array:
    flat = reals(name, given)
    if rows < 1 or not flat.size or flat.size % rows:
        raise ModelError(f"{name} has {flat.size} entries, which do not make {rows} equal rows.")
    return flat.reshape(rows, -1)


def require_below(name: str, indices: Array, end: int) -> Array:
    if indices.size and not 0 <= indices.min() <= indices.max() < end:
        wrong = indices[(indices < 0) | (indices >= end)][0]
        raise ModelError(f"{name} holds {wrong}, which is not from 0 to {end - 1}.")
    return indices


def as_rows(x: Tensor, features: int | None = None, dtype: DType = float32) -> Tensor:
    """A vector is one row."""
    if x.ndim not in (1, 2) or features not in (None, x.shape[-1]):
        raise ModelError(f"its input has shape {x.shape}, not [rows, {features or 'features'}].")
    return astype(x if x.ndim == 2 else reshape(x, (1, x.shape[0])), dtype)
