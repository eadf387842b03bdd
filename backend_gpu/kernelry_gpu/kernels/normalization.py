"""The norms and softmax."""

import math

import numpy as np

import kernelry as kr
from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.mapping import Choice, map_into, scalar
from kernelry_gpu.kernels.table import FLOATS, Task, kernel
from kernelry_gpu.kernels.teams import team_source, teams_for
from kernelry_gpu.layout import FLOAT32, View, ceil_div

_FACTORS = ("(V)(1) / sqrt(variance + epsilon)", "scale / sqrt(variance + epsilon)")
_NORMALIZED = ("(x - mean) * factor", "(x - mean) * factor + offset")
# One work-group takes a row. Longer ones run as the op's pieces, whose reductions are shared out.
_LONGEST_ROW = 1 << 20


@kernel("FusedBatchNorm", dtypes=FLOATS, widens=True)
def batch_norm(encoder: Encoder, task: Task) -> View:
    given = {name: encoder.strided(x) for name, x in task.inputs.items()}
    dtype, packed = task.output.dtype, kr.flags.gpu_pack_batchnorm
    # The root and the division are done once for each parameter, not for each element of x.
    # An absent input's place is taken by another, which the chosen expression ignores.
    spread = {"variance": given["variance"], "scale": given.get("scale", given["variance"])}
    factor = encoder.empty(np.broadcast_shapes(*(x.shape for x in spread.values())), dtype)
    epsilon = {"epsilon": scalar(task.attrs["epsilon"], dtype)}
    map_into(encoder, factor, Choice(_FACTORS, "scale" in given), spread, epsilon, packed)
    inputs = {"x": given["x"], "mean": given["mean"], "factor": factor}
    inputs["offset"] = given.get("offset", factor)
    y = encoder.empty(task.output.shape, dtype)
    return map_into(encoder, y, Choice(_NORMALIZED, "offset" in given), inputs, packed=packed)


def _axis(task: Task) -> int:
    return task.attrs.get("axis", len(task.output.shape) - 1)  # type: ignore[no-any-return]


def _is_short(task: Task) -> bool:
    return bool(task.output.shape[_axis(task)] <= _LONGEST_ROW)


@kernel("Softmax", dtypes=FLOATS, widens=True, accepts=_is_short)
@kernel("LayerNorm", "RMSNorm", dtypes=FLOATS, widens=True, accepts=_is_short, replaceable=True)
def along_rows(encoder: Encoder, task: Task) -> View:
    given = {name: encoder.view(x) for name, x in task.inputs.items()}
    x, axis, tuning = given["x"], _axis(task), encoder.tuning
    y, length = encoder.empty(x.shape, x.dtype, x.block.padding), x.shape[axis]
    macros = {"SOFTMAX": 1} if task.name == "Softmax" else {}
    has_columns = axis < len(x.shape) - 1
    spans = [x.strides[axis]] if has_columns else [each.room for each in given.values()]
    packed = tuning.pack and x.dtype == FLOAT32 and not any(n % tuning.lanes for n in spans)
    lanes = tuning.lanes if packed else 1
    if has_columns:
        macros["COLUMNS"] = 1
        sizes, columns = (length, length, length * spans[0], spans[0]), spans[0] // lanes
    else:
        sizes, columns = (length, ceil_div(length, lanes), x.room, lanes), 1
    program = team_source(encoder, "rows", dtype=x.dtype, lanes=lanes, **macros)
    teams, lines = teams_for(encoder, program, sizes[1], columns), math.prod(x.shape[:axis])
    encoder.launch(
        program,
        teams.items(lines),
        *(each.block for each in (x, y, given.get("scale", x), given.get("offset", x))),
        teams.argument(lines),
        sizes,
        (task.name == "LayerNorm", "scale" in given, "offset" in given, 0),
        scalar(task.attrs.get("epsilon", 0), x.dtype),
    )
    return y
