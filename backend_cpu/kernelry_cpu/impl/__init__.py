"""Every kernel in plain NumPy, for every dtype: the `reference` backend.

It serves calls that have no tuned kernel, forwarding, constant folding and, in float64, the
conformance suite.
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
