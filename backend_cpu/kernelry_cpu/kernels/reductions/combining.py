"""How each reduction combines two values."""

import math

import numpy as np

from kernelry_cpu.simd.elements import DType
from kernelry_cpu.simd.loops import Combine
from kernelry_cpu.simd.values import Condition
from kernelry_cpu.simd.vectors import Vec

REDUCTIONS: dict[str, Combine] = {
    "Sum": Vec.__add__,
    "Mean": Vec.__add__,
    "Prod": Vec.__mul__,
    "Max": Vec.maximum,
    "Min": Vec.minimum,
    "All": Vec.minimum,
    "Any": Vec.maximum,
}
# Each gives the index of the first element that equals this reduction's result.
ARG_REDUCTIONS = {"ArgMax": "Max", "ArgMin": "Min"}


def neutral(op: str, dtype: DType) -> float:
    """The value that changes nothing."""
    if op in ("Sum", "Mean", "Any", "Prod", "All") or dtype.kind == "b":
        return int(op in ("Prod", "All", "Min"))
    if dtype.kind == "f":
        return -math.inf if op == "Max" else math.inf
    return np.iinfo(dtype).min if op == "Max" else np.iinfo(dtype).max


def beats(op: str, x: Vec, best: Vec) -> Condition:
    """For an argmax or an argmin: the first of equals wins, and the first NaN beats all."""
    better = x > best if op == "ArgMax" else x < best
    return better | (x.is_nan() & best.equals(best)) if x.dtype.kind == "f" else better
