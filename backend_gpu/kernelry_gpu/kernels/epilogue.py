"""The macros and arguments of `epilogue.cl`, with which products and sliding windows end."""

import math
from typing import Any, NamedTuple

import numpy as np

from kernelry.graph import ACTIVATIONS
from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.formulas import Formula, held
from kernelry_gpu.kernels.mapping import scalar, scalar_list, widened
from kernelry_gpu.kernels.table import Task
from kernelry_gpu.layout import FLOAT16, FLOAT32, INT32, UINT32, DType, View, round_up

_NUMBERS = {name: number for number, name in enumerate(ACTIVATIONS)}
_ACTIVATING = {f"BY_{name.upper()}": number for name, number in _NUMBERS.items()}


class Epilogue(NamedTuple):
    y: View
    macros: dict[str, Any]
    arguments: tuple[Any, ...]


def sum_type(task: Task) -> DType:
    """Levels are summed unsigned, since signed overflow is undefined in C."""
    dtype: DType = next(task.operands()).dtype
    return UINT32 if dtype.kind != "f" else FLOAT32 if dtype == FLOAT16 else dtype


def epilogue_of(encoder: Encoder, task: Task, lanes: int, groups: int = 1) -> Epilogue:
    """All that the task does to its sums, whose channels are split into `groups`."""
    y, dtype, inputs = (
        encoder.empty(task.result.shape, task.result.dtype),
        sum_type(task),
        task.inputs,
    )
    *rows, channels = task.output.shape
    formula, result = Formula(encoder, (math.prod(rows), channels)), "sum"
    if dtype == UINT32:
        result = formula.line("REINTERPRETED(int, sum)", INT32)
    if "multiplier" in inputs:
        result = _requantized(formula, task, result)
    elif task.output.dtype == FLOAT16:
        result = formula.line(result, FLOAT16)
    formula.names[id(task.output)] = result
    result = formula.extend(task.then, result)
    bias, slopes = (
        widened(encoder, encoder.strided(inputs[name])) if name in inputs else None
        for name in ("bias", "prelu_weights")
    )
    options = (bias is not None, _NUMBERS[task.attrs.get("activation", "linear")])
    alpha = scalar(task.attrs.get("leakyrelu_alpha", 0), dtype)
    # A vector must not reach from one group into the next.
    lanes *= groups == 1 or channels // groups % lanes == 0
    return _epilogue(y, dtype, lanes, formula, result, (bias, slopes), options, alpha)


def plain(encoder: Encoder, y: View, lanes: int, activates: bool = True) -> Epilogue:
    """Stores the sums as they are. If it `activates`, it shares the program of eager products."""
    epilogue = _epilogue(
        y, y.dtype, lanes, Formula(encoder, ()), "sum", (None, None), (0, 0), scalar(0, y.dtype)
    )
    macros = {
        name: x for name, x in epilogue.macros.items() if activates or name not in _ACTIVATING
    }
    return epilogue._replace(macros=macros)


def _requantized(formula: Formula, task: Task, sums: str) -> str:
    dtype, shape = task.output.dtype, task.output.shape
    multiplier, zero = (formula.operand(task.inputs[x], shape) for x in ("multiplier", "y_zero"))
    steps = f"CONVERT(float, {sums}) * {multiplier}"
    return formula.level(steps, FLOAT32, zero, dtype, task.attrs["low"], task.attrs["high"])


def _epilogue(
    y: View,
    dtype: DType,
    lanes: int,
    formula: Formula,
    result: str,
    by_channel: tuple[View | None, View | None],
    options: tuple[int, int],
    alpha: np.generic,
) -> Epilogue:
    """With `lanes` of 0, nothing is accessed in whole vectors."""

    def placed(x: View, pitch: int) -> tuple[Any, ...]:
        room = x.room if lanes and x.is_aligned(lanes) else 0
        return x.block, (x.offset, pitch, x.strides[-1], room)

    arguments = placed(y, y.room)
    # Some drivers refuse null buffers, so the result stands in for absent ones, unread.
    for given in by_channel:
        arguments += placed(given or y, 0)
    for x in formula.operands.values():
        arguments += placed(x, x.strides[0])
    channels, views = y.shape[-1], (y, *formula.operands.values())
    is_usual = lanes > 0 and options[1] <= _NUMBERS["relu6"]
    is_usual = is_usual and all(
        x.is_aligned(lanes) and x.room >= round_up(channels, lanes) for x in views
    )
    operands = (
        f"X({name}, {held(x.dtype)}, {'HALF' if x.dtype == FLOAT16 else 'PLAIN'})"
        for name, x in formula.operands.items()
    )
    macros: dict[str, Any] = {
        "OUTPUT": held(y.dtype),
        "OPERANDS(X)": " ".join(operands),
        "SCALARS(X)": scalar_list(formula.scalars),
        "LINES": formula.lines,
        "RESULT": result,
        **(_ACTIVATING if dtype.kind == "f" else {}),
        **({"SHORT_FORMULA": 1} if formula.is_short else {}),
        **({"HALF_OUTPUT": 1} if y.dtype == FLOAT16 else {}),
    }
    return Epilogue(
        y, macros, (*arguments, *formula.scalars.values(), (*options, is_usual, 0), alpha)
    )
