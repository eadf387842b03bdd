"""The kernels. Each family adds its rows to the table when imported."""

from kernelry_gpu.kernels import (  # noqa: F401
    attention,
    elementwise,
    formulas,
    movement,
    normalization,
    products,
    reduction,
    resampling,
    windows,
)
from kernelry_gpu.kernels.table import KERNELS, Task, encode

__all__ = ["KERNELS", "Task", "encode"]
