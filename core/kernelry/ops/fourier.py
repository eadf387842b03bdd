"""The discrete Fourier transform along one axis, from which `kr.fft` is built."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.spec import Attrs, Inputs, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import (
    ShapeError,
)
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.ops import register_op
from kernelry.ops.arguments import (
    normalize_axis,
    one_of,
    require_canonical,
)
from kernelry.ops.promotion import cast, shared_dtype
from kernelry.ops.sample_data import Rng, values

_NORMS = ("backward", "ortho", "forward")


def transform(x: Tensor, axis: int, inverse: bool, norm: str) -> Tensor:
    complex_x = cast(x, dtypes.as_dtype("FFT", np.result_type(x.dtype, dtypes.complex64)))
    attrs = {"axis": axis, "inverse": inverse, "norm": one_of("FFT", "norm", norm, _NORMS)}
    return dispatch("FFT", {"x": complex_x}, attrs)


def _infer(inputs: Inputs, attrs: Attrs) -> Spec:
    x = inputs["x"]
    require_canonical("FFT", "axis", attrs["axis"], normalize_axis("FFT", attrs["axis"], x.ndim))
    require_canonical("FFT", "inverse", attrs["inverse"], bool(attrs["inverse"]))
    one_of("FFT", "norm", attrs["norm"], _NORMS)
    if x.shape[attrs["axis"]] == 0:
        raise ShapeError(
            f"FFT: x {x.shape} is empty along axis {attrs['axis']}. Use 1 or more points."
        )
    return Spec(x.shape, shared_dtype("FFT", inputs, (dtypes.complex64, dtypes.complex128)))


def _grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    return {"x": transform(dy, **attrs)}  # its matrix is symmetric


def _samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for (axis, norm), inverse in product(enumerate(_NORMS), (False, True)):
        attrs = {"axis": axis, "inverse": inverse, "norm": norm}
        yield {"x": values(rng, (3, 8, 5), dtypes.complex64)}, attrs
    yield {"x": values(rng, (4, 0), dtypes.complex128)}, {}


register_op(
    "FFT",
    ("x",),
    {"axis": 0, "inverse": False, "norm": "backward"},
    infer=_infer,
    grad=_grad,
    samples=_samples,
    doc="The Fourier transform along axis, or its inverse; norm names the one that divides.",
)
