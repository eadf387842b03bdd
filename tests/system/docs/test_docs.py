"""The examples in the manual and in examples/ run as written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kernelry as kr
from support import image_models
from support.requirements import require_backend

ROOT = Path(__file__).resolve().parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# test_chat.py runs those two, on a model that needs no download.
EXAMPLES = sorted(x for x in ROOT.glob("examples/*.py") if x.stem not in ("chat", "llama"))


def python_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def printed_by(page):
    """A block of text that directly follows a block of Python is what that prints."""
    blocks = re.findall(
        r"^```python\n(?:(?!```).*\n)*```\n\n```text\n((?s:.*?))^```", page.read_text(), re.M
    )
    return "".join(blocks)


def case(path, code):
    """Code that names gpu runs where there is a driver."""
    return pytest.param(path, id=path.name, marks=[pytest.mark.gpu] if '"gpu"' in code else [])


def run(script, folder, **variables):
    command, environment = [sys.executable, script], os.environ | variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("page", [case(p, python_of(p)) for p in PAGES if python_of(p)])
def test_page(page, tmp_path):
    code = python_of(page)
    for name in image_models.NAMES:
        if f"{name}.onnx" in code:
            (tmp_path / f"{name}.onnx").symlink_to(image_models.model_path(name))
    if "cat.png" in code:
        (tmp_path / "cat.png").symlink_to(image_models.CAT)
    (tmp_path / "page.py").write_text(code)
    printed = run("page.py", tmp_path)
    if shown := printed_by(page):
        assert printed == shown


@pytest.mark.download
def test_one_command_writes_the_model_that_the_pages_use(tmp_path):
    image_models.model_path("resnet18")  # skips without the hub
    texts = [page.read_text(encoding="utf-8") for page in PAGES]
    commands = [re.findall(r"python (benchmarks/make_models.py [^`\n]*)", text) for text in texts]
    (command,) = {x for found in commands for x in found if "resnet18" in x}
    for page, text in zip(PAGES, texts, strict=True):
        if "resnet18.onnx" in text and page.name != "performance.md":
            assert command in text or "(models.md#a-model-to-try)" in text, page.name

    script, *arguments = command.split()
    subprocess.run([sys.executable, ROOT / script, *arguments], cwd=tmp_path, check=True)
    assert [x.name for x in kr.load(tmp_path / "resnet18.onnx").inputs] == ["image"]


@pytest.mark.parametrize(("page", "second"), [("README.md", "wasm"), ("docs/gpu.md", "cpu")])
def test_without_a_driver_a_page_takes_its_second_choice(page, second, tmp_path):
    (tmp_path / "page.py").write_text(python_of(ROOT / page))
    printed = run("page.py", tmp_path, OCL_ICD_VENDORS=str(tmp_path), OCL_ICD_FILENAMES="").split()
    assert second in printed
    assert "gpu" not in printed


@pytest.mark.parametrize("script", [case(path, path.read_text()) for path in EXAMPLES])
def test_example(script, tmp_path):
    if '"gpu"' in script.read_text():
        require_backend("gpu")
    run(script, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_every_flag_is_documented():
    listing = "import kernelry as kr; print(*dir(kr.flags))"
    names = subprocess.check_output([sys.executable, "-c", listing], text=True).split()
    manual = "".join(page.read_text() for page in PAGES)
    flags = [name for name in names if not callable(getattr(kr.flags, name))]
    assert [name for name in flags if f"`{name}`" not in manual] == []
