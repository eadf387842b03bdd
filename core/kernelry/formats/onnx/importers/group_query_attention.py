"""ONNX Runtime's GroupQueryAttention: rotation, a cache's update and attention, in one node.

How much of the cache is filled is data: `seqlens_k + 1` tokens for each of the batch, with the new
ones. The exception is a first prompt, whose length is `total`. It starts at the cache's first
entry, and its shorter rows are padded on the right. Under `sliding_window_cache`, a cache that is
full grows like any other, where ONNX Runtime would drop its oldest entries.
"""

from kernelry.engine.data.dims import Dim, Length
from kernelry.engine.data.dtypes import int64
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.formats.onnx.importers.heads import by_heads, heads_joined, side_by_side
from kernelry.formats.onnx.importers.operands import ints
from kernelry.formats.onnx.importers.rotary import angles_at, require_positions, rotated
from kernelry.formats.onnx.registry import imports_microsoft
from kernelry.ops.creation import astype, numbered, zeros
from kernelry.ops.elementwise import minimum, where
from kernelry.ops.layers.attention import ATTENTION, WIDEST_WINDOW, canonical_call
from kernelry.ops.layers.cache import update_cache, with_length
from kernelry.ops.layers.norms import rms_norm
from kernelry.ops.manipulation import pad_along, reshape

_FLAG = (0, 1)
_CHOICES = {
    **dict.fromkeys(("causal", "do_rotary", "rotary_interleaved", "sliding_window_cache"), _FLAG),
    **dict.fromkeys(("qk_output", "kv_cache_bit_width"), (0,)),
    **dict.fromkeys(("k_quant_type", "v_quant_type"), ("NONE",)),
}


@imports_microsoft("GroupQueryAttention", only=_CHOICES, max_outputs=3)
def group_query_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    total_sequence_length: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    kv_cache_bit_width: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> list[Tensor]:
    if k_scale is not None or v_scale is not None:
        raise ModelError("a quantized cache is not supported. Export the model with one of floats.")
    q, k, v = _split(query, key, value, num_heads, kv_num_heads)
    batch, _, queries, _ = q.shape
    lengths, total = _lengths(seqlens_k, total_sequence_length, batch, queries)
    # A layer that shares another's cache has no keys of its own.
    starts = None if queries == total and k.shape[2] else lengths - queries
    if q_norm_weight is not None:
        q = rms_norm(q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
    if k_norm_weight is not None:
        k = rms_norm(k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs the inputs cos_cache and sin_cache.")
        require_positions(total, cos)
        angles = angles_at(_positions(position_ids, starts, queries), cos, sin)
        q, k = (rotated(x, *angles, rotary_interleaved) if x.shape[2] else x for x in (q, k))
    present = [_updated(past, x, starts, total) for past, x in ((past_key, k), (past_value, v))]
    keys, values = (k, v) if starts is None else present
    mask = None if attention_bias is None else _for_keys(attention_bias, keys.shape[2])
    window = min(max(local_window_size, 0), WIDEST_WINDOW)
    if starts is None:
        ends, places = reshape(lengths, (batch, 1, 1, 1)), numbered((queries,))
        is_token = places < ends
        if batch > 1 and window:  # padding has the window of the last token
            is_token = is_token & (places >= minimum(numbered((queries, 1)) + 1, ends) - window)
            window = 0
        mask = is_token if mask is None else where(is_token, mask, float("-inf"))
    if head_sink is None and smooth_softmax == 1:
        head_sink = zeros(num_heads, dtype=q.dtype)
    call = canonical_call(
        *(q, keys, values, mask, None if starts is None else lengths, head_sink),
        scale=scale or None,
        causal=bool(causal),
        window=window,
        softcap=max(softcap, 0.0),
    )
    return [heads_joined(dispatch(ATTENTION, *call)), *present]


def _split(
    query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, kv_heads: int
) -> list[Tensor]:
    counts = heads, kv_heads, kv_heads
    if key is None and value is None:
        depth = by_heads("the packed query", query, sum(counts)).shape[3]
        query, key, value = side_by_side("the packed query", query, [n * depth for n in counts])
    if key is None or value is None:
        raise ModelError("it has only one of key and value. Give both, or pack them in the query.")
    parts = [*map(by_heads, ("query", "key", "value"), (query, key, value), counts)]
    if key.shape[1] not in (0, query.shape[1]):
        raise ModelError(f"it has {key.shape[1]} new keys for {query.shape[1]} queries.")
    return parts


def _lengths(
    last: Tensor | None, total: Tensor | None, batch: Length, queries: Length
) -> tuple[Tensor, Length]:
    if last is None or total is None or last.size != batch or total.size != 1:
        raise ModelError(
            f"it needs seqlens_k, with {batch} entries, and total_sequence_length, with one."
        )
    if (count := ints(total)[0]) < queries:
        raise ModelError(
            f"total_sequence_length is {count}, but there are {queries} new tokens. "
            "The attention mask must cover the past tokens and the new ones."
        )
    return astype(reshape(last, (batch,)), int64) + 1, count


def _positions(given: Tensor | None, starts: Tensor | None, queries: Length) -> Tensor:
    steps = numbered((1, queries))
    if given is None:
        return steps if starts is None else steps + starts[:, None]
    # Of a first prompt's, ONNX Runtime reads only the first.
    return reshape(given, -1)[:1] + steps if starts is None else given


def _updated(past: Tensor | None, new: Tensor, starts: Tensor | None, total: Length) -> Tensor:
    # A file may leave the depth of its cache free, so an empty one need not have the right one.
    if past is None or not past.size:
        if starts is None:
            return new
        raise ModelError(
            f"total_sequence_length is {total}, but there are {new.shape[2]} new tokens and no "
            "past. Pass the cache of the earlier tokens, or an attention mask for the new alone."
        )
    if past.ndim != 4 or with_length(past.shape, 2, new.shape[2]) != new.shape:
        raise ModelError(
            f"its past is {past.shape}, which does not fit new entries of {new.shape}."
        )
    if past.shape[2] + new.shape[2] < total:
        raise ModelError(
            f"total_sequence_length is {total}, but there are {new.shape[2]} new tokens and only "
            f"{past.shape[2]} in the past. The attention mask must cover just those."
        )
    if not new.shape[2]:
        return past
    return update_cache(past, new, starts, axis=2, length=Dim.max(total, past.shape[2]))


def _for_keys(bias: Tensor, keys: Length) -> Tensor:
    """The cache may have room for more keys than the bias covers."""
    if (missing := keys - bias.shape[-1]) > 0:
        return pad_along(bias, bias.ndim - 1, 0, missing)
    return bias[..., :keys]
