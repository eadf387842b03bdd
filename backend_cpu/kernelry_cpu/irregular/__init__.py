"""Sequential, branching loops, which the generator cannot write and NumPy does badly."""

from kernelry_cpu.irregular import suppression, trees

__all__ = ["suppression", "trees"]
