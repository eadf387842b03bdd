"""Preparing features, and ZipMap."""

import math
from typing import Any

import numpy as np

from kernelry.engine.data.dtypes import float32, float64, int64
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.ml.attributes import (
    as_rows,
    constant,
    imports_ml,
    integers,
    reals,
)
from kernelry.formats.onnx.ml.scores import Classes
from kernelry.ops import reduction
from kernelry.ops.creation import astype
from kernelry.ops.elementwise import sqrt, where
from kernelry.ops.indexing import take
from kernelry.ops.manipulation import concat, pad_along, reshape
from kernelry.ops.rounding import isnan
from kernelry.ops.sorting import searchsorted

_NORMS = {
    "MAX": lambda x: reduction.max(x, axis=-1, keepdims=True),
    "L1": lambda x: reduction.sum(abs(x), axis=-1, keepdims=True),
    "L2": lambda x: sqrt(reduction.sum(x * x, axis=-1, keepdims=True)),
}


def _per_feature(name: str, given: Any, x: Tensor) -> Tensor:
    if len(given) == 1:
        return constant(np.asarray(given[0], x.dtype))
    if (len(given),) != x.shape[-1:]:
        raise ModelError(f"{name} has {len(given)} entries, but its input has shape {x.shape}.")
    return constant(np.asarray(given, x.dtype))


@imports_ml("Scaler")
def scaler(x: Tensor, *, offset: Any = (0,), scale: Any = (1,)) -> Tensor:
    x = x if x.dtype == float64 else astype(x, float32)
    return astype(
        (x - _per_feature("offset", offset, x)) * _per_feature("scale", scale, x), float32
    )


@imports_ml("Normalizer", only={"norm": _NORMS})
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    x = astype(x, float32)
    size = _NORMS[norm](x)
    return x / where(size == 0, 1, size)


@imports_ml("Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return astype((x if x.dtype.kind == "f" else astype(x, float64)) > threshold, x.dtype)


@imports_ml("Imputer")
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Any = (),
    imputed_value_int64s: Any = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    if x.dtype.kind != "f":
        fill = _per_feature("imputed_value_int64s", imputed_value_int64s, x)
        return where(astype(x, int64) == replaced_value_int64, fill, x)
    missing = isnan(x) if math.isnan(replaced_value_float) else x == replaced_value_float
    return where(missing, _per_feature("imputed_value_floats", imputed_value_floats, x), x)


@imports_ml("ArrayFeatureExtractor")
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    y = take(x, reshape(indices, (indices.size,)), axis=-1)
    return reshape(y, (1, indices.size)) if x.ndim == 1 else y


@imports_ml("FeatureVectorizer")
def feature_vectorizer(*inputs: Tensor, inputdimensions: Any) -> Tensor:
    """Each input is cut, or filled with zeros, to its width."""
    widths = integers("inputdimensions", inputdimensions, len(inputs)).tolist()
    parts = []
    for x, width in zip(inputs, widths, strict=True):
        part = as_rows(reshape(x, (x.shape[0], math.prod(x.shape[1:]))) if x.ndim > 2 else x)
        parts.append(pad_along(part[:, :width], 1, 0, max(0, width - part.shape[1])))
    return concat(parts, axis=1)


@imports_ml("OneHotEncoder")
def one_hot_encoder(x: Tensor, *, cats_int64s: Any, zeros: int = 1) -> Tensor:
    hits = astype(x, int64)[..., None] == integers("cats_int64s", cats_int64s)
    if not zeros and not reduction.all(reduction.any(hits, axis=-1)).numpy():
        raise ModelError(
            "its input holds a category that it does not know. Pass only known ones, or export "
            "it with zeros=1, which is handle_unknown='ignore' in scikit-learn."
        )
    return astype(hits, float32)


@imports_ml("LabelEncoder", since=2)
class LabelEncoder:
    """Values that are strings are given by their positions, and the default comes last."""

    def __init__(
        self,
        *,
        keys_int64s: Any = None,
        keys_floats: Any = None,
        keys_tensor: Any = None,
        values_int64s: Any = None,
        values_floats: Any = None,
        values_strings: Any = None,
        values_tensor: Any = None,
        default_int64: int = -1,
        default_float: float = -0.0,
        default_string: str = "",
        default_tensor: Any = None,
    ) -> None:
        keys = _only("keys", keys_int64s, keys_floats, keys_tensor)
        values = _only("values", values_int64s, values_floats, values_strings, values_tensor)
        if isinstance(keys, list):
            raise ModelError("its keys have the unsupported type string. Encode them beforehand.")
        reals("keys", keys, len(values))
        default: Any
        if isinstance(values, list):
            values, default = np.arange(len(values)), len(values)
        elif default_tensor is not None:
            reals("default_tensor", default := default_tensor, 1)
        else:
            default = default_float if values.dtype.kind == "f" else default_int64
        # Of equal keys the last counts. NaN sorts last.
        distinct, places = np.unique(keys.ravel()[::-1], return_index=True)
        self._keys = constant(distinct)
        table = values.ravel()[::-1][places]
        self._values = constant(np.append(table, np.asarray(default, table.dtype)))

    def __call__(self, x: Tensor) -> Tensor:
        count = self._keys.size
        place = searchsorted(self._keys, x)
        key = take(self._keys, where(place < count, place, 0), axis=0)
        found = (key == x) | (isnan(key) & isnan(x))
        return take(self._values, where(found, place, count), axis=0)


def _only(name: str, *forms: Any) -> Any:
    given = [form for form in forms if form is not None]
    if len(given) != 1 or not isinstance(given[0], np.ndarray | list) or not len(given[0]):
        raise ModelError(f"it needs exactly one list of {name}.")
    return given[0]


@imports_ml("ZipMap")
class ZipMap:
    """In the graph it stays a matrix. `labels` makes dicts of that."""

    def __init__(self, *, classlabels_int64s: Any = (), classlabels_strings: Any = ()) -> None:
        self._count = Classes(classlabels_int64s, classlabels_strings).count

    def __call__(self, x: Tensor) -> Tensor:
        return as_rows(x, self._count)
