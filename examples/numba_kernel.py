"""A numba kernel that overrides the cpu backend's softmax along the last axis."""

from typing import Any

import numba
import numpy as np

import kernelry as kr
from kernelry.testing import check_backend


# nogil lets callers' threads overlap; numba's own thread pool does not survive fork.
@numba.njit(nogil=True, error_model="numpy")
def softmax_rows(x: Any, y: Any) -> None:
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


@kr.register_kernel("Softmax", "cpu", dtypes=["float32"], supports=along_last_axis, override=True)
def softmax(call: kr.Call) -> Any:
    x = call.inputs["x"].data  # on cpu, a read-only C-contiguous array
    y = np.empty_like(x)
    softmax_rows(x.reshape(-1, x.shape[-1]), y.reshape(-1, x.shape[-1]))
    return y


if __name__ == "__main__":
    with kr.use_backend("cpu"), kr.profile() as profile:
        print(kr.jit(kr.nn.softmax)(np.float32([[1, 2, 3]])))  # plans use an override too
    assert softmax_rows.signatures, "the numba kernel did not run"
    report = check_backend("cpu", ["Softmax"])
    print(profile, report, sep="\n\n")
    assert report
