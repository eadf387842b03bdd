"""Attention in plain ops, forwards and backwards, a block of queries at a time.

    scores = scale * query @ key.mT                 [batch, heads, queries, keys]
    scores = softcap * tanh(scores / softcap)       if softcap
    scores += mask, and -inf for each key that does not count
    weights = softmax(scores), with one more score from `sinks`, whose weight is dropped
    result = weights @ value

Query `i` stands at position `i + length - queries`, where `length` is that of its batch in
`lengths`, or else the number of keys. A key does not count if it is at or past `length`, after
that position under `causal`, or `window` or more places before it.
"""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

from kernelry.engine.data.dtypes import bool_, int64
from kernelry.engine.data.spec import Attrs, Inputs
from kernelry.engine.data.tensor import Tensor
from kernelry.ops import reduction
from kernelry.ops.bitwise import logical_and, logical_or
from kernelry.ops.creation import numbered, zeros
from kernelry.ops.elementwise import tanh, where
from kernelry.ops.manipulation import along, broadcast_to, concat, operand_as
from kernelry.ops.matmul import matmul, transposed_matmul
from kernelry.ops.normalization import softmax
from kernelry.ops.promotion import cast
from kernelry.ops.reduction import sum_to, widened

# More queries than the first go in blocks of the second, so that memory is linear in the keys.
_MOST_QUERIES, _BLOCK = 2048, 512


def by_parts(inputs: Inputs, attrs: Attrs) -> Tensor:
    query, value = inputs["query"], inputs["value"]
    shape = (*query.shape[:3], value.shape[3])
    if 0 in shape or not value.shape[2]:
        return zeros(shape, dtype=query.dtype)
    results = [
        block.blanked(block.by_heads(matmul(block.grouped(block.weights), block.value)))
        for block in _blocks(inputs, attrs)
    ]
    return cast(_joined(results), query.dtype)


