"""Between `[batch, length, heads * depth]` and attention's `[batch, heads, length, depth]`."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.ops.manipulation import concat, permute_dims, reshape


def by_heads(name: str, x: Tensor, heads: int) -> Tensor:
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise ModelError(
            f"{name} {x.shape} does not split into {heads} heads. "
            "It must be [batch, length, heads * depth]."
        )
    return heads_first(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)))


def heads_first(x: Tensor) -> Tensor:
    """From `[batch, length, heads, depth]`."""
    return permute_dims(x, (0, 2, 1, 3))


def heads_joined(y: Tensor) -> Tensor:
    batch, heads, length, depth = y.shape
    return reshape(permute_dims(y, (0, 2, 1, 3)), (batch, length, heads * depth))


def side_by_side(name: str, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
    """The query, the key and the value, from parts of the last axis."""
    if sum(widths) != x.shape[-1] or min(widths) < 0:
        raise ModelError(f"{name} {x.shape} does not split into widths of {list(widths)}.")
    return [x[..., start:stop] for start, stop in pairwise(accumulate(widths, initial=0))]


def after_past(
    key: Tensor, value: Tensor, past_key: Tensor | None, past_value: Tensor | None
) -> tuple[Tensor, Tensor]:
    if past_key is None and past_value is None:
        return key, value
    if past_key is None or past_value is None:
        raise ModelError("it has only one of past_key and past_value. Give both or neither.")
    if past_key.shape[2:] == past_value.shape[2:] == (0, 0):  # a session could not know the depth
        return key, value
    return concat([past_key, key], axis=2), concat([past_value, value], axis=2)
