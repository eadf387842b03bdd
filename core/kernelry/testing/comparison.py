"""Whether a result agrees with the oracle's."""

import numpy as np

from kernelry.engine import dtypes
from kernelry.engine.dtypes import Array, DType

TOLERANCES: dict[DType, float] = {
    dtypes.float16: 1e-2,
    dtypes.float32: 1e-4,
    dtypes.float64: 1e-11,
    dtypes.complex64: 1e-4,
    dtypes.complex128: 1e-11,
}


def disagreement(got: Array, want: Array, tolerance: float) -> str | None:
    """Where `got` is wrong, if it is. Integers, NaN and infinities must match exactly."""
    wrong = np.asarray(got != want)
    if want.dtype.kind in "fc":
        wide = want.astype(np.result_type(want.dtype, np.float64))
        finite = np.isfinite(wide)
        # A sum that cancels keeps the rounding errors of its terms, for which the typical
        # result stands in. The largest would let one huge value excuse all the others.
        typical = max(1.0, float(np.median(np.abs(wide[finite])))) if finite.any() else 1.0
        with np.errstate(all="ignore"):
            near = finite & (np.abs(got - wide) <= tolerance * (np.abs(wide) + typical))
        wrong &= ~(near | (np.isnan(got) & np.isnan(want)))
    if not wrong.any():
        return None
    first = tuple(map(int, np.argwhere(wrong)[0]))
    return (
        f"{wrong.sum()} of {wrong.size} elements are wrong; the first, at {first}, "
        f"is {got[first]!s} and should be {want[first]!s}."
    )
