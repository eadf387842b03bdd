"""The README's lines, and examples/classify started by its commands."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.exports.browsers import BROWSERS, report_of
from support.image_models import CAT, model_path
from support.onnx_models import onnx_runtime
from support.requirements import program

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
EXAMPLE = ROOT / "examples" / "classify"
pytestmark = pytest.mark.download


def top_five(pixels):
    image = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    feeds = {"image": np.float32(image.transpose(2, 0, 1)[None])}
    powers = np.exp(onnx_runtime(model_path("resnet18"), feeds)[0][0].astype(float))
    return np.sort(powers / powers.sum())[:-6:-1]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    model_path("resnet18")  # skips where it cannot be fetched
    folder = tmp_path_factory.mktemp("page")
    for file in (CAT, HERE / "visitor.html"):
        shutil.copy(file, folder)
    command = [sys.executable, EXAMPLE / "page.py", "--port=0", "--folder", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.kill()


@pytest.mark.wasm
@pytest.mark.parametrize("browser", BROWSERS)
def test_the_page_classifies_a_photo_on_a_phone(page, browser, tmp_path):
    report = report_of(browser, f"{page}visitor.html", tmp_path / "profile")
    assert report.get("error") is None
    labels, probabilities, bars = zip(*report["top"], strict=True)
    expected = top_five(np.reshape(report["pixels"], (224, 224, 4))[..., :3])
    # The page shows tenths of a percent, from float16 weights.
    np.testing.assert_allclose(probabilities, expected, atol=3e-3)
    np.testing.assert_allclose(bars, expected, atol=1e-2)
    assert re.search("cat|tabby", labels[0])
    assert re.fullmatch(r"Classified in \d+ ms.", report["time"])
    assert "<b>notes.txt" in report["refusal"]
    assert (report["progress"], report["overflow"]) == (1, 0)
    assert report["button"] >= 44


@pytest.mark.wasm
def test_the_readme(kernelry, tmp_path):
    script = re.search(
        r"```js\n(// kernelry (.*?)\n.*?)```", (ROOT / "README.md").read_text(), re.S
    )
    (tmp_path / "resnet18.onnx").symlink_to(model_path("resnet18"))
    assert kernelry(*script[2].split()).status == 0
    (tmp_path / "main.mjs").write_text(script[1])
    assert subprocess.check_output([program("node", "nodejs"), "main.mjs"]) == b"[ 1, 1000 ]\n"


@pytest.mark.cpu
def test_the_c_program_classifies_a_photo(tmp_path):
    program("cc", "gcc")
    model_path("resnet18")
    command = [sys.executable, EXAMPLE / "program.py", CAT, "--folder", tmp_path]
    rows = re.findall(r"(\S+)% (.+)", subprocess.check_output(command, text=True))
    expected = top_five(np.fromfile(tmp_path / "photo.rgb", np.uint8).reshape(224, 224, 3))
    np.testing.assert_allclose([float(row[0]) / 100 for row in rows], expected, atol=6e-4)
    assert re.search("cat|tabby", rows[0][1])
