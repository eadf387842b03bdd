"""The masks of a spelling as the kernel's one mask, which is boolean or else added.

A `where` differs from both in two ways. With a finite fill, a query that is left with no key
weighs all keys alike, which a boolean mask does not. And it hides a NaN score, which a sum does
not; so it becomes a sum only if NaN in a query or a key is in the values too, and spoils the
result either way.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from kernelry.engine.data.dims import Length, has_dims
from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import Shape
from kernelry.engine.data.tensor import Tensor
from kernelry.graph.analysis.operands import small_constant
from kernelry.graph.ir import Graph, Value
from kernelry.graph.rewriting import Rewriter
from kernelry.graph.spellings.scores import Mask
from kernelry.graph.spellings.views import MOVES, View, view_of
from kernelry.ops.arguments import with_rank
from kernelry.ops.bitwise import logical_and, logical_not
from kernelry.ops.elementwise import where
from kernelry.ops.manipulation import broadcast_to, operand_as

# A fill this low is taken to be far below any score. The second also absorbs one in a sum.
_BELOW_SCORES, _ABSORBING = -1e9, -1e30
# Through these, a key is finite if their operands are, and a value is not if one of them is not.
_CARRIERS = (*MOVES, "BroadcastTo", "Slice", "Concat", "Add", "Sub", "Multiply", "Neg")
_MAX_CARRIERS = 64


@dataclass(frozen=True)
class Masking:
    # Each with a view that has the keys last, and that view's shape, of the rank of its frame.
    parts: Sequence[tuple[Mask, View, Shape]] = ()
    is_added: bool = False
    causal: bool = False

    def made(self, new: Rewriter, batch: Length, heads: Length, like: Value) -> Tensor | None:
        masks = [
            (mask, _by_heads(view.made(new[view.source], shape), mask.frame, batch, heads))
            for mask, view, shape in self.parts
        ]
        if masks and not self.is_added:
            return reduce(logical_and, [x if m.keeps else logical_not(x) for m, x in masks])
        total = None
        for mask, x in masks:
            if mask.fill is None:
                x = x if mask.factor == 1 else x * mask.factor
                total = x if total is None else total + x
            else:
                lowest = min(mask.fill * mask.factor, _ABSORBING)
                zero, fill = (new.constant(np.asarray(c), like.dtype) for c in (0, lowest))
                kept = zero if total is None else total
                total = where(x, kept, fill) if mask.keeps else where(x, fill, kept)
        return total


def masking_of(graph: Graph, masks: list[Mask], operands: Sequence[Value]) -> Masking | None:
    """`operands` are the sources of the queries, keys and values."""
    parts = [part for mask in masks if (part := _part(graph, mask))]
    if len(parts) < len(masks):
        return None
    fills = [mask.fill * mask.factor for mask in masks if mask.fill is not None]
    if not fills:
        return Masking(parts, is_added=True)
    if not all(fill <= (_BELOW_SCORES if len(masks) == 1 else _ABSORBING) for fill in fills):
        return None
    is_boolean = all(fill == -math.inf for fill in fills)
    if is_boolean or (len(masks) == 1 and _leaves_keys(masks[0])):
        # A later sum could turn the hidden score into NaN.
        if masks[-1].fill is not None and _is_causal(masks[-1]):
            rest = masking_of(graph, masks[:-1], operands)
            return rest and Masking(rest.parts, rest.is_added, causal=True)
        if len(fills) == len(masks):
            return Masking(parts)
    queries, keys, values = (_projected(graph, operand) for operand in operands)
    may_add = operands[0].dtype.itemsize > 2 and queries | keys <= values - {None}
    return Masking(parts, is_added=True) if may_add else None


def _part(graph: Graph, mask: Mask) -> tuple[Mask, View, Shape] | None:
    value = mask.value
    if (node := graph.producer(value)) and node.op == "BroadcastTo":
        value = node.inputs["x"]
    shape = with_rank(value.shape, len(mask.frame))
    if not mask.is_flipped:
        return mask, View.whole(value), shape
    view = view_of(graph, value, MOVES, shared=True).swapped(shape)
    return (mask, view, (*shape[:-2], shape[-1], shape[-2])) if view else None


def _by_heads(x: Tensor, frame: Shape, batch: Length, heads: Length) -> Tensor:
    """At rank 4. It is repeated only along batch axes that become one with an axis that varies."""
    lead, own, matrix = frame[:-2], x.shape[:-2], x.shape[-2:]
    if math.prod(own) == 1:
        return operand_as(x, (1, 1, *matrix))
    at = next((i for i in reversed(range(len(lead))) if math.prod(lead[i:]) == heads), None)
    if at is None:
        needed, split = lead, (batch, heads)
    else:
        halves = (slice(at), slice(at, None))
        outer, inner = (own[s] if math.prod(own[s]) == 1 else lead[s] for s in halves)
        needed, split = outer + inner, (math.prod(outer), math.prod(inner))
    return operand_as(x if own == needed else broadcast_to(x, needed + matrix), split + matrix)


def _kept(mask: Mask) -> Array | None:
    """Where a constant condition keeps the scores, with the keys last."""
    if (condition := small_constant(mask.value)) is None:
        return None
    kept: Array = np.atleast_2d(condition) == mask.keeps
    return kept.mT if mask.is_flipped else kept


def _leaves_keys(mask: Mask) -> bool:
    return (kept := _kept(mask)) is not None and bool(kept.any(-1).all())


def _is_causal(mask: Mask) -> bool:
    if (kept := _kept(mask)) is None or has_dims(mask.frame[-2:]):
        return False
    queries, keys = kept.shape[-2:]
    is_whole = with_rank(mask.value.shape, len(mask.frame))[-2:] == mask.frame[-2:]
    return is_whole and bool((kept == np.tri(queries, keys, keys - queries, bool)).all())


def _projected(graph: Graph, value: Value) -> set[Value | None]:
    """The inputs of the dense layers that `value` is made of, and None for any other data."""
    origins, seen = set[Value | None](), [value]
    for each in seen:
        node = graph.producer(each)
        if each.is_constant or not each.size or _is_of_positions(graph, each):
            continue
        if node and node.traits.kind == "product" and node.inputs.get("b", each).is_constant:
            origins.add(view_of(graph, node.inputs["a"], ("Reshape",), shared=True).source)
        elif node and node.op in _CARRIERS and len(seen) < _MAX_CARRIERS:
            seen += [operand for operand in node.operands() if operand not in seen]
        else:
            origins.add(None)
    return origins


def _is_of_positions(graph: Graph, value: Value) -> bool:
    """Whether it is looked up in a constant table, as the angles of rotary embeddings are."""
    node = graph.producer(value)
    return node is not None and node.op == "GatherV2" and node.inputs["x"].is_constant
