"""Where memory may not become executable, cpu computes in NumPy and wasm says why it stops."""

import subprocess
import sys

import numpy as np
import pytest

from support.fresh_process import output_of
from support.onnx_models import parsed
from support.requirements import require_backend

# Linux's PR_SET_MDWE, which cannot be undone, so each test has a process of its own.
LOCK = "assert ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0"
START = f"""
import ctypes, warnings
import numpy as np
import kernelry as kr

def lock():
    {LOCK}

x = np.ones((99, 99), np.float32)
"""


@pytest.fixture(scope="module", autouse=True)
def kernel_can_forbid_it():
    if subprocess.run([sys.executable, "-c", f"import ctypes; {LOCK}"]).returncode:
        pytest.skip("needs Linux 6.3 or later")


CALLS = {
    "eager": "kr.matmul(x, x).numpy()[0, 0]",
    "positions": "kr.argmax(np.eye(100, 100, 99, np.float32).repeat(99, 0), axis=1).numpy()[0]",
    "jit": "kr.jit(lambda y: kr.nn.relu(y @ x))(x).numpy()[0, 0]",
    "model": "kr.load(path).run({'x': x})['y'][0, 0]",
}
# What a process has done before it is locked.
BEFORE = {"nothing": "", "a product": "kr.matmul(x[:70, :60], x[:60, :65])"}


@pytest.mark.parametrize("before", BEFORE)
@pytest.mark.parametrize("first", CALLS)
def test_cpu_computes_in_numpy_and_says_so_once(tmp_path, first, before):
    text = "(float[99, 99] x) => (float[99, 99] y) { y = MatMul(x, w) }"
    (path := tmp_path / "model.onnx").write_bytes(parsed(text, w=np.ones((99, 99), np.float32)))
    code = f"""
path = {str(path)!r}
{BEFORE[before]}
lock()
with warnings.catch_warnings(record=True, action="always") as said:
    print(*map(int, [{CALLS[first]}, {", ".join(CALLS.values())}]))
with kr.profile() as profile:
    kr.jit(kr.matmul)(x, x)
print(*{{record.backend for record in profile.records}})
print(*(warning.message for warning in said), sep="\\n")
"""
    results, place, warning = output_of(START + code).splitlines()
    assert (results, place) == ("99 99 99 99 99", "reference")
    assert "computes in NumPy" in warning and "executable" in warning


def test_cpu_loads_nothing_from_the_disk_cache(tmp_path):
    code = "warnings.simplefilter('ignore'); print(kr.matmul(x, x).numpy()[0, 0])"
    for lock in ("", "lock(); "):
        assert output_of(START + lock + code, KERNELRY_CACHE_DIR=str(tmp_path)) == "99.0"
        assert list(tmp_path.rglob("*.kernel"))


def test_cpu_keeps_the_code_that_it_loaded_before():
    code = "f = kr.jit(kr.matmul); f(x, x); lock(); print(f(x, x).numpy()[0, 0])"
    assert output_of(START + code) == "99.0"


@pytest.mark.parametrize(("before", "chosen"), [("", "cpu"), ("kr.set_backend('wasm')", "wasm")])
@pytest.mark.wasm
def test_wasm_says_why_it_cannot_run(before, chosen):
    code = f"""
{before}
lock()
kr.set_backend(["wasm", "cpu"])
try:
    with kr.use_backend("wasm"):
        kr.matmul(x, x)
except kr.BackendError as error:
    print(kr.get_backend(), error)
"""
    printed = output_of(START + code)
    assert printed.startswith(chosen) and "make memory executable" in printed


@pytest.mark.gpu
def test_gpu_computes_or_gives_way():
    require_backend("gpu")
    code = """
lock()
warnings.simplefilter("ignore")
kr.set_backend(["gpu", "cpu"])
print(kr.matmul(x, x).numpy()[0, 0])
"""
    assert output_of(START + code) == "99.0"
