"""Every kernel in plain NumPy, for every dtype: the `reference` backend.

It serves calls that have no tuned kernel, forwarding, constant folding and, in float64, the
conformance suite.

A backend imports this package before any module in it. Two threads that enter by different modules
would each hold a lock that the other needs, and Python would hand one a half-imported module.
"""

from kernelry_cpu.impl import (
    elementwise,
    erf,
    gradients,
    layers,
    linear_algebra,
    movement,
    normalization,
    products,
    quantized,
    random,
    reduction,
    sorting,
    suppression,
    trees,
    windows,
)
from kernelry_cpu.impl.backend import HostBackend, ReferenceBackend

__all__ = [
    "HostBackend",
    "ReferenceBackend",
    "elementwise",
    "erf",
    "gradients",
    "layers",
    "linear_algebra",
    "movement",
    "normalization",
    "products",
    "quantized",
    "random",
    "reduction",
    "sorting",
    "suppression",
    "trees",
    "windows",
]
