"""Whether a result agrees with the oracle's."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.dtypes import Array, DType, as_dtype
from kernelry.engine.errors import ArgumentError
from kernelry.engine.registry.ops import op_named

TOLERANCES: dict[DType, float] = {
    dtypes.float16: 1e-2,
    dtypes.float32: 1e-4,
    dtypes.float64: 1e-11,
    dtypes.complex64: 1e-4,
    dtypes.complex128: 1e-11,
}


class Precision:
    """How exact a device must be. `stored_as` is a narrower dtype in which it keeps floats."""

    def __init__(
        self,
        tolerances: Mapping[Any, float] | None,
        stored_as: Any,
        levels: int = 1,
        has_nan: bool = True,
    ) -> None:
        if type(levels) is not int or levels < 0:
            raise ArgumentError(f"levels is {levels!r}. Pass a whole number, such as 0 or 1.")
        self._levels, self._has_nan = levels, has_nan
        chosen = {as_dtype("tolerances", k): error for k, error in (tolerances or {}).items()}
        self._tolerances = TOLERANCES | chosen
        self._stored = None if stored_as is None else as_dtype("stored_as", stored_as)

    def tolerance(self, involved: Iterable[DType]) -> float:
        """The relative error allowed in a call: that of its least precise dtype."""
        stored = [] if self._stored is None else [self._stored]
        return max((self._tolerances.get(dtype, 0.0) for dtype in (*involved, *stored)), default=0)

    def levels(self, name: str, result: DType) -> int:
        """How far an integer result of a kernel may be off. Sums are exact."""
        is_rounded = "quantizes" in op_named(name).traits.properties and result.itemsize <= 2
        return self._levels * is_rounded

    def held(self, array: Array) -> Array:
        """An input that the device can hold, with its elements in the same order."""
        array = self.rounded(array)
        if self._has_nan or array.dtype.kind not in "fc":
            return array
        finite = array[np.isfinite(array)].real
        low, high = finite.min(initial=-1), finite.max(initial=1)
        return np.nan_to_num(array, nan=high, posinf=high, neginf=low)

    def expected(self, exact: Array, got: Array) -> Array:
        """What `got` should be. Without NaN, any number will do for one that is not finite."""
        want = self.rounded(converted(exact, got.dtype))
        return want if self._has_nan else np.where(np.isfinite(want), want, got)

    def rounded(self, array: Array) -> Array:
        """What is left of `array` once the device has stored it."""
        if self._stored is None or array.dtype.kind != "f":
            return array
        return converted(converted(array, self._stored), array.dtype)


def converted(array: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return array.astype(dtype)


def in_phase(name: str, got: list[Array], want: list[Array]) -> list[Array]:
    """An eigenvector or a pair of singular vectors is as right with any other sign or phase."""

    def phases(i: int) -> Array:
        overlap = np.sum(got[i].conj() * want[i], axis=-2, keepdims=True)
        return np.asarray(np.where(overlap == 0, 1, overlap / np.abs(overlap)))

    if name in ("Eigh", "Eig"):
        return [got[0], got[1] * phases(1)]
    if name == "Svd" and got[0].shape[-1] == got[2].shape[-2]:
        return [got[0] * phases(0), got[1], got[2] * phases(0).conj().mT]
    return got


def disagreement(
    got: Array, want: Array, tolerance: float, typical: float | None = None, levels: int = 0
) -> str | None:
    """Where `got` is wrong, if it is. Integers may be `levels` off; NaN and infinities match."""
    wrong = np.asarray(np.abs(got.astype(int) - want) > levels if levels else got != want)
    if want.dtype.kind in "fc":
        wide = want.astype(np.result_type(want.dtype, np.float64))
        finite = np.isfinite(wide)
        # A sum that cancels keeps the rounding errors of its terms, for which the typical
        # result stands in. The largest would let one huge value excuse all the others.
        if typical is None:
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
