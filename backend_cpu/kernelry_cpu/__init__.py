"""The `cpu` and `reference` backends, and the vector code generator."""

from kernelry_cpu.numba_kernel import NumbaKernel

__all__ = ["NumbaKernel"]
