"""From a picture file to a model's input."""

import warnings
from typing import Any

import numpy as np

from kernelry.engine.dtypes import Array
from kernelry.engine.errors import ArgumentError
from kernelry.formats.program import TensorInfo

# What is subtracted from a pixel between 0 and 255, and what it is then divided by.
NORMALIZATIONS: dict[str, tuple[Any, Any]] = {
    "unit": (0, 255),
    "signed": (127.5, 127.5),
    "imagenet": (np.array([0.485, 0.456, 0.406]) * 255, np.array([0.229, 0.224, 0.225]) * 255),
    "none": (0, 1),
}
_MODES = {3: "RGB", 1: "L", 4: "RGBA"}


def channel_axis(info: TensorInfo) -> int | None:
    """Where an input has its colours, counted from the end; None if it is no image."""
    if info.shape is None or len(info.shape) not in (3, 4):
        return None
    return next((axis for n in _MODES for axis in (-3, -1) if info.shape[axis] == n), None)


def read_image(path: str, info: TensorInfo, normalization: str | None) -> Array:
    """The picture with the size, channels and layout of `info`. A free size is the picture's."""
    axis = channel_axis(info)
    assert info.shape is not None and axis is not None
    channels = info.shape[axis] or 3
    height, width = info.shape[-2:] if axis == -3 else info.shape[-3:-1]
    pixels = np.atleast_3d(_decode(path, _MODES[channels], height, width))
    if info.dtype is None or info.dtype.kind == "f":
        shift, scale = NORMALIZATIONS[normalization or "unit"]
        if np.size(shift) not in (1, channels):
            raise ArgumentError(f"--normalize {normalization} is for RGB, but the input is {info}.")
        pixels = ((pixels - np.asarray(shift, float)) / scale).astype(info.dtype or np.float32)
    elif normalization not in (None, "none"):
        raise ArgumentError(f"The input {info} takes whole pixels. Leave --normalize out.")
    pixels = np.moveaxis(pixels, -1, axis)
    return pixels if len(info.shape) == 3 else np.stack([pixels] * (info.shape[0] or 1))


def _decode(path: str, mode: str, height: int | None, width: int | None) -> Array:
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise ArgumentError("--image needs Pillow: pip install 'kernelry[all]'") from None
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened) or opened.copy()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ArgumentError(f"Cannot read the image {path!r}: {reason}.") from None
    # Pillow would clip 16 bits to 255, not scale them. For some formats it calls them "I".
    if image.mode.startswith("I;16") or (image.mode == "I" and opened.format in ("PNG", "PPM")):
        image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
    if image.has_transparency_data and mode != "RGBA":
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    size = (width or image.width, height or image.height)
    return np.asarray(image.convert(mode).resize(size, Image.Resampling.BICUBIC))
