"""Fourier transforms. ONNX keeps a complex number's parts along a last axis of length 2."""

import numpy as np

from kernelry import fft
from kernelry.engine.data.dims import Length, fixed_range
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.importers.operands import ints, wide
from kernelry.formats.onnx.registry import imports
from kernelry.formats.onnx.tensors import DTYPES
from kernelry.ops.arguments import normalize_axis
from kernelry.ops.arrangement import stack
from kernelry.ops.creation import asarray, astype
from kernelry.ops.elementwise import imag, real
from kernelry.ops.indexing import take


@imports("DFT", since=17)
def dft_by_attribute(
    x: Tensor,
    length: Tensor | None = None,
    *,
    axis: Length = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    if x.shape[-1] not in (1, 2) or (onesided and not inverse and x.shape[-1] == 2):
        raise ModelError(f"x {x.shape} needs a last axis of 1, or of 2 for a two-sided spectrum.")
    parts, axis = wide(x), normalize_axis("DFT", axis, x.ndim)
    signal = parts[..., 0] if x.shape[-1] == 1 else parts[..., 0] + parts[..., 1] * 1j
    transform = ((fft.fft, fft.rfft), (fft.ifft, fft.irfft))[bool(inverse)][bool(onesided)]
    y = transform(signal, n=None if length is None else ints(length)[0], axis=axis)
    return astype(stack([real(y), imag(y)] if y.dtype.kind == "c" else [y], axis=-1), x.dtype)


@imports("DFT", since=20)
def dft(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    chosen = -2 if axis is None else ints(axis)[0]
    return dft_by_attribute(x, length, axis=chosen, inverse=inverse, onesided=onesided)


@imports("STFT")
def short_time_transform(
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    size = ints(length)[0] if length is not None else x.shape[1] if window is None else len(window)
    starts = fixed_range(0, x.shape[1] - size + 1, ints(step)[0])
    frames = take(x if x.ndim == 3 else x[..., None], starts[:, None] + fixed_range(size), axis=1)
    return dft(frames if window is None else frames * window[:, None], onesided=onesided)


@imports("MelWeightMatrix", only={"output_datatype": DTYPES})
def mel_weights(
    bands: Tensor,
    length: Tensor,
    rate: Tensor,
    low: Tensor,
    high: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    count, points, hertz, *limits = (x.numpy().item() for x in (bands, length, rate, low, high))
    lowest, highest = np.log10(1 + np.array(limits) / 700)
    mels = np.linspace(lowest, highest, count + 2, endpoint=False)
    edges = (points + 1) * 700 * (10**mels - 1) // hertz
    bins, (left, peak, right) = (
        np.arange(points // 2 + 1)[:, None],
        (edges[i:][:count] for i in range(3)),
    )
    slope = np.maximum(np.where(bins < peak, peak - left, right - peak), 1)
    return asarray((1 - np.abs(bins - peak) / slope).clip(0), DTYPES[output_datatype][0])
