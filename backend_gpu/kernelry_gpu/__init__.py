"""The `gpu` backend: OpenCL kernels, run through pyopencl, which loads when the backend starts."""

import kernelry_cpu.impl  # noqa: F401 - first, as its docstring explains
from kernelry_gpu.backend import GpuBackend
from kernelry_gpu.user_kernels import Kernel

__all__ = ["GpuBackend", "Kernel"]
