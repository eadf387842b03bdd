"""The norms and softmax."""

import numpy as np

import kernelry as kr
from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.elementwise import CHOICES
from kernelry_gpu.kernels.mapping import Choice, fill, map_into, scalar
from kernelry_gpu.kernels.reduction import reduce
from kernelry_gpu.kernels.table import FLOATS, Task, kernel
from kernelry_gpu.layout import View

_FACTORS = ("(V)(1) / sqrt(variance + epsilon)", "scale / sqrt(variance + epsilon)")
_NORMALIZED = ("(x - mean) * factor", "(x - mean) * factor + offset")
_UNIT = "(x - mean) / sqrt(variance + epsilon)"
# By whether there is a scale, and then whether there is an offset.
_OF_A_ROW = tuple(_UNIT + rest for rest in ("", " * scale", " + offset", " * scale + offset"))


@kernel("FusedBatchNorm", dtypes=FLOATS)
def batch_norm(encoder: Encoder, task: Task) -> View:
    given = {name: encoder.view(x) for name, x in task.inputs.items()}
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


@kernel("LayerNorm", "RMSNorm", dtypes=FLOATS, replaceable=True)
def row_norm(encoder: Encoder, task: Task) -> View:
    """Both share one last program, in which RMSNorm has a mean of 0."""
    given = {name: encoder.view(x) for name, x in task.inputs.items()}
    x, last = given["x"], (len(task.output.shape) - 1,)
    if task.name == "LayerNorm":
        mean = reduce(encoder, "Mean", x, last)
    else:
        mean = fill(encoder, encoder.empty((), x.dtype), 0)
    squares = encoder.empty(x.shape, x.dtype)
    map_into(encoder, squares, CHOICES["SquaredDifference", "f"], {"a": x, "b": mean})
    inputs = {"x": x, "mean": mean, "variance": reduce(encoder, "Mean", squares, last)}
    inputs |= {name: given.get(name, mean) for name in ("scale", "offset")}
    choice = Choice(_OF_A_ROW, ("scale" in given) + 2 * ("offset" in given))
    epsilon = {"epsilon": scalar(task.attrs["epsilon"], x.dtype)}
    return map_into(encoder, encoder.empty(x.shape, x.dtype), choice, inputs, epsilon)


@kernel("Softmax", dtypes=FLOATS)
def softmax(encoder: Encoder, task: Task) -> View:
    x, axes = encoder.view(task.inputs["x"]), (task.attrs["axis"],)
    powers, y = encoder.empty(x.shape, x.dtype), encoder.empty(x.shape, x.dtype)
    map_into(encoder, powers, "exp(a - b)", {"a": x, "b": reduce(encoder, "Max", x, axes)})
    total = reduce(encoder, "Sum", powers, axes)
    return map_into(encoder, y, CHOICES["RealDiv", "f"], {"a": powers, "b": total})
