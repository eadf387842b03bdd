"""Attention: the function and the kernel's declaration. `attention_scores` has its arithmetic."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dims import Dim
from kernelry.engine.data.dtypes import FLOATING, INTEGER, bool_, require_dtype
from kernelry.engine.data.spec import Attrs, Inputs, Shape, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, DTypeError, ShapeError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.names import NewName
from kernelry.engine.registry.ops import Decomposition, register_op
from kernelry.ops import arguments
from kernelry.ops.arguments import with_rank
from kernelry.ops.layers import attention_scores
from kernelry.ops.manipulation import broadcast_to, operand_as, result_as
from kernelry.ops.promotion import cast, promote, shared_dtype
from kernelry.ops.sample_data import Rng, values, with_one

ATTENTION = NewName("Attention")
WIDEST_WINDOW = 2**31 - 1
# The rows whose weights are 0: those left with no key, those that would be NaN, or none.
ZERO_ROWS = ("masked", "nan", "never")
_DEFAULTS: Attrs = {
    "scale": 1.0,
    "causal": False,
    "window": 0,
    "softcap": 0.0,
    "zero_rows": "masked",
}
_OPERANDS = ("query", "key", "value")


def attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    *,
    scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    """`softmax(scale * query @ key.mT + mask) @ value`, in memory linear in the length.

    The operands are `[..., heads, length, depth]`; keys and values may have fewer heads. `scale`
    is `1 / sqrt(depth)` by default. A boolean mask is true where a key counts; a float mask is
    added. Under `causal`, the last query lines up with the last key. A query that is left with
    no key gives zeros.
    """
    return attend(query, key, value, mask, scale=scale, causal=causal)


def attend(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    lengths: Tensor | None = None,
    sinks: Tensor | None = None,
    **attrs: Any,
) -> Tensor:
    """`attention`, with the kernel's other inputs and attributes."""
    query, key, value = operands = promote(ATTENTION, query, key, value, inexact=True)
    y = dispatch(ATTENTION, *canonical_call(query, key, value, mask, lengths, sinks, **attrs))
    rank = max(x.ndim for x in operands)
    return result_as(y, (*_batch_axes(operands), *y.shape[1:])[-rank:])


def canonical_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any = None,
    lengths: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    scale: float | None = None,
    **attrs: Any,
) -> tuple[Inputs, Attrs]:
    """The kernel's inputs and attributes for a call of `attend`."""
    op = ATTENTION
    given = dict(zip(_OPERANDS, promote(op, query, key, value), strict=True))
    for name, x in given.items():
        if x.ndim < 2:
            raise ShapeError(f"{op}: {name} is {x.shape}. Pass [..., heads, length, depth].")
    rank, batch = max(x.ndim for x in given.values()), _batch_axes(given.values())
    inputs = {name: _at_rank_4(x, batch, True) for name, x in given.items()}
    heads, queries, depth = inputs["query"].shape[1:]
    if mask is not None:
        mask = as_tensor(op, mask)
        _require_mask_dtype(mask.dtype)
        scores = (*batch, heads, queries, key.shape[-2])
        arguments.require_broadcasts_to(op, "mask", mask.shape, "the scores", scores[-rank:])
        mask = mask if mask.dtype == bool_ else cast(mask, inputs["query"].dtype)
        inputs["mask"] = _at_rank_4(mask, batch, math.prod(mask.shape[:-3]) != 1)
    inputs |= {name: x for name, x in (("lengths", lengths), ("sinks", sinks)) if x is not None}
    scale = 1 / math.sqrt(depth or 1) if scale is None else scale
    attrs = {**_DEFAULTS, **attrs, "scale": arguments.real_number(op, "scale", scale)}
    return inputs, attrs | {"causal": arguments.require_bool(op, "causal", attrs["causal"])}


def _batch_axes(operands: Iterable[Tensor]) -> Shape:
    named = zip(_OPERANDS, operands, strict=True)
    shapes = {f"the batch axes of {name}": x.shape[:-3] for name, x in named}
    return arguments.broadcast_shapes(ATTENTION, shapes)


def _at_rank_4(x: Tensor, batch: Shape, fills_batch: bool) -> Tensor:
    own = with_rank(x.shape[-3:], 3)
    if fills_batch and math.prod(x.shape[:-3]) != math.prod(batch):
        x = broadcast_to(x, (*batch, *own))
    return operand_as(x, (math.prod(x.shape[:-3]), *own))


def _require_mask_dtype(dtype: Any) -> None:
    if dtype.kind not in "bf":
        raise DTypeError(
            f"{ATTENTION}: mask is {dtype}. Pass booleans, as in mask != 0, that are true where a "
            "key counts, or floats to add to the scores."
        )


