import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from kernelry.cli.images import read_image
from kernelry.formats.program import TensorInfo
from support.image_models import CAT, model_path
from support.onnx_models import parsed


def write_identity(declaration):
    Path("model.onnx").write_bytes(
        parsed(f"({declaration} x) => ({declaration} y) {{ y = Identity(x) }}")
    )


def seen(kernelry, declaration, image, *options, **saving):
    """What a model with this input receives for `image`."""
    write_identity(declaration)
    image.save("image.png", **saving)
    done = kernelry("run", "model.onnx", "--image", "image.png", "--output", "y.npz", *options)
    assert (done.status, done.err) == (0, "")
    with np.load("y.npz") as saved:
        return saved["y"]


@pytest.mark.download
def test_resnet_knows_the_cat(kernelry):
    options = ["--image", CAT, "--normalize", "imagenet", "--top", 5]
    lines = kernelry("run", model_path("resnet18"), *options).out.splitlines()
    assert len(lines) == 5
    assert lines[0].split() == ["class", "285", "probability", "0.967"]


def test_arrays_go_in_and_come_out(kernelry):
    text = "(float[n] a, float[n] b) => (float[n] file, float[n] y) { file = Add(a, b) y = Neg(a) }"
    Path("model.onnx").write_bytes(parsed(text))
    np.save("a.npy", [1.0, 2.0])
    np.save("b=.npy", [10, 20])
    inputs = ["--input", "b=b=.npy", "--input", "a=a.npy"]
    done = kernelry("run", "model.onnx", *inputs, "--output", "out.npz", "--backend", "reference")
    assert done.out.splitlines()[0] == "file  float32[2]  min 11, mean 16.5, max 22"
    with np.load("out.npz") as saved:
        assert {name: y.tolist() for name, y in saved.items()} == {"file": [11, 22], "y": [-1, -2]}


@pytest.mark.parametrize(
    "scores",
    [np.log([[1, 7, 2]]) + 900, [0.1, 0.7, 0.2], np.reshape([0.1, 0.7, 0.2], (1, 3, 1, 1))],
    ids=["logits", "probabilities", "with spare axes"],
)
def test_top_applies_softmax_only_to_what_is_not_probabilities(kernelry, scores):
    write_identity("float[]")
    np.save("x.npy", scores)
    out = kernelry("run", "model.onnx", "--input", "x.npy", "--top", 2).out
    assert out == "class 1  probability 0.700\nclass 2  probability 0.200\n"


def test_top_treats_each_row_of_a_batch(kernelry):
    write_identity("float[]")
    np.save("x.npy", [[0.25, 0.75], [1, 0]])
    out = kernelry("run", "model.onnx", "--input", "x.npy", "--top", 1).out
    assert out == "y[0]\nclass 1  probability 0.750\ny[1]\nclass 0  probability 1.000\n"


@pytest.mark.parametrize(
    ("declaration", "arrange"),
    [
        ("float[n,3,5,6]", lambda x: x.transpose(2, 0, 1)[None] / 255),
        ("float[1,5,6,3]", lambda x: x[None] / 255),
        ("float[2,h,w,3]", lambda x: np.stack([x, x]) / 255),
        ("float[3,h,w]", lambda x: x.transpose(2, 0, 1) / 255),
        ("uint8[1,5,6,3]", lambda x: x[None]),
    ],
)
def test_a_picture_takes_the_inputs_layout(kernelry, rng, declaration, arrange):
    pixels = rng.integers(0, 256, (5, 6, 3), np.uint8)
    got = seen(kernelry, declaration, Image.fromarray(pixels))
    assert got.shape == arrange(pixels).shape
    assert_allclose(got, arrange(pixels), rtol=1e-6)


@pytest.mark.parametrize(
    ("image", "normalization", "expected"),
    [
        (Image.new("RGB", (9, 2), (255, 0, 51)), "signed", [1, -1, -0.6]),
        (Image.new("RGB", (9, 2), (255, 0, 51)), "imagenet", [2.24891, -2.03571, -0.91556]),
        (Image.new("L", (2, 9), 51), "unit", [0.2] * 3),
        (Image.new("I;16", (2, 9), 51 * 257), "none", [51] * 3),
        (Image.new("RGBA", (9, 9), (1, 2, 3, 255)), "none", [1, 2, 3]),
        (Image.new("RGBA", (9, 9), (1, 2, 3, 0)), "none", [255] * 3),
        (Image.new("RGB", (9, 9), (255, 0, 0)).convert("P"), "none", [255, 0, 0]),
        (Image.new("RGB", (9, 9), (60, 60, 60)), "none", [60]),
    ],
)
def test_any_picture_is_converted_resized_and_scaled(kernelry, image, normalization, expected):
    got = seen(kernelry, f"float[1,5,6,{len(expected)}]", image, "--normalize", normalization)
    assert_allclose(got, np.broadcast_to(expected, (1, 5, 6, len(expected))), atol=1e-5)


