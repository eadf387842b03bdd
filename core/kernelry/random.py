"""Random numbers from explicit keys. A key gives the same numbers everywhere, so use each once."""

from kernelry.ops.random import (
    bernoulli,
    categorical,
    key,
    normal,
    permutation,
    randint,
    split,
    uniform,
)

__all__ = [
    "bernoulli",
    "categorical",
    "key",
    "normal",
    "permutation",
    "randint",
    "split",
    "uniform",
]
