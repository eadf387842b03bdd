"""Each kind of picture reaches the model with the right values, or is refused with the cause."""

import struct
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from support.onnx_models import parsed

RAMP = np.linspace(0, 1, 12).reshape(3, 4)


def write_tiff(pixels, tags=(), order="<"):
    """One grey strip, written here because Pillow cannot write most of these."""
    data = pixels.astype(pixels.dtype.newbyteorder(order)).tobytes()
    height, width = pixels.shape
    fields = {256: width, 257: height, 258: 8 * pixels.itemsize, 262: 1, 273: 8, 279: len(data)}
    fields |= {339: 1 + "uif".index(pixels.dtype.kind), **dict(tags)}
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, fields[tag], 0) for tag in sorted(fields)]
    header = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HI", 42, 8 + len(data))
    directory = struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4)
    Path("picture").write_bytes(header + data + directory)


@pytest.fixture
def read(kernelry):
    """Runs the file `picture` through an identity. Gives the array, or the error's line."""

    def run(declaration="float[h,w,1]"):
        text = f"({declaration} x) => ({declaration} y) {{ y = Identity(x) }}"
        Path("model.onnx").write_bytes(parsed(text))
        done = kernelry("run", "model.onnx", "--image", "picture", "--output", "y.npz")
        if done.status:
            assert done.err.count("\n") == 1
            return done.err
        with np.load("y.npz") as saved:
            return saved["y"].squeeze()

    return run


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("dtype", "white"), [("f4", 1), ("u2", 65535)])
def test_a_deep_tiff_keeps_its_digits(read, dtype, white, order):
    pixels = (RAMP * white / 100).astype(dtype)
    write_tiff(pixels, order=order)
    assert_allclose(read(), pixels / white, rtol=1e-6)


@pytest.mark.parametrize(("dtype", "white"), [("f4", 1), ("u2", 65535), ("u1", 255)])
def test_a_tiff_may_say_that_zero_is_white(read, dtype, white):
    pixels = (RAMP * white).astype(dtype)
    write_tiff(pixels, {262: 0})
    assert_allclose(read(), 1 - pixels / white, atol=1e-6)


@pytest.mark.parametrize("dtype", ["f4", "i2", "i4"])
def test_bytes_that_are_stored_in_a_wider_type(read, dtype):
    write_tiff(np.array([[0, 51, 255]], dtype))
    assert_allclose(read(), [0, 0.2, 1], rtol=1e-6)


def test_a_tiff_of_12_bits(read):
    write_tiff(np.uint8([[0xFF, 0xF3, 0x33, 0]]), {256: 2, 258: 12})
    assert_allclose(read(), [1, 0x333 / 0xFFF], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_a_tiff_is_turned_upright_once(read, dtype):
    pixels = (RAMP > 0.4).astype(dtype)
    write_tiff(pixels, {274: 6})
    assert_allclose(read() > 0, np.rot90(pixels, -1))


@pytest.mark.parametrize(
    ("declaration", "expected"),
    [("float[5,7,3]", [0.25] * 3), ("float[5,7,4]", [0.25] * 3 + [1]), ("uint8[5,7,3]", [64] * 3)],
)
def test_a_float_tiff_fits_any_input(read, declaration, expected):
    write_tiff(np.full((2, 2), 0.25, "f4"))
    assert_allclose(read(declaration), np.broadcast_to(expected, (5, 7, len(expected))), rtol=1e-6)


def test_a_16_bit_png_with_a_transparent_grey(read):
    Image.fromarray(np.uint16([[7, 300]])).save("picture", "PNG", transparency=7)
    assert_allclose(read(), [1, 300 / 65535], rtol=1e-6)


@pytest.mark.parametrize(
    ("pixels", "words"),
    [
        (np.float32(RAMP * 255), "from 0 to 255, but floats must lie between 0 and 1"),
        (np.float32(RAMP - 0.5), "from -0.5 to 0.5"),
        (np.float32([[0.5, np.nan]]), "nan"),
        (RAMP, "float64"),
        ((RAMP * 99).astype("i1"), "signed or 32-bit"),
        *(((RAMP * 999).astype(dtype), "signed or 32-bit") for dtype in ("i2", "i4", "u4")),
    ],
)
def test_pixels_with_no_known_white_are_refused(read, pixels, words):
    write_tiff(pixels)
    error = read()
    assert words in error and "--input" in error


@pytest.mark.parametrize(
    ("mode", "colour", "expected"),
    [
        ("1", 1, [1, 1, 1]),
        ("CMYK", (255, 0, 51, 0), [0, 1, 0.8]),
        ("LA", (0, 51), [0.8] * 3),
        ("YCbCr", (51, 128, 128), [0.2] * 3),
    ],
)
def test_other_modes(read, mode, colour, expected):
    Image.new(mode, (1, 1), colour).save("picture", "JPEG" if mode == "YCbCr" else "TIFF")
    assert_allclose(read("float[1,1,3]"), expected, atol=1e-6)


def test_lab_becomes_grey_and_stays_opaque(read):
    Image.new("RGB", (1, 1), "white").convert("LAB").save("picture", "TIFF")
    assert_allclose([read(), *read("float[1,1,4]")], 1, atol=2 / 255)


def test_a_palette_with_a_transparent_entry(read):
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette([255, 0, 0, 0, 51, 0])
    image.save("picture", "GIF", transparency=0)
    assert_allclose(read("float[1,2,3]"), [[1, 1, 1], [0, 0.2, 0]], atol=1e-6)


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG"])
def test_the_first_of_several_pages_is_read_with_a_note(read, kernelry, kind):
    first, *others = (Image.new("L", (2, 2), grey) for grey in (51, 99, 200))
    first.save("picture", kind, save_all=True, append_images=others)
    assert_allclose(read(), np.full((2, 2), 0.2), atol=1e-6)
    assert "first of the 3 pages" in kernelry("run", "model.onnx", "--image", "picture").err


@pytest.mark.parametrize(("kind", "options"), [("MPO", {}), ("TIFF", {"tiffinfo": {254: 1}})])
def test_a_preview_is_no_second_page(read, kernelry, kind, options):
    photo, preview = Image.new("L", (8, 8), 51), Image.new("L", (2, 2))
    photo.save("picture", kind, save_all=True, append_images=[preview], **options)
    assert_allclose(read(), np.full((8, 8), 0.2), atol=1 / 255)
    assert not kernelry("run", "model.onnx", "--image", "picture").err