def gradients(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    """The weights are computed again, since keeping them would take quadratic memory."""
    if not (dy.size and inputs["key"].shape[2]):
        return {}
    totals: dict[str, Tensor] = {}
    strips: dict[str, list[Tensor]] = {}
    for block in _blocks(inputs, attrs):
        for name, share in block.gradients(widened(block.own_rows(dy))).items():
            if name in ("query", "mask") and inputs[name].shape[2] != 1:
                strips.setdefault(name, []).append(share)
            else:
                totals[name] = totals[name] + share if name in totals else share
    shares = totals | {name: _joined(parts) for name, parts in strips.items()}
    return {name: cast(share, dy.dtype) for name, share in shares.items()}


def all_scores(inputs: Inputs, attrs: Attrs) -> Tensor:
    """What the softmax is taken of, for a caller that wants to see it."""
    return _joined([block.scores for block in _blocks(inputs, {**attrs, "zero_rows": "never"})])


def all_weights(inputs: Inputs, attrs: Attrs) -> Tensor:
    return _joined([block.blanked(block.weights) for block in _blocks(inputs, attrs)])


def _joined(strips: list[Tensor]) -> Tensor:
    return strips[0] if len(strips) == 1 else concat(strips, axis=2)


def _blocks(inputs: Inputs, attrs: Attrs) -> Iterator["_Block"]:
    wide = {name: widened(x) for name, x in inputs.items()}
    if "lengths" in wide:
        wide["lengths"] = operand_as(
            cast(wide["lengths"], int64), (inputs["lengths"].size, 1, 1, 1)
        )
        keys = wide["key"].shape[2]
        # What a cache holds past its length may be NaN, which a weight of 0 would not remove.
        is_filled = numbered((keys, 1)) < wide["lengths"]
        wide |= {name: where(is_filled, wide[name], 0) for name in ("key", "value")}
    queries = inputs["query"].shape[2]
    if queries <= _MOST_QUERIES:
        yield _Block(wide, attrs, 0, queries)
        return
    start = 0
    while start < queries:  # `range` would need the number behind a free length
        yield _Block(wide, attrs, start, min(start + _BLOCK, queries))
        start += _BLOCK


class _Block:
    """The weights of the queries from `start` to `stop`."""

    def __init__(self, inputs: Inputs, attrs: Attrs, start: int, stop: int) -> None:
        self._inputs, self._attrs, self._start, self._stop = inputs, attrs, start, stop
        self.query, self.key = self.own_rows(inputs["query"]), inputs["key"]
        self.value: Tensor = inputs["value"]
        scores = self.by_heads(
            transposed_matmul(self.grouped(self.query), self.key, transpose_b=True)
        )
        if softcap := attrs["softcap"]:
            self._capped = tanh(scores * (attrs["scale"] / softcap))
            scores = self._capped * softcap
        elif attrs["scale"] != 1:
            scores = scores * attrs["scale"]
        self._is_empty: Tensor | None = None
        self.scores = scores = self._masked(scores)
        if "sinks" in inputs:
            sinks = operand_as(inputs["sinks"], (scores.shape[1], 1, 1))
            both = softmax(concat([scores, broadcast_to(sinks, (*scores.shape[:3], 1))], axis=3))
            self.weights, self._sunk = (along(both, 3, s) for s in (slice(-1), slice(-1, None)))
        else:
            self.weights = softmax(scores)
        if attrs["zero_rows"] == "nan":
            self.weights = where(self.weights != self.weights, 0, self.weights)

    def own_rows(self, x: Tensor) -> Tensor:
        is_whole = x.shape[2] == 1 or x.shape[2] == self._stop - self._start
        return x if is_whole else along(x, 2, slice(self._start, self._stop))

    def grouped(self, x: Tensor) -> Tensor:
        """With the heads that share their keys as one, so that no key is copied."""
        batch, heads, rows, columns = x.shape
        groups = self.key.shape[1]
        return operand_as(x, (batch, groups, heads // groups * rows, columns))

    def by_heads(self, x: Tensor) -> Tensor:
        return operand_as(x, (*self.query.shape[:3], x.shape[3]))

    def blanked(self, x: Tensor) -> Tensor:
        return x if self._is_empty is None else where(self._is_empty, 0, x)

    def gradients(self, dy: Tensor) -> dict[str, Tensor]:
        dy, attrs = self.grouped(self.blanked(dy)), self._attrs
        d_weights = self.by_heads(transposed_matmul(dy, self.value, transpose_b=True))
        average = reduction.sum(d_weights * self.weights, axis=3, keepdims=True)
        d_scores = self.weights * (d_weights - average)
        shares = {"value": transposed_matmul(self.grouped(self.weights), dy, transpose_a=True)}
        if "sinks" in self._inputs:
            shares["sinks"] = -reduction.sum(self._sunk * average, axis=(0, 2, 3))
        if (mask := self._inputs.get("mask")) is not None and mask.dtype != bool_:
            rows = 1 if mask.shape[2] == 1 else d_scores.shape[2]
            shares["mask"] = sum_to(d_scores, (*mask.shape[:2], rows, mask.shape[3]))
        if attrs["softcap"]:
            d_scores = d_scores * (1 - self._capped * self._capped)
        d_scores = self.grouped(d_scores * attrs["scale"])
        shares["query"] = self.by_heads(matmul(d_scores, self.key))
        shares["key"] = transposed_matmul(d_scores, self.grouped(self.query), transpose_a=True)
        return shares

    def _masked(self, scores: Tensor) -> Tensor:
        """A row with no key is left unmasked, so that no NaN arises, and its result is blanked."""
        inputs, attrs = self._inputs, self._attrs
        conditions, bias = self._by_position(), None
        if "mask" in inputs and inputs["mask"].dtype == bool_:
            conditions.append(self.own_rows(inputs["mask"]))
        elif "mask" in inputs:
            bias = self.own_rows(inputs["mask"])
        counts = reduce(logical_and, conditions) if conditions else None
        starts_early = attrs["causal"] and inputs["query"].shape[2] > self.key.shape[2]
        may_be_empty = starts_early or "mask" in inputs or "lengths" in inputs
        if attrs["zero_rows"] == "masked" and may_be_empty:
            finite = [] if bias is None else [bias != -math.inf]
            remains = reduce(logical_and, finite if counts is None else [counts, *finite])
            self._is_empty = ~reduction.any(remains, axis=-1, keepdims=True)
            bias = None if bias is None else self.blanked(bias)
            counts = None if counts is None else logical_or(counts, self._is_empty)
        scores = scores if bias is None else scores + bias
        return scores if counts is None else where(counts, scores, -math.inf)

    def _by_position(self) -> list[Tensor]:
        inputs, attrs, keys = self._inputs, self._attrs, self.key.shape[2]
        if not (attrs["causal"] or attrs["window"] or "lengths" in inputs):
            return []
        places, queries = numbered((keys,)), inputs["query"].shape[2]
        if "lengths" in inputs and not (attrs["causal"] or attrs["window"]):
            return [places < inputs["lengths"]]
        rows = self._stop - self._start
        first = self._start - queries + (0 if "lengths" in inputs else keys)
        position = numbered((rows, 1)) + first
        position = position + inputs["lengths"] if "lengths" in inputs else position
        conditions = [places > position - attrs["window"]] if attrs["window"] else []
        if attrs["causal"]:
            return [*conditions, places <= position]
        return [*conditions, places < inputs["lengths"]] if "lengths" in inputs else conditions
