"""Arrays for the ops' conformance samples."""

from typing import Any, TypeAlias

import numpy as np

from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import Shape

# Quoted, since `import kernelry` should not pay for numpy.random.
Rng: TypeAlias = "np.random.Generator"
EXTREMES = (np.nan, np.inf, -np.inf, 0.0, -0.0, 1e9, -1e9, 6.0, 100.0, -100.0, 1e-6, -1e-6)


def values(rng: Rng, shape: Shape, dtype: Any = np.float32) -> Array:
    """Values of both signs that reach past the kinks of the activations."""
    kind = np.dtype(dtype).kind
    if kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if kind in "iu":
        return np.asarray(rng.integers(-9 if kind == "i" else 0, 10, shape), dtype)
    real, imaginary = 3 * rng.standard_normal((2, *shape))
    return np.asarray(real + 1j * imaginary if kind == "c" else real, dtype)


def extremes(rng: Rng, shape: Shape) -> Array:
    """NaN, infinities, zeros, and very large and small values, in random places."""
    return np.asarray(rng.choice(EXTREMES, shape), np.float32)


def with_one(rng: Rng, shape: Shape, special: float) -> Array:
    """Ordinary values but for one element."""
    array = values(rng, shape)
    array.flat[rng.integers(array.size)] = special
    return array
