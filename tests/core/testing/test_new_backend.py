import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def python(*arguments, **environment):
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_package_installs_and_passes_its_own_tests(kernelry, tmp_path):
    assert kernelry("new-backend", "my-npu").status == 0
    offline = ("--no-deps", "--no-index", "--no-build-isolation")
    python("pip", "install", *offline, "--target", "site", "./my-npu")
    site = str(tmp_path / "site")
    assert "2 passed" in python("pytest", "my-npu", PYTHONPATH=site)
    for choice in (("--backend", "my-npu"), ("--import", "my-npu/kernelry_my_npu")):
        found = json.loads(python("kernelry", "check", *choice, "--json", PYTHONPATH=site))
        assert [(k["name"], k["verdict"]) for k in found["kernels"]] == [("BatchMatMul", "ok")]


def test_it_works_before_it_is_installed(kernelry):
    listed = json.loads(kernelry("new-backend", "npu", "--json").out)["files"]
    assert sorted(listed) == sorted(p.as_posix() for p in Path().rglob("*") if p.is_file())
    done = kernelry("check", "--import", "npu/kernelry_npu")
    assert done.status == 0 and "BatchMatMul" in done.out


@pytest.mark.parametrize("name", ["taken", "empty", "link", "cpu", "CPU", "../up", "9x", "a b", ""])
def test_it_refuses_a_name_that_is_taken_or_invalid(kernelry, name):
    Path("taken").write_text("mine")
    Path("empty").mkdir()
    Path("link").symlink_to("nowhere")
    done = kernelry("new-backend", name)
    assert (done.status, done.err.count("\n")) == (1, 1)
    assert sorted(p.name for p in Path().rglob("*")) == ["empty", "link", "taken"]
    assert Path("taken").read_text() == "mine"


def test_a_full_disk_leaves_nothing_behind(kernelry, monkeypatch):
    write = Path.write_text

    def fail_at_the_tests(path, *arguments, **options):
        if path.name.startswith("test_"):
            raise OSError(28, "No space left on device")
        return write(path, *arguments, **options)

    monkeypatch.setattr(Path, "write_text", fail_at_the_tests)
    done = kernelry("new-backend", "npu")
    assert done.status == 1 and "No space left" in done.err and not os.listdir()
