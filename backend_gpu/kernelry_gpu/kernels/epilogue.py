"""The arguments of `epilogue.cl`, with which products and depthwise convolutions end."""

from typing import Any

from kernelry.graph import ACTIVATIONS
from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.mapping import scalar, with_padding
from kernelry_gpu.kernels.table import Task
from kernelry_gpu.layout import View, round_up

_NUMBERS = {name: number for number, name in enumerate(ACTIVATIONS)}
# Every program with `epilogue.cl` needs these.
EPILOGUE_MACROS: dict[str, Any] = {f"BY_{name.upper()}": n for name, n in _NUMBERS.items()}


def epilogue_arguments(
    encoder: Encoder, task: Task, y: View, lanes: int, groups: int = 1
) -> tuple[Any, ...]:
    """`y` is the result, a whole block whose channels are split into `groups`."""
    given = {
        name: encoder.view(task.inputs[name])
        for name in ("bias", "prelu_weights", "residual")
        if name in task.inputs
    }
    if "residual" in given:
        given["residual"] = with_padding(encoder, given["residual"], y.block.padding)
    columns = y.shape[-1] // groups
    room = min(x.room for x in (y, *given.values())) if groups == 1 else columns
    whole_vectors = y.room % lanes == 0 and round_up(columns, lanes) <= room
    activation = _NUMBERS[task.attrs.get("activation", "linear")]
    options = ("bias" in given, "residual" in given, activation, whole_vectors)
    # Some drivers refuse null buffers, so the result stands in for absent ones, unread.
    blocks = [given.get(name, y).block for name in ("bias", "prelu_weights", "residual")]
    alpha = scalar(task.attrs.get("leakyrelu_alpha", 0), y.dtype)
    return y.block, *blocks, y.room, columns, options, alpha
