"""A new op, a gated linear unit, whose kernel on the gpu backend is OpenCL C."""

from typing import Any

import numpy as np

import kernelry as kr
import kernelry_gpu
from kernelry.testing import check_backend

GATE = kernelry_gpu.Kernel(
    """
    kernel void gate(global const float* x, global float* y, int size, int width) {
        int i = get_global_id(0);
        if (i >= size) return;
        global const float* row = x + i / width * 2 * width;
        y[i] = row[i % width] / (1 + exp(-row[width + i % width]));
    }
    """,
    "gate",
)


def infer(inputs: Any, attrs: Any) -> Any:
    x = inputs["x"]
    if not x.shape or x.shape[-1] % 2:
        raise kr.ShapeError(f"Gate: x has shape {x.shape}. Its last axis must have an even length.")
    return (*x.shape[:-1], x.shape[-1] // 2), x.dtype


def by_parts(inputs: Any, attrs: Any) -> Any:
    x = inputs["x"]
    width = x.shape[-1] // 2
    return x[..., :width] * kr.nn.sigmoid(x[..., width:])


kr.register_op(
    "Gate",
    inputs=("x",),
    infer=infer,
    decompositions=[kr.Decomposition(by_parts, needs=("Sigmoid", "Multiply"))],
    samples=lambda rng: [
        ({"x": rng.standard_normal(shape, np.float32)}, {})
        for shape in ((2,), (3, 14), (2, 5, 64), (0, 4))
    ],
    doc="The first half of the last axis times the sigmoid of the second.",
)


@kr.register_kernel("Gate", backend="gpu", dtypes=["float32"])
def gate(call: kr.Call) -> Any:
    result = call.outputs[0]
    y = call.backend.allocate(result.shape, result.dtype)
    GATE.launch(call.backend, result.size, call.inputs["x"], y, result.size, result.shape[-1])
    return y


if __name__ == "__main__":
    with kr.use_backend("gpu"), kr.profile() as profile:
        print(kr.run_kernel("Gate", {"x": np.float32([[1, 2, 0, 100]])}))
    report = check_backend("gpu", ["Gate"])
    print(profile, report, sep="\n\n")
    assert report and report.kernels[0].passed
