"""From a picture file to a model's input."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelry.cli.progress import note
from kernelry.engine.data.dtypes import Array
from kernelry.engine.errors import ArgumentError
from kernelry.formats.program import TensorInfo

if TYPE_CHECKING:
    from PIL.Image import Image

# What is subtracted from a pixel between 0 and 255, and what it is then divided by.
NORMALIZATIONS: dict[str, tuple[Any, Any]] = {
    "unit": (0, 255),
    "signed": (127.5, 127.5),
    "imagenet": (np.array([0.485, 0.456, 0.406]) * 255, np.array([0.229, 0.224, 0.225]) * 255),
    "none": (0, 1),
}
_MODES = {3: "RGB", 1: "L", 4: "RGBA"}
# TIFF's tags.
_SUBFILE_TYPE, _BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 254, 258, 262, 339
_PREVIEW, _WHITE_IS_ZERO, _SIGNED = 1, 0, 2
# Their further frames are previews or layers of the first.
_ONE_PICTURE = ("MPO", "PSD")
_USE_AN_ARRAY = "as the model expects, write that with numpy.save, and pass it with --input"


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
    elif normalization in (None, "none"):
        pixels = np.round(pixels).astype(np.uint8)
    else:
        raise ArgumentError(f"The input {info} takes whole pixels. Leave --normalize out.")
    pixels = np.moveaxis(pixels, -1, axis)
    return pixels if len(info.shape) == 3 else np.stack([pixels] * (info.shape[0] or 1))


def _decode(path: str, mode: str, height: int | None, width: int | None) -> Array:
    """Pixels from 0 to 255."""
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ImportError:
        raise ArgumentError("--image needs Pillow: pip install 'kernelry[all]'") from None
    try:
        # Given the path, Pillow maps a plain TIFF into memory, and garbles one that is rotated.
        with warnings.catch_warnings(action="ignore"), open(path, "rb") as stream:
            opened = Image.open(stream)
            if (count := _pictures_in(opened)) > 1:
                note(f"only the first of the {count} pages or frames of {path!r} is used")
            image = ImageOps.exif_transpose(opened) or opened.copy()
            ends = _black_and_white(opened)
        size = (width or image.width, height or image.height)
        return _from_bytes(image, mode, size) if ends is None else _deep(image, ends, mode, size)
    except UnidentifiedImageError:
        reason: object = (
            "Pillow does not know its format or its pixels, as with a TIFF of float64 or of float "
            f"colours. Save it as a PNG, or scale it {_USE_AN_ARRAY}"
        )
    # Pillow's readers raise all of these for a damaged file.
    except (OSError, EOFError, SyntaxError, TypeError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
    except Image.DecompressionBombError as error:
        reason = error
    raise ArgumentError(f"Cannot read the image {path!r}: {str(reason).rstrip('.')}.")


def _pictures_in(file: Any) -> int:
    count = 1 if file.format in _ONE_PICTURE else getattr(file, "n_frames", 1)
    if file.format == "TIFF":
        for page in reversed(range(count)):
            file.seek(page)
            count -= bool(page and file.tag_v2.get(_SUBFILE_TYPE, 0) & _PREVIEW)
    return count


def _black_and_white(file: Any) -> tuple[int, int] | None:
    """Their values in a grey picture of over 8 bits, which Pillow would clip and not scale."""
    tags = getattr(file, "tag_v2", {})
    signed = _SIGNED in tags.get(_SAMPLE_FORMAT, ())
    if file.mode == "F":
        white = 255 if _holds_bytes(file) else 1
    # For some formats Pillow calls 16 bits "I".
    elif file.mode.startswith("I;16") or (file.mode == "I" and file.format in ("PNG", "PPM")):
        white = 2 ** tags.get(_BITS, (16,))[0] - 1
    elif file.mode == "I" and _holds_bytes(file):
        white = 255
    elif file.mode == "I" or signed:
        raise ValueError(
            "its pixels are signed or 32-bit integers, which do not say what is black and white. "
            f"Save it with 8 or 16 unsigned bits, or scale it {_USE_AN_ARRAY}"
        )
    else:
        return None
    return (white, 0) if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else (0, white)


def _holds_bytes(file: Any) -> bool:
    """Whether it is an 8-bit picture that was only stored in a wider type."""
    pixels = np.asarray(file)
    return bool(pixels.min() >= 0 and 1 < pixels.max() <= 255 and not (pixels % 1).any())


def _from_bytes(image: "Image", mode: str, size: tuple[int, int]) -> Array:
    from PIL import Image

    if image.mode == "LAB":  # which Pillow converts to nothing else
        image = image.convert("RGB")
    if image.has_transparency_data and mode != "RGBA":
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(image.convert(mode).resize(size, Image.Resampling.BICUBIC))


def _deep(image: "Image", ends: tuple[int, int], mode: str, size: tuple[int, int]) -> Array:
    """In floats throughout, since 8 bits would leave little of a dark picture."""
    from PIL import Image

    def resized(plane: Array) -> Array:
        stretched = Image.fromarray(plane.astype(np.float32)).resize(size, Image.Resampling.BICUBIC)
        return np.asarray(stretched).clip(0, 255)

    stored, (black, white) = np.asarray(image, np.float64), ends
    if not (stored.min() >= 0 and stored.max() <= max(ends)):
        raise ValueError(
            f"its pixels run from {stored.min():.8g} to {stored.max():.8g}, but floats must lie "
            f"between 0 and 1. Scale it to that, or {_USE_AN_ARRAY}"
        )
    grey = (stored - black) / (white - black) * 255
    opaque = stored != image.info.get("transparency", -1)
    if mode == "RGBA":
        return np.dstack([resized(grey)] * 3 + [resized(opaque * 255)])
    return np.dstack([resized(np.where(opaque, grey, 255))] * len(mode))
