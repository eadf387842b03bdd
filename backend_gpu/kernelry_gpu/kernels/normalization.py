"""Batch normalization and softmax."""

import numpy as np

import kernelry as kr
from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.elementwise import CHOICES
from kernelry_gpu.kernels.mapping import Choice, map_into, scalar
from kernelry_gpu.kernels.reduction import reduce
from kernelry_gpu.kernels.table import FLOATS, Task, kernel
from kernelry_gpu.layout import View

_FACTORS = ("(V)(1) / sqrt(variance + epsilon)", "scale / sqrt(variance + epsilon)")
_NORMALIZED = ("(x - mean) * factor", "(x - mean) * factor + offset")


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


@kernel("Softmax", dtypes=FLOATS)
def softmax(encoder: Encoder, task: Task) -> View:
    x, axes = encoder.view(task.inputs["x"]), (task.attrs["axis"],)
    powers, y = encoder.empty(x.shape, x.dtype), encoder.empty(x.shape, x.dtype)
    map_into(encoder, powers, "exp(a - b)", {"a": x, "b": reduce(encoder, "Max", x, axes)})
    total = reduce(encoder, "Sum", powers, axes)
    return map_into(encoder, y, CHOICES["RealDiv", "f"], {"a": powers, "b": total})
