"""Kernels on levels: small integers that stand for `(level - zero) * scale`."""

from kernelry.ops.quantized import blocks, integer_matmul, levels, products

__all__ = ["blocks", "integer_matmul", "levels", "products"]
