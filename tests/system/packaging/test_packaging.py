"""A wheel, and an install from a git URL, run the demo away from the checkout."""

import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from support.requirements import missing, program

ROOT = Path(__file__).resolve().parents[3]
PACKAGES = ("kernelry", "kernelry_cpu", "kernelry_gpu", "kernelry_wasm")


def output_of(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if done.returncode and "No matching distribution found" in done.stderr:
        missing("needs a package index to install from")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The programs of a new virtual environment, which gets no extras."""
    folder = tmp_path_factory.mktemp("venv")
    output_of(sys.executable, "-m", "venv", folder, cwd=folder)
    return folder / ("Scripts" if os.name == "nt" else "bin")


def install_and_run_demo(environment, source, folder):
    output_of(environment / "pip", "install", "--no-compile", source, cwd=folder)
    demo = output_of(environment / "kernelry", "demo", cwd=folder)
    output_of(environment / "pip", "uninstall", "--yes", "kernelry", cwd=folder)
    for backend in ("cpu", "wasm"):
        assert any(line.startswith(backend) and "native" in line for line in demo.splitlines()), (
            demo
        )


def test_tox_tries_every_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = " ".join([*project["dependencies"], *extras["onnx"], *extras["all"]])
    tried = re.findall(r"oldest: (\S+)", (ROOT / "tox.ini").read_text())
    bounds = [f"{name}=={version}" for name, version in re.findall(r"(\w+)>=(\S+)", declared)]
    assert {project["requires-python"].replace(">=", "python"), *bounds} <= set(tried)


def test_wheel(environment, tmp_path):
    output_of(environment / "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("kernelry-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {f"{package}/py.typed" for package in PACKAGES} <= names
    assert {"kernelry_cpu/exporting/model.h", "kernelry_wasm/model.mjs"} <= names
    assert any(name.endswith("licenses/LICENSE") for name in names)
    install_and_run_demo(environment, wheel, tmp_path)


def test_git_url(environment, tmp_path):
    program("git", "git")
    if not (ROOT / ".git").exists():
        missing("needs a git checkout")
    install_and_run_demo(environment, f"git+{ROOT.as_uri()}", tmp_path)