def test_a_16_bit_pgm_is_scaled(tmp_path):
    (tmp_path / "grey.pgm").write_bytes(b"P5 1 1 65535 " + bytes([51, 51]))
    info = TensorInfo("x", (1, 1, 1), np.dtype("float32"))
    assert read_image(str(tmp_path / "grey.pgm"), info, "none").item() == 51


def test_a_picture_is_turned_upright(kernelry, rng):
    pixels, exif = rng.integers(0, 256, (5, 6, 3), np.uint8), Image.Exif()
    exif[0x0112] = 6  # Orientation: turn clockwise to view
    got = seen(kernelry, "uint8[h,w,3]", Image.fromarray(pixels), exif=exif)
    assert_array_equal(got, np.rot90(pixels, -1))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "required: MODEL"),
        ("absent.onnx", "'absent.onnx': No such file"),
        ("x.npy", "not an ONNX model"),
        ("model.onnx", "takes 'x' float32[1, 1, 5, 6]. Use --input"),
        ("model.onnx --input z=x.npy", "no input 'z'"),
        ("model.onnx --input x=absent.npy", "'absent.npy': No such file"),
        ("model.onnx --input x=image.png", "not a whole .npy file"),
        ("model.onnx --input x=cut.npy", "not a whole .npy file"),
        ("model.onnx --input x=objects.npy", "not a whole .npy file"),
        ("model.onnx --input x=small.npy", "has shape (2,)"),
        ("model.onnx --input x=x.npy --input x.npy", "'x' twice"),
        ("model.onnx --input x=x.npy --image image.png", "exactly one input left"),
        ("model.onnx --input x=x.npy --normalize unit", "applies to a picture"),
        ("model.onnx --input x=x.npy --top 0", "at least 1"),
        ("model.onnx --input x=x.npy --top 1", "[batch, classes]"),
        ("model.onnx --input x=x.npy --backend cpuu", "Did you mean 'cpu'"),
        ("model.onnx --input x=x.npy --output absent/y.npz", "does not exist"),
        ("model.onnx --input x=x.npy --output .", "not a plain file"),
        ("model.onnx --input x=x.npy --output model.onnx", "is the model"),
        ("model.onnx --image absent.png", "'absent.png': No such file"),
        ("model.onnx --image x.npy", "Cannot read the image"),
        ("model.onnx --image cut.png", "Cannot read the image"),
        ("model.onnx --image image.png --normalize imagenet", "is for RGB"),
        ("model.onnx --image image.png --normalize other", "imagenet"),
    ],
)
def test_a_mistake_gives_one_line(kernelry, rng, arguments, words):
    write_identity("float[1,1,5,6]")
    np.save("x.npy", np.ones((1, 1, 5, 6)))
    np.save("small.npy", np.ones(2))
    np.save("objects.npy", np.array([None]))
    Image.fromarray(rng.integers(0, 256, (30, 30), np.uint8)).save("image.png")
    for whole in map(Path, ("x.npy", "image.png")):
        whole.with_stem("cut").write_bytes(whole.read_bytes()[:200])
    done = kernelry("run", *arguments.split())
    assert done.status != 0
    assert (done.out, done.err.count("\n")) == ("", 1)
    assert words in done.err


def test_a_missing_pillow_says_what_to_install(kernelry, monkeypatch):
    write_identity("float[1,3,5,6]")
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert "kernelry[all]" in kernelry("run", "model.onnx", "--image", "image.png").err


def test_a_failed_write_keeps_the_old_file(kernelry, monkeypatch):
    def fill_the_disk(stream, array):
        stream.write(b"half")
        raise OSError(28, "No space left on device")

    write_identity("float[]")
    np.save("x.npy", [1.0])
    Path("y.npz").write_bytes(b"old")
    monkeypatch.setattr(np.lib.format, "write_array", fill_the_disk)
    done = kernelry("run", "model.onnx", "--input", "x.npy", "--output", "y.npz")
    assert (done.status, "No space left" in done.err) == (1, True)
    assert Path("y.npz").read_bytes() == b"old"
    assert {path.name for path in Path().iterdir()} == {"model.onnx", "x.npy", "y.npz"}
