"""Sequential, branching loops, which the generator cannot write and NumPy does badly."""

from kernelry_cpu.irregular import pooling, scattering, suppression, trees

__all__ = ["pooling", "scattering", "suppression", "trees"]
