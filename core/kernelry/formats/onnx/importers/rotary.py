"""Rotary embeddings: pairs of a head's channels, turned by angles that depend on the position.

    (a, b)  becomes  (a, b) * cos + (b, a) * (-sin, sin)

As one formula over a reversed view, it needs no step to split the pairs or to join them again.
"""

from kernelry.engine.data.dims import Length
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.importers.heads import by_heads, heads_joined
from kernelry.formats.onnx.registry import imports, imports_microsoft
from kernelry.ops.arrangement import flip
from kernelry.ops.creation import asarray, numbered
from kernelry.ops.indexing import take
from kernelry.ops.manipulation import concat, reshape

_FLAG = (0, 1)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`x` is [batch, heads, length, depth], and the others [batch or 1, length, pairs]."""
    pairs, depth = cos.shape[-1], x.shape[3]
    fits = cos.ndim == 3 and cos.shape == sin.shape and cos.shape[0] in (1, x.shape[0])
    if not fits or cos.shape[1] != x.shape[2] or 2 * pairs > depth:
        raise ModelError(
            f"cos {cos.shape} and sin {sin.shape} do not fit the heads {x.shape}. Each needs an "
            "angle for each position and each pair of channels."
        )
    split, own = ((pairs, 2), (pairs, 1)) if interleaved else ((2, pairs), (1, pairs))
    cos, sin = (reshape(y, (y.shape[0], 1, y.shape[1], *own)) for y in (cos, sin))
    signs = asarray([[-1, 1]] if interleaved else [[-1], [1]], x.dtype)
    y = reshape(x[..., : 2 * pairs], (*x.shape[:3], *split))
    y = y * cos + flip(y, axis=4 if interleaved else 3) * (sin * signs)
    y = reshape(y, (*x.shape[:3], 2 * pairs))
    return y if 2 * pairs == depth else concat([y, x[..., 2 * pairs :]], axis=3)


def angles_at(positions: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    if cos.ndim != 2 or cos.shape != sin.shape:
        raise ModelError(
            f"cos is {cos.shape} and sin {sin.shape}. Both must be [positions, pairs]."
        )
    return take(cos, positions, axis=0), take(sin, positions, axis=0)


def require_positions(count: Length, cos: Tensor) -> None:
    if count > cos.shape[0]:
        raise ModelError(
            f"{count} tokens are more than the model's context, which has {cos.shape[0]} "
            "positions. Shorten the text, or start again with an empty cache."
        )


@imports("RotaryEmbedding", since=23, only={"interleaved": _FLAG})
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = x if x.ndim == 4 else by_heads("the input", x, num_heads)
    cos, sin = (cos, sin) if positions is None else angles_at(positions, cos, sin)
    if (width := rotary_embedding_dim or heads.shape[3]) != 2 * cos.shape[-1]:
        raise ModelError(f"cos is {cos.shape}, but {width} channels need half as many angles.")
    y = rotated(heads, cos, sin, interleaved)
    return y if x.ndim == 4 else heads_joined(y)


@imports_microsoft(
    "RotaryEmbedding", only={"interleaved": _FLAG, "is_packed_batching": (0,), "scale": (1.0,)}
)
def contributed_rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """One position, in a vector, is that of the first token."""
    if x.ndim not in (3, 4) or cos.ndim != 2 or not cos.shape[1]:
        raise ModelError(f"its input is {x.shape} and cos {cos.shape}. Use ranks 3 or 4, and 2.")
    require_positions(x.shape[-2], cos)
    if positions.ndim < 2 and positions.size == 1:
        positions = positions + numbered((1, x.shape[-2]))
    if rotary_embedding_dim:  # the tables may be as wide as for whole heads
        cos, sin = (y[:, : rotary_embedding_dim // 2] for y in (cos, sin))
    return rotary_embedding(
        *(x, cos, sin, positions),
        interleaved=interleaved,
        num_heads=num_heads or x.shape[-1] // (2 * cos.shape[1]),
        rotary_embedding_dim=rotary_embedding_dim,
    )
