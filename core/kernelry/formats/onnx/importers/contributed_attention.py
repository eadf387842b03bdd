"""ONNX Runtime's Attention, which projects its input too, and its MultiHeadAttention.

Their padding masks hide no key outright. They add `mask_filter_value` to its score, so a query
whose keys are all padding still has weights.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelry.engine.data.dims import Length
from kernelry.engine.data.dtypes import float32
from kernelry.engine.data.spec import Attrs, Inputs
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.formats.onnx.importers.heads import (
    after_past,
    by_heads,
    heads_first,
    heads_joined,
    side_by_side,
)
from kernelry.formats.onnx.importers.operands import Ints, per_axis, wide
from kernelry.formats.onnx.registry import imports_microsoft
from kernelry.ops.arrangement import stack, unstack
from kernelry.ops.creation import asarray, astype, numbered
from kernelry.ops.elementwise import where
from kernelry.ops.layers import attention_scores
from kernelry.ops.layers.attention import ATTENTION, canonical_call
from kernelry.ops.manipulation import reshape
from kernelry.ops.matmul import fused_matmul

# What ONNX Runtime adds to the score of a key that comes after its query.
_LOWEST = float(np.finfo(np.float32).min)
_FLAG = (0, 1)


def _call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Sequence[Tensor | None],
    mask: Tensor | None,
    added: Tensor | None,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Inputs, Attrs, tuple[Tensor, Tensor]]:
    """The kernel's inputs and attributes, and the keys and values with their past."""
    queries, new = query.shape[2], key.shape[2]
    present = after_past(key, value, *past)
    keys, causal = present[0].shape[2], bool(unidirectional)
    if causal and queries != new and queries != 1:
        raise ModelError(
            f"unidirectional needs a new key for each query, but there are {new} for {queries}."
        )
    bias = None
    if mask is not None:
        counts = _unpadded(mask, query.shape[0], queries, keys)
        bias, query = where(counts, asarray(0, float32), mask_filter_value), wide(query)
    # Padding may then score as low as the keys ahead, which get weight if a query sees only that.
    if causal and (added is not None or (bias is not None and mask_filter_value <= _LOWEST)):
        is_ahead = numbered((keys,)) > numbered((queries, 1)) + (keys - queries)
        bias = where(is_ahead, _LOWEST, asarray(0, float32) if bias is None else bias)
        causal, query = False, wide(query)
    if added is not None:
        bias = added if bias is None else bias + added
    attrs: Attrs = {"scale": scale or None, "causal": causal, "zero_rows": "never"}
    return *canonical_call(query, *present, bias, **attrs), present


def _unpadded(mask: Tensor, batch: Length, queries: Length, keys: Length) -> Tensor:
    """Which keys are not padding, in a shape that broadcasts to the scores."""
    if mask.shape in ((batch, keys), (batch, queries, keys)):
        return reshape(mask > 0, (batch, 1, queries if mask.ndim == 3 else 1, keys))
    if mask.shape in ((batch, 1), (1, 1)):  # it treats all keys alike, and is ignored
        return asarray(True)
    if mask.shape not in ((batch,), (2 * batch,), (3 * batch + 2,)):
        raise ModelError(
            f"its mask is {mask.shape}. Use flags of shape {(batch, keys)} or "
            f"{(batch, queries, keys)}, {batch} ends, or those and then {batch} starts."
        )
    # The longest form goes on with offsets into packed sequences, which repeat the ends.
    bounds, places = reshape(mask, (mask.size, 1, 1, 1)), numbered((keys,))
    counts = places < bounds[:batch]
    return counts & (places >= bounds[batch:]) if mask.size == 2 * batch else counts


def _result(inputs: Inputs, attrs: Attrs, like: Tensor) -> Tensor:
    return astype(heads_joined(dispatch(ATTENTION, inputs, attrs)), like.dtype)


