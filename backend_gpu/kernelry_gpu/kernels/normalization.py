"""Batch normalization and softmax."""

import numpy as np

import kernelry as kr
from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.mapping import map_into, scalar
from kernelry_gpu.kernels.reduction import reduce
from kernelry_gpu.kernels.table import FLOATS, Task, kernel
from kernelry_gpu.layout import View


@kernel("FusedBatchNorm", dtypes=FLOATS)
def batch_norm(encoder: Encoder, task: Task) -> View:
    given = {name: encoder.view(x) for name, x in task.inputs.items()}
    dtype, packed = task.output.dtype, kr.flags.gpu_pack_batchnorm
    # The root and the division are done once for each parameter, not for each element of x.
    spread = {name: given.pop(name) for name in ("variance", "scale") if name in given}
    factor = encoder.empty(np.broadcast_shapes(*(x.shape for x in spread.values())), dtype)
    numerator = "scale" if "scale" in spread else "(V)(1)"
    epsilon = {"epsilon": scalar(task.attrs["epsilon"], dtype)}
    map_into(encoder, factor, f"{numerator} / sqrt(variance + epsilon)", spread, epsilon, packed)
    expression = "(x - mean) * factor" + (" + offset" if "offset" in given else "")
    y = encoder.empty(task.output.shape, dtype)
    return map_into(encoder, y, expression, {**given, "factor": factor}, packed=packed)


@kernel("Softmax", dtypes=FLOATS)
def softmax(encoder: Encoder, task: Task) -> View:
    x, axes = encoder.view(task.inputs["x"]), (task.attrs["axis"],)
    powers, y = encoder.empty(x.shape, x.dtype), encoder.empty(x.shape, x.dtype)
    map_into(encoder, powers, "exp(a - b)", {"a": x, "b": reduce(encoder, "Max", x, axes)})
    return map_into(encoder, y, "a / b", {"a": powers, "b": reduce(encoder, "Sum", powers, axes)})
