"""The `gpu` backend: OpenCL kernels, run through pyopencl, which loads when the backend starts."""

from kernelry_gpu.backend import GpuBackend

__all__ = ["GpuBackend"]
