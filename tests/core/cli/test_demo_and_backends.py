import subprocess
import sys

import kernelry as kr

# A process of its own, since a backend cannot be unregistered.
SCRIPT = """
import sys
sys.modules.update(onnx=None, PIL=None)
import kernelry as kr
from kernelry.cli import main

class Plain(kr.Backend):
    forward_to = "reference"
    def upload(self, array): return array.copy()
    def download(self, data, shape, dtype): return data

def unplugged():
    raise RuntimeError("no device found")

kr.register_backend("unplugged", unplugged)
"""


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120)


def rows(done):
    return {line.split()[0]: line for line in done.stdout.splitlines() if line}


def test_the_package_runs_as_a_module():
    assert python("-m", "kernelry", "--version").stdout == f"kernelry {kr.__version__}\n"


def test_an_unknown_command_lists_the_valid_ones(kernelry):
    done = kernelry("dmeo")
    assert (done.status, done.err.count("\n"), "demo" in done.err) == (2, 1, True)


def test_backends_says_why_one_does_not_work():
    done = python("-c", SCRIPT + "sys.exit(main(['backends']))")
    assert done.returncode == 0
    assert rows(done)["cpu"].split()[1:3] == ["(default)", "works"]
    assert "no device found" in rows(done)["unplugged"]


def test_the_demo_needs_no_extras_and_passes_over_a_missing_device():
    done = python("-c", SCRIPT + "sys.exit(main(['demo']))")
    assert (done.returncode, done.stderr) == (0, "")
    assert {"agrees", "ms"} <= set(rows(done)["cpu"].split())
    assert "native" in rows(done)["cpu"]
    assert "no device found" in rows(done)["unplugged"]


def test_only_gpu_needs_pyopencl():
    """It is not installed on Windows for Arm."""
    done = python("-c", SCRIPT + "sys.modules['pyopencl'] = None; sys.exit(main(['backends']))")
    assert "pyopencl does not load" in rows(done)["gpu"]
    assert all("works" in rows(done)[name] for name in ("cpu", "reference", "wasm"))


def test_the_demo_fails_for_a_wrong_or_crashing_backend():
    script = """
kernels = {"wrong": lambda call: call.inputs["a"].data, "crashing": lambda call: 1 / 0}
for name, kernel in kernels.items():
    kr.register_backend(name, Plain)
    kr.register_kernel("Add", name)(kernel)
sys.exit(main(["demo"]))
"""
    done = python("-c", SCRIPT + script)
    assert (done.returncode, done.stderr) == (1, "")
    assert "DIFFERS" in rows(done)["wrong"]
    assert "forwarded" in rows(done)["wrong"]
    assert "ZeroDivisionError" in rows(done)["crashing"]
    assert "agrees" in rows(done)["cpu"]
