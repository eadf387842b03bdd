"""The standard's Attention, as the kernel of that name.

The kernel lines the last query up with the last key. The standard lines the first query up with
the first new key, unless `nonpad_kv_seqlen` is given. Where the two differ, and for a window that
reaches ahead, the bounds become part of the mask.
"""

import math
from functools import partial
from typing import Any

from kernelry.engine.data.dtypes import bool_, float64
from kernelry.engine.data.spec import Attrs, Inputs
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.formats.onnx.importers.heads import after_past, by_heads, heads_joined
from kernelry.formats.onnx.registry import imports
from kernelry.ops.creation import astype, numbered
from kernelry.ops.elementwise import where
from kernelry.ops.layers import attention_scores
from kernelry.ops.layers.attention import ATTENTION, WIDEST_WINDOW, canonical_call
from kernelry.ops.manipulation import pad_along, reshape

_DOUBLE = 11
_CHOICES = {
    "is_causal": (0, 1),
    "qk_matmul_output_mode": range(4),
    # The softmax is in float32 at least, which is as exact as float16 and bfloat16.
    "softmax_precision": (1, 10, _DOUBLE, 16),
}


def attention(
    pads_mask: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    output_count: int,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> list[Tensor]:
    if min(left_window_size, right_window_size) < -1:
        raise ModelError("a window's size is below -1. Use a count of keys, or -1 for no bound.")
    if lengths is not None and past_key is not None:
        raise ModelError("it has both nonpad_kv_seqlen and a past. Give one of them.")
    dtype, is_flat = query.dtype, query.ndim == 3
    query = _with_heads("Q", query, "q_num_heads", q_num_heads, is_flat)
    key = _with_heads("K", key, "kv_num_heads", kv_num_heads, is_flat)
    value = _with_heads("V", value, "kv_num_heads", kv_num_heads, is_flat)
    queries, new = query.shape[2], key.shape[2]
    key, value = after_past(key, value, past_key, past_value)
    keys = key.shape[2]
    if mask is not None:
        mask = mask if mask.dtype.kind in "bf" else astype(mask, dtype)
        if pads_mask and mask.ndim and mask.shape[-1] < keys:
            hidden = False if mask.dtype == bool_ else -math.inf
            mask = pad_along(mask, mask.ndim - 1, 0, keys - mask.shape[-1], hidden)
    behind, ahead = left_window_size, 0 if is_causal else right_window_size
    if max(behind, ahead) >= 0 and (ahead > 0 or (lengths is None and queries != new)):
        first = keys - new if lengths is None else reshape(lengths, (-1, 1, 1, 1)) - queries
        mask = _bounded(mask, numbered((keys,)) - (numbered((queries, 1)) + first), behind, ahead)
        behind = ahead = -1
    inputs, attrs = canonical_call(
        astype(query, float64) if softmax_precision == _DOUBLE else query,
        *(key, value, mask, lengths),
        scale=scale,
        causal=ahead == 0,
        window=min(behind + 1, WIDEST_WINDOW),
        softcap=abs(softcap),
    )
    y = astype(dispatch(ATTENTION, inputs, attrs), dtype)
    results = [heads_joined(y) if is_flat else y, key, value]
    if output_count > len(results):
        results.append(astype(_stage(qk_matmul_output_mode, inputs, attrs), dtype))
    return results


def _with_heads(name: str, x: Tensor, attribute: str, heads: int | None, is_flat: bool) -> Tensor:
    if is_flat and heads is None:
        raise ModelError(f"inputs of rank 3 need the attribute {attribute}.")
    if is_flat and heads is not None:
        return by_heads(name, x, heads)
    if x.ndim != 4 or heads not in (None, x.shape[1]):
        raise ModelError(
            f"{name} is {x.shape}. Q, K and V must all have rank 3, or all be "
            f"[batch, {attribute}, length, depth]."
        )
    return x


def _bounded(mask: Tensor | None, distance: Tensor, behind: int, ahead: int) -> Tensor:
    """`distance` is how far each key lies after each query. A bound of -1 is none."""
    counts = distance >= -behind if ahead < 0 else distance <= ahead
    counts = counts & (distance >= -behind) if min(behind, ahead) >= 0 else counts
    if mask is None:
        return counts
    return counts & mask if mask.dtype == bool_ else where(counts, mask, -math.inf)


def _stage(mode: int, inputs: Inputs, attrs: Attrs) -> Tensor:
    """The scores once scaled (0), capped (1) or masked (2), or the weights (3)."""
    if mode == 3:
        return attention_scores.all_weights(inputs, attrs)
    if mode < 2:
        inputs = {name: inputs[name] for name in ("query", "key", "value")}
        attrs = {**attrs, "causal": False, "window": 0, "softcap": attrs["softcap"] * mode}
    return attention_scores.all_scores(inputs, attrs)


for _since in (23, 24):
    _importer: Any = partial(attention, _since >= 24)
    imports("Attention", since=_since, only=_CHOICES, max_outputs=4)(_importer)
