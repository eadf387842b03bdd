"""ONNX Runtime's normalizations, and their fusions with the sums before them."""

from kernelry.engine.data.dtypes import int32
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.importers.normalization import (
    STASH,
    layer_normalization,
    rms_normalization,
    statistics,
)
from kernelry.formats.onnx.registry import imports, imports_microsoft
from kernelry.ops import reduction
from kernelry.ops.creation import astype, zeros
from kernelry.ops.indexing import take
from kernelry.ops.layers.norms import layer_norm


@imports("SimplifiedLayerNormalization", only=STASH, max_outputs=2)
def simplified_layer_normalization(
    x: Tensor,
    scale: Tensor,
    *,
    output_count: int,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    y = rms_normalization(x, scale, axis=axis, epsilon=epsilon)
    return [y] if output_count == 1 else [y, statistics(x, axis, epsilon, centers=False)[1]]


def _summed(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    """The bias comes first, so that it fuses with the product that made `x`."""
    return (x if bias is None else x + bias) + skip


@imports_microsoft("SkipLayerNormalization", max_outputs=4)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    output_count: int,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = _summed(x, skip, bias)
    results = layer_normalization(total, scale, offset, output_count=output_count, epsilon=epsilon)
    return results if output_count == 1 else [*results, total]


@imports_microsoft("SkipSimplifiedLayerNormalization", max_outputs=4)
def skip_rms_normalization(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    output_count: int,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = _summed(x, skip, bias)
    y = rms_normalization(total, scale, epsilon=epsilon)
    return [y] if output_count == 1 else [y, *statistics(total, -1, epsilon, centers=False), total]


@imports_microsoft("EmbedLayerNormalization", only={"mask_index_type": (0, 1)}, max_outputs=3)
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None = None,
    words: Tensor | None = None,
    positions: Tensor | None = None,
    segments: Tensor | None = None,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # tells shape inference whether the second output is wanted
) -> list[Tensor]:
    """The second output counts the tokens that are not padding, or is 0 without a mask."""
    batch, length = ids.shape
    if words is None or positions is None:
        raise ModelError("it lacks the embedding of words or that of positions. Give both.")
    if (segment_ids is None) != (segments is None):
        raise ModelError("it has only one of segment_ids and their embedding. Give both or none.")
    if position_ids is None and length > positions.shape[0]:
        raise ModelError(f"it has {positions.shape[0]} positions, too few for {length} tokens.")
    placed = positions[:length] if position_ids is None else take(positions, position_ids, axis=0)
    total = take(words, ids, axis=0) + placed
    if segment_ids is not None:
        total = total + take(segments, segment_ids, axis=0)
    counts = zeros(batch) if mask is None else reduction.sum(mask == 1, axis=1)
    return [layer_norm(total, scale, offset, epsilon=epsilon), astype(counts, int32), total]
