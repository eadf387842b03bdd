"""The gpu tests with small shapes, in a simulator that checks bounds and races.

It is slow, so this file runs only when it is named: `tox -e gpu-oclgrind`.
"""

import os
import subprocess
import sys

import pytest

from support.requirements import program

OPS = ["shared/test_conformance.py", "--declared-dtypes"]
NO_LARGE_PRODUCTS = ["-k", "not (samples and (Conv2D or MatMul))"]
NO_LONG_ROWS = ["-k", "not long_attention"]
NO_LONG_SUMS = ["-k", "not long and not compute_unit and not 32_bits"]
RUNS = {
    "ops": (["--max-wgsize", "16"], [*OPS, *NO_LARGE_PRODUCTS]),
    "fused": (["--max-wgsize", "16"], ["shared/test_fused_cases.py"]),
    "plans": (["--max-wgsize", "16"], ["gpu/test_packing.py", "gpu/test_plans.py", *NO_LONG_ROWS]),
    "tiles": ([], ["gpu/test_tunings.py::test_each_tile"]),
    "fusion": (
        ["--max-wgsize", "64"],
        ["gpu/test_fusion.py", "gpu/test_filling.py", *NO_LONG_SUMS],
    ),
}
SETTINGS = {
    "KERNELRY_GPU_DEVICE": "oclgrind",
    # The race check takes time for every byte that is allocated.
    "OCLGRIND_GLOBAL_MEM_SIZE": "1048576",
    "OCLGRIND_NUM_THREADS": "1",
}


@pytest.mark.parametrize("name", RUNS)
def test_no_fault_is_reported(name, tmp_path, pytestconfig):
    (options, tests), log = RUNS[name], tmp_path / "faults.log"
    simulator = [program("oclgrind", "oclgrind"), "--data-races", "--log", log, *options]
    command = [*simulator, sys.executable, "-m", "pytest", "-q", "-m", "gpu", *tests]
    environment = os.environ | SETTINGS | {"PYTEST_ADDOPTS": ""}
    folder = pytestconfig.rootpath / "tests" / "backends"
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout
    # The simulator logs a fault and carries on.
    assert log.read_text() == ""
