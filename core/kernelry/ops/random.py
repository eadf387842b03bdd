"""Random numbers as pure functions of a key."""

import math
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dtypes import FLOATING, INTEGER, DType
from kernelry.engine.data.spec import Attrs, Inputs, Shape, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, DTypeError, ShapeError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.ops import register_op
from kernelry.ops.arguments import (
    checked_shape,
    normalize_axis,
    require_broadcasts_to,
    require_canonical,
)
from kernelry.ops.elementwise import clip, less, log, where
from kernelry.ops.indexing import take
from kernelry.ops.log_sum_exp import held_maximum
from kernelry.ops.promotion import cast, promote, shared_dtype
from kernelry.ops.reduction import argmax, sum_to, widened
from kernelry.ops.sample_data import Rng, values

_KEY = Spec((4,), dtypes.uint32)


def key(seed: int) -> Tensor:
    """The key for an integer seed: a tensor of four uint32, which hold the seed's 128 bits."""
    if isinstance(seed, Tensor) and seed.ndim == 0 and seed.dtype in INTEGER:
        seed = int(seed)
    if not isinstance(seed, numbers.Integral) or not -(2**127) <= int(seed) < 2**128:
        raise ArgumentError(f"random.key: seed is {seed!r}. Use an int of at most 128 bits.")
    words = [(int(seed) >> shift) & 0xFFFFFFFF for shift in range(0, 128, 32)]
    return as_tensor("random.key", words, _KEY.dtype)


def split(key: Any, n: int = 2) -> Tensor:
    """`n` independent keys, as the rows of a tensor: `key, other = kr.random.split(key)`."""
    return _draw("RandomSplit", key, {}, count=_count("RandomSplit", n))


def uniform(
    key: Any, shape: Any = (), dtype: Any = None, minval: Any = 0.0, maxval: Any = 1.0
) -> Tensor:
    """Floats from `minval` up to but excluding `maxval`, which broadcast to `shape`."""
    op = "RandomUniform"
    dtype = _dtype(op, dtype, dtypes.float32)
    given = {"minval": minval, "maxval": maxval}
    bounds = {name: cast(as_tensor(op, x, dtype), dtype) for name, x in given.items()}
    return _draw(op, key, bounds, shape=checked_shape(op, shape))


def normal(key: Any, shape: Any = (), dtype: Any = None) -> Tensor:
    """Floats from the normal distribution with mean 0 and variance 1."""
    op = "RandomStandardNormal"
    dtype = _dtype(op, dtype, dtypes.float32)
    return _draw(op, key, {}, shape=checked_shape(op, shape), dtype=dtype)


def bernoulli(key: Any, p: Any = 0.5, shape: Any = None) -> Tensor:
    """Booleans that are true with probability `p`, which broadcasts to `shape`, if given."""
    (p,) = promote("random.bernoulli", p, inexact=True)
    shape = p.shape if shape is None else checked_shape("random.bernoulli", shape)
    require_broadcasts_to("random.bernoulli", "p", p.shape, "shape", shape)
    return less(uniform(key, shape, np.result_type(p.dtype, dtypes.float32)), p)


def categorical(key: Any, logits: Any, axis: int = -1) -> Tensor:
    """For each line of `logits` along `axis`, an index with the probabilities `softmax(logits)`."""
    op = "random.categorical"
    (logits,) = promote(op, logits, inexact=True)
    dtypes.require_dtype(op, logits.dtype, FLOATING)
    axis, logits = normalize_axis(op, axis, logits.ndim), widened(logits)
    if not logits.shape[axis]:
        raise ShapeError(f"{op}: logits {logits.shape} has no class to choose along axis {axis}.")
    # Gumbel noise, kept finite so that no class ties with one of probability 0.
    unit = clip(uniform(key, logits.shape, logits.dtype), float(np.finfo(logits.dtype).tiny))
    # Large logits would swallow the noise, and infinite ones share the choice.
    top = held_maximum(logits, axis)
    return argmax(where(logits == top, 0, logits - top) - log(-log(unit)), axis=axis)


def randint(key: Any, shape: Any, minval: int, maxval: int, dtype: Any = None) -> Tensor:
    """Integers from `minval` up to but excluding `maxval`, all equally likely."""
    op = "RandomUniformInt"
    attrs = {"minval": _integer(op, "minval", minval), "maxval": _integer(op, "maxval", maxval)}
    dtype = _dtype(op, dtype, dtypes.int64)
    return _draw(op, key, {}, shape=checked_shape(op, shape), dtype=dtype, **attrs)


def permutation(key: Any, x: Any, axis: int = 0) -> Tensor:
    """`x` shuffled along `axis`. An int stands for the integers from 0 up to it."""
    op = "RandomPermutation"
    if isinstance(x, numbers.Integral):
        return _draw(op, key, {}, count=_count(op, x))
    x = as_tensor(op, x)
    axis = normalize_axis(op, axis, x.ndim)
    return take(x, _draw(op, key, {}, count=x.shape[axis]), axis=axis)


def _draw(op: str, key: Any, inputs: Inputs, **attrs: Any) -> Tensor:
    return dispatch(op, {"key": as_tensor(op, key), **inputs}, attrs)


def _dtype(op: str, given: Any, default: DType) -> DType:
    return default if given is None else dtypes.as_dtype(op, given)


