"""The `gpu` backend: OpenCL kernels, run through pyopencl, which loads when the backend starts."""

from kernelry_gpu.backend import GpuBackend
from kernelry_gpu.user_kernels import Kernel

__all__ = ["GpuBackend", "Kernel"]
