"""A numba kernel that overrides the cpu backend's softmax along the last axis."""

from typing import Any

import numba
import numpy as np

import kernelry as kr
from kernelry.testing import check_backend
from kernelry_cpu import NumbaKernel


# nogil lets callers' threads overlap; numba's own thread pool does not survive fork.
@numba.njit(nogil=True, error_model="numpy")
def softmax_rows(x: Any, y: Any, axis: int) -> None:
    """It takes the op's inputs, then its outputs to fill, then its attributes."""
    x, y = x.reshape(-1, x.shape[-1]), y.reshape(-1, x.shape[-1])
    for row in range(x.shape[0]):
        largest, total = -np.inf, 0.0
        for value in x[row]:
            largest = max(largest, value)
        for i in range(x.shape[1]):
            y[row, i] = np.exp(x[row, i] - largest)
            total += y[row, i]
        for i in range(x.shape[1]):
            y[row, i] /= total


def along_last_axis(call: kr.Call) -> bool:
    """The calls that this declines go to the kernel that it overrides."""
    x = call.inputs["x"]
    return bool(x.size) and call.attrs["axis"] == x.ndim - 1


kr.register_kernel("Softmax", "cpu", dtypes=["float32"], supports=along_last_axis, override=True)(
    NumbaKernel(softmax_rows)
)

if __name__ == "__main__":
    with kr.use_backend("cpu"), kr.profile() as profile:
        print(kr.jit(lambda x: kr.nn.softmax(x * 2) + 1)(np.float32([[1, 2, 3]])))  # one plan
    assert softmax_rows.signatures, "the numba kernel did not run"
    report = check_backend("cpu", ["Softmax"])
    print(profile, report, sep="\n\n")
    assert report