def _integer(op: str, name: str, given: Any) -> int:
    if not isinstance(given, numbers.Integral):
        raise ArgumentError(f"{op}: {name} is {given!r}. Use an int.")
    return int(given)


def _count(op: str, given: Any) -> int:
    if not isinstance(given, numbers.Integral) or int(given) < 0:
        raise ArgumentError(f"{op}: the count is {given!r}. Use an int of 0 or more.")
    return int(given)


def _checked_shape(op: str, inputs: Inputs, attrs: Attrs) -> Shape:
    """For shape rules: check the key, and return the shape or the count that is asked for."""
    if inputs["key"] != _KEY:
        raise (DTypeError if inputs["key"].dtype != _KEY.dtype else ShapeError)(
            f"{op}: the key is {inputs['key']}, not {_KEY}. "
            "Use kr.random.key(seed), or one row of kr.random.split(key)."
        )
    if "count" in attrs:
        require_canonical(op, "count", attrs["count"], _count(op, attrs["count"]))
        return (attrs["count"],)
    require_canonical(op, "shape", attrs["shape"], checked_shape(op, attrs["shape"]))
    return tuple(attrs["shape"])


def _infer_split(inputs: Inputs, attrs: Attrs) -> Spec:
    return Spec(_checked_shape("RandomSplit", inputs, attrs) + _KEY.shape, _KEY.dtype)


def _infer_permutation(inputs: Inputs, attrs: Attrs) -> Spec:
    return Spec(_checked_shape("RandomPermutation", inputs, attrs), dtypes.int64)


def _infer_uniform(inputs: Inputs, attrs: Attrs) -> Spec:
    op = "RandomUniform"
    shape = _checked_shape(op, inputs, attrs)
    bounds = {name: inputs[name] for name in ("minval", "maxval")}
    for name, bound in bounds.items():
        require_broadcasts_to(op, name, bound.shape, "shape", shape)
    return Spec(shape, shared_dtype(op, bounds, FLOATING))


def _infer_normal(inputs: Inputs, attrs: Attrs) -> Spec:
    dtypes.require_dtype("RandomStandardNormal", attrs["dtype"], FLOATING)
    return Spec(_checked_shape("RandomStandardNormal", inputs, attrs), attrs["dtype"])


def _infer_randint(inputs: Inputs, attrs: Attrs) -> Spec:
    op, dtype = "RandomUniformInt", attrs["dtype"]
    dtypes.require_dtype(op, dtype, INTEGER)
    for name in ("minval", "maxval"):
        require_canonical(op, name, attrs[name], _integer(op, name, attrs[name]))
    limits = np.iinfo(dtype)
    if not limits.min <= attrs["minval"] < attrs["maxval"] <= limits.max + 1:
        raise ArgumentError(
            f"{op}: minval is {attrs['minval']} and maxval {attrs['maxval']}. For {dtype}, use "
            f"{limits.min} <= minval < maxval <= {limits.max + 1}."
        )
    return Spec(_checked_shape(op, inputs, attrs), dtype)


def _uniform_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    upper = dy * uniform(inputs["key"], dy.shape, dy.dtype)
    return {
        "minval": sum_to(dy - upper, inputs["minval"].shape),
        "maxval": sum_to(upper, inputs["maxval"].shape),
    }


def _sample_key(rng: Rng) -> dict[str, Any]:
    return {"key": rng.integers(2**32, size=_KEY.shape, dtype=_KEY.dtype)}


def _keyed(*cases: Attrs) -> Any:
    return lambda rng: ((_sample_key(rng), attrs) for attrs in cases)


def _uniform_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for shape, own in (((), ()), ((1003,), ()), ((3, 5), (3, 1)), ((0, 2), (2,))):
        for dtype in (dtypes.float32, dtypes.float64):
            low = values(rng, own, dtype)
            bounds = {"minval": low, "maxval": np.asarray(low + math.pi, dtype)}
            yield _sample_key(rng) | bounds, {"shape": shape}


register_op(
    "RandomSplit",
    ("key",),
    {"count": 2},
    infer=_infer_split,
    samples=_keyed({}, {"count": 0}, {"count": 7}),
    doc="count new keys.",
)
register_op(
    "RandomPermutation",
    ("key",),
    {"count": 0},
    infer=_infer_permutation,
    samples=_keyed({}, {"count": 1}, {"count": 1003}),
    doc="The integers below count, in random order.",
)
register_op(
    "RandomUniform",
    ("key", "minval", "maxval"),
    {"shape": ()},
    infer=_infer_uniform,
    grad=_uniform_grad,
    samples=_uniform_samples,
    doc="Uniform floats from minval up to but excluding maxval.",
)
register_op(
    "RandomStandardNormal",
    ("key",),
    {"shape": (), "dtype": dtypes.float32},
    infer=_infer_normal,
    samples=_keyed({}, {"shape": (0, 2)}, *({"shape": (3, 67), "dtype": t} for t in FLOATING)),
    doc="Normal floats with mean 0 and variance 1.",
)
register_op(
    "RandomUniformInt",
    ("key",),
    {"shape": (), "dtype": dtypes.int64, "minval": 0, "maxval": 2},
    infer=_infer_randint,
    samples=_keyed({}, {"shape": (0,)}, {"shape": (3, 67), "dtype": dtypes.int8, "minval": -9}),
    doc="Uniform integers from minval up to but excluding maxval.",
)
