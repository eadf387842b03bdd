"""Kernels that exist for differentiation."""

import numpy as np

from kernelry_cpu.impl.backend import Array, implements


@implements("StopGradient")
def stop_gradient(x: Array) -> Array:
    return x


@implements("SelectGreater")
def select_greater(a: Array, b: Array, then: Array, otherwise: Array) -> Array:
    return np.where(a > b, then, otherwise)
