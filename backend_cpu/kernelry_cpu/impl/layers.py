"""GELU, the norms, attention and its cache."""

import math
from typing import Any

import numpy as np

import kernelry as kr
from kernelry_cpu.impl.backend import Array, implements, widened
from kernelry_cpu.impl.erf import erf

# The scores that attention holds at a time, if a query has no more.
_MOST_SCORES = 1 << 20


@implements("Gelu", replaceable=True)
def gelu(x: Array, approximate: bool) -> Any:
    wide = widened(x)
    if approximate:
        twice = 2 * math.sqrt(2 / math.pi) * wide * (1 + 0.044715 * wide * wide)
        gate = 1 / (1 + np.exp(-twice))
    else:
        gate = (erf(np.asarray(wide * math.sqrt(0.5))) + 1) * 0.5
    return (wide * gate).astype(x.dtype, copy=False)


@implements("LayerNorm", replaceable=True)
def layer_norm(x: Array, epsilon: float, scale: Any = 1, offset: Any = None) -> Any:
    wide = widened(x)
    y = rms_norm(wide - _mean(wide), epsilon, scale)
    return (y if offset is None else y + offset).astype(x.dtype, copy=False)


@implements("RMSNorm", replaceable=True)
def rms_norm(x: Array, epsilon: float, scale: Any = 1) -> Any:
    wide = widened(x)
    return (wide / np.sqrt(_mean(wide * wide) + epsilon) * scale).astype(x.dtype, copy=False)


def _mean(x: Array) -> Any:
    return x.sum(-1, keepdims=True) / x.shape[-1]  # `mean` warns of an empty row


@implements("Attention", replaceable=True)
def attention(
    query: Array, key: Array, value: Array, mask: Any = None, lengths: Any = None, **rest: Any
) -> Array:
    batch, heads, queries, _ = query.shape
    groups, keys = key.shape[1:3]
    y = np.zeros((batch, heads, queries, value.shape[3]), query.dtype)
    if mask is not None:
        mask = np.broadcast_to(mask, (batch, heads, queries, keys))
    step = max(16, _MOST_SCORES // max(1, heads * keys))
    for i in range(batch if y.size and keys else 0):
        length = keys if lengths is None else int(lengths[i])
        filled = slice(max(length, 0))
        own_keys, own_values = widened(key[i, :, filled]), widened(value[i, :, filled])
        for start in range(0, queries, step):
            rows = slice(start, start + step)
            own = widened(query[i, :, rows])
            count, shared = own.shape[1], heads // groups * own.shape[1]
            scores = own.reshape(groups, shared, own.shape[2]) @ own_keys.mT
            positions = np.arange(start, start + count)[:, None] + (length - queries)
            weights, is_zero = _weights(
                scores.reshape(heads, count, scores.shape[2]),
                positions,
                None if mask is None else mask[i, :, rows, filled],
                **rest,
            )
            mixed = weights.reshape(scores.shape) @ own_values
            y[i, :, rows] = np.where(is_zero, 0, mixed.reshape(heads, count, y.shape[3]))
    return y


@implements("UpdateCache", replaceable=True)
def update_cache(
    cache: Array,
    update: Array,
    axis: int,
    start: int,
    length: int,
    donated: bool,
    starts: Any = None,
) -> Array:
    old, new = np.moveaxis(cache, axis, -1), np.moveaxis(update, axis, -1)
    y = old.copy() if length < 0 else np.zeros((*old.shape[:-1], length), old.dtype)
    count, last = new.shape[-1], y.shape[-1] - new.shape[-1]
    for row, offset in [(..., 0)] if starts is None else enumerate(starts.tolist()):
        if not 0 <= (first := start + offset) <= last:
            raise kr.IndexingError(f"UpdateCache: start {first} is out of range. Use 0 to {last}.")
        kept = slice(min(first, old.shape[-1]))
        y[row][..., kept], y[row][..., first : first + count] = old[row][..., kept], new[row]
    return np.moveaxis(y, -1, axis)


def _weights(
    scores: Array,
    positions: Array,
    mask: Any,
    scale: float,
    causal: bool,
    window: int,
    softcap: float,
    zero_rows: str,
    sinks: Any = None,
) -> tuple[Array, Any]:
    """For `[heads, queries, keys]`; and the rows whose result is 0."""
    scores = np.tanh(scores * (scale / softcap)) * softcap if softcap else scores * scale
    places = np.arange(scores.shape[2])
    counts = places <= positions if causal else np.ones(places.shape, bool)
    if window:
        counts = counts & (places > positions - window)
    remains = counts
    if mask is not None and mask.dtype == bool:
        remains = counts = counts & mask
    elif mask is not None:
        scores, remains = scores + mask, counts & (mask != -np.inf)
    np.copyto(scores, -np.inf, where=~counts)
    sunk = -np.inf if sinks is None else sinks[:, None, None]
    top = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sunk)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True) + np.exp(sunk - top)
    weights /= total
    if zero_rows == "nan":
        np.copyto(weights, 0, where=np.isnan(total))
    return weights, zero_rows == "masked" and ~remains.any(-1, keepdims=True)
