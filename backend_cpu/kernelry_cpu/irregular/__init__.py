"""Sequential, branching loops, which the generator cannot write and NumPy does badly."""

from kernelry_cpu.irregular import trees

__all__ = ["trees"]