def _refuse_shared_buffer(**inputs: Tensor | None) -> None:
    if given := [name for name, x in inputs.items() if x is not None]:
        raise ModelError(
            f"the input {given[0]} is not supported. "
            "Export the model without a buffer that past and present share."
        )


@imports_microsoft(
    "Attention",
    only={"unidirectional": _FLAG, "do_rotary": (0,), "past_present_share_buffer": (0,)},
    max_outputs=2,
    like=_call,
)
def projected_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    output_count: int,
    num_heads: int,
    qkv_hidden_sizes: Ints = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,  # acts under do_rotary only
    past_present_share_buffer: int = 0,
    **attrs: Any,
) -> list[Tensor]:
    _refuse_shared_buffer(past_sequence_length=past_sequence_length)
    y, masks = fused_matmul(x, weights, bias), (mask, past, attention_bias)
    return attend_to_projection(y, qkv_hidden_sizes, num_heads, *masks, attrs, output_count)


def attend_to_projection(
    x: Tensor,
    widths: Ints,
    heads: int,
    mask: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    attrs: Attrs,
    output_count: int,
) -> list[Tensor]:
    """`x` has the queries, the keys and the values side by side."""
    if past is not None and (past.ndim != 5 or len(past) != 2):
        raise ModelError(f"past is {past.shape}, but must be [2, batch, heads, length, depth].")
    widths = per_axis("qkv_hidden_sizes", widths, 3, x.shape[-1] // 3)
    parts = side_by_side("the projected input", x, widths)
    query, key, value = (by_heads("a projection", part, heads) for part in parts)
    halves = (None, None) if past is None else unstack(past)
    inputs, settings, present = _call(query, key, value, halves, mask, attention_bias, **attrs)
    y = _result(inputs, settings, x)
    return [y] if output_count == 1 else [y, stack(present)]


@imports_microsoft("MultiHeadAttention", only={"unidirectional": _FLAG}, max_outputs=4, like=_call)
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    output_count: int,
    num_heads: int,
    **attrs: Any,
) -> list[Tensor]:
    _refuse_shared_buffer(
        past_sequence_length=past_sequence_length, cache_indirection=cache_indirection
    )
    operands = _unpacked(query, key, value, num_heads)
    if bias is not None:
        parts = side_by_side("bias", bias, [num_heads * x.shape[3] for x in operands])
        # Keys and values that come by heads are a cache, and have had their bias.
        for i in range(1 if key is not None and key.ndim == 4 else 3):
            operands[i] = operands[i] + reshape(parts[i], (num_heads, 1, operands[i].shape[3]))
    q, k, v = operands
    past = past_key, past_value
    inputs, settings, present = _call(q, k, v, past, mask, attention_bias, **attrs)
    results = [_result(inputs, settings, query), *present]
    if output_count > len(results):
        scores = attention_scores.all_scores(inputs, settings)
        results.append(astype(where(scores < _LOWEST, _LOWEST, scores), query.dtype))
    return results


def _unpacked(query: Tensor, key: Tensor | None, value: Tensor | None, heads: int) -> list[Tensor]:
    """The query, the key and the value, each `[batch, heads, length, depth]`."""
    if key is not None and value is not None:
        if key.ndim == value.ndim == 4 and key.shape[1] == heads:
            return [by_heads("query", query, heads), key, value]
        named = {"query": query, "key": key, "value": value}
        return [by_heads(name, x, heads) for name, x in named.items()]
    packed, count = (query, 3) if key is None else (key, 2)
    if value is not None or packed.ndim != 5 or packed.shape[2:4] != (heads, count):
        raise ModelError(
            f"without both a key and a value, the last one given must pack the rest, as "
            f"[batch, length, {heads}, {count}, depth]. It is {packed.shape}."
        )
    parts = [heads_first(part) for part in unstack(packed, axis=3)]
    return parts if key is None else [by_heads("query", query, heads), *parts]