def _infer(inputs: Inputs, attrs: Attrs) -> Spec:
    op = ATTENTION
    _check_attrs(attrs)
    query, key, value = (inputs[name].shape for name in _OPERANDS)
    fit = len(query) == len(key) == len(value) == 4 and key[:3] == value[:3]
    fit = fit and (key[0], key[3]) == (query[0], query[3])
    if not (fit and (query[1] % key[1] if key[1] else query[1]) == 0):
        raise ShapeError(
            f"{op}: query {query}, key {key} and value {value} do not fit. Each is [batch, heads, "
            "length, depth]. Keys have the queries' depth and the values' length and heads, and "
            "their heads divide the queries'."
        )
    floats = {name: x for name, x in inputs.items() if name != "lengths"}
    if (mask := inputs.get("mask")) is not None:
        _require_mask_dtype(mask.dtype)
        arguments.require_broadcasts_to(op, "mask", mask.shape, "the scores", (*query[:3], key[2]))
        if mask.dtype == bool_:
            del floats["mask"]
    shapes = {"mask": mask and with_rank(mask.shape, 4), "lengths": query[:1], "sinks": query[1:2]}
    for name, shape in shapes.items():
        if name in inputs and inputs[name].shape != shape:
            raise ShapeError(f"{op}: {name} is {inputs[name].shape}. The kernel takes {shape}.")
    if "lengths" in inputs:
        require_dtype(f"{op}'s lengths", inputs["lengths"].dtype, INTEGER)
    return Spec((*query[:3], value[3]), shared_dtype(op, floats, FLOATING))


def _check_attrs(attrs: Attrs) -> None:
    op, window = ATTENTION, attrs["window"]
    arguments.require_float(op, "scale", attrs["scale"])
    arguments.require_float(op, "softcap", attrs["softcap"])
    arguments.require_bool(op, "causal", attrs["causal"])
    arguments.one_of(op, "zero_rows", attrs["zero_rows"], ZERO_ROWS)
    is_count = type(window) in (int, Dim) and 0 <= window <= WIDEST_WINDOW
    if not is_count or not 0 <= attrs["softcap"] < math.inf:
        raise ArgumentError(
            f"{op}: window is {window!r} and softcap {attrs['softcap']}. Pass a count of keys and "
            "a positive number, or 0 for none."
        )


def _samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    def operands(batch: int, heads: Shape, lengths: Shape, depths: Shape) -> dict[str, Any]:
        return {
            "query": values(rng, (batch, heads[0], lengths[0], depths[0])) / 3,
            "key": values(rng, (batch, heads[1], lengths[1], depths[0])) / 3,
            "value": values(rng, (batch, heads[1], lengths[1], depths[1])),
        }

    plain, grouped = (2, (3, 3), (9, 21), (8, 5)), (2, (4, 2), (5, 7), (16, 16))
    decoding, early = (2, (4, 1), (1, 19), (8, 8)), (1, (2, 2), (7, 4), (3, 4))
    for sizes in (plain, grouped, decoding, early, (1, (2, 2), (70, 131), (32, 32))):
        yield operands(*sizes), {"scale": 0.25}
        yield operands(*sizes), {"scale": 0.5, "causal": True}
    for lengths in ((0, 3), (3, 0)):
        yield operands(1, (2, 2), lengths, (4, 4)), {}
    yield operands(*plain) | {"mask": values(rng, (2, 1, 1, 21))}, {"zero_rows": "never"}
    yield operands(*grouped) | {"mask": values(rng, (1, 4, 5, 7))}, {"causal": True}
    counts = rng.random((2, 1, 9, 21)) < 0.7
    counts[1, 0, 2] = False
    for zero_rows in ZERO_ROWS:
        for mask in (counts, np.where(counts, 0, -np.inf).astype(np.float32)):
            yield operands(*plain) | {"mask": mask}, {"zero_rows": zero_rows}
    yield operands(*plain) | {"query": with_one(rng, (2, 3, 9, 8), np.nan)}, {}
    yield operands(*plain), {"causal": True, "window": 4}
    yield operands(*plain), {"softcap": 2.0, "window": 6}
    yield operands(*grouped) | {"sinks": values(rng, (4,))}, {"causal": True}
    for sizes, attrs in ((decoding, {}), (grouped, {"causal": True, "window": 3})):
        yield operands(*sizes) | {"lengths": np.array([6, 3], np.int32)}, attrs


register_op(
    ATTENTION,
    (*_OPERANDS, "mask?", "lengths?", "sinks?"),
    _DEFAULTS,
    infer=_infer,
    grad=attention_scores.gradients,
    decompositions=[
        Decomposition(
            attention_scores.by_parts,
            needs=("BatchMatMul", "Softmax", "Multiply", "Add", "Select", "Tanh"),
        )
    ],
    samples=_samples,
    doc="softmax(scale * query @ key.mT + mask) @ value, on [batch, heads, length, depth]; keys "
    "and values may have fewer heads. A boolean mask is true where a key counts. lengths [batch] "
    "says how many keys are filled. The last query lines up with the last filled key: causal hides "
    "the keys after a query, and window those that many or more before it. softcap bounds the "
    "scores by tanh before the mask. sinks [heads] is one more score, with no value. zero_rows "
    "gives zeros for the queries left with no key ('masked'), for those whose weights are NaN "
    "('nan'), or for none ('never').",
    layer=True,
)
