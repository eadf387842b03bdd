"""Factorizations and the Fourier transform."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import kernelry as kr
from kernelry_cpu.impl.backend import Array, implements


def _eig(x: Array) -> tuple[Array, ...]:
    return tuple(y.astype(np.result_type(x.dtype, np.complex64)) for y in np.linalg.eig(x))


def _qr(x: Array, complete: bool) -> Any:
    return np.linalg.qr(x, "complete" if complete else "reduced")


# Each kernel's function, and what to do about a matrix that LAPACK refuses.
_ROUTINES: dict[str, tuple[Callable[..., Any], str]] = {
    "Solve": (np.linalg.solve, "For a least-squares answer, use kr.linalg.pinv."),
    "Cholesky": (np.linalg.cholesky, "Try adding a small multiple of the identity."),
    "Det": (np.linalg.det, ""),
    "SlogDet": (np.linalg.slogdet, ""),
    "Eigh": (np.linalg.eigh, ""),
    "Eig": (_eig, ""),
    "Qr": (_qr, ""),
    "Svd": (np.linalg.svd, ""),
}
# On NaN or infinity, these may never converge.
_ITERATIVE = ("Eigh", "Eig", "Svd")


def _run(name: str, x: Array, *others: Array, **attrs: Any) -> Any:
    routine, advice = _ROUTINES[name]
    if name in _ITERATIVE and not np.isfinite(x).all():
        raise kr.linalg.LinAlgError(
            f"{name}: x {x.shape} holds NaN or infinity. Pass finite matrices."
        )
    try:
        return routine(x, *others, **attrs)
    except np.linalg.LinAlgError as error:
        raise kr.linalg.LinAlgError(
            f"{name}: {error}, in an input of shape {x.shape}. {advice}".strip()
        ) from None


for _name in _ROUTINES:
    kr.register_kernel(_name, "reference")(kr.ArrayKernel(partial(_run, _name)))


@implements("FFT")
def fft(x: Array, axis: int, inverse: bool, norm: Any) -> Array:
    return (np.fft.ifft if inverse else np.fft.fft)(x, axis=axis, norm=norm)
