"""The gpu tests with small shapes, in a simulator that checks bounds and races.

It is slow, so this file runs only when it is named: `tox -e gpu-oclgrind`.
"""

import os
import subprocess
import sys

import pytest

from requirements import program

OPS = ["ops/test_fused_cases.py", "ops/test_conformance.py", "--declared-dtypes"]
RUNS = {
    "ops": (["--max-wgsize", "16"], OPS, "gpu and not (samples and (Conv2D or MatMul))"),
    "plans": (["--max-wgsize", "16"], ["gpu/test_packing.py", "gpu/test_plans.py"], "gpu"),
    "tiles": ([], ["gpu/test_tunings.py"], "each_tile"),
}
SETTINGS = {
    "KERNELRY_GPU_DEVICE": "oclgrind",
    # The race check takes time for every byte that is allocated.
    "OCLGRIND_GLOBAL_MEM_SIZE": "1048576",
    "OCLGRIND_NUM_THREADS": "1",
}


@pytest.mark.parametrize("name", RUNS)
def test_no_fault_is_reported(name, tmp_path, pytestconfig):
    (options, files, selection), log = RUNS[name], tmp_path / "faults.log"
    simulator = [program("oclgrind", "oclgrind"), "--data-races", "--log", log, *options]
    command = [*simulator, sys.executable, "-m", "pytest", "-q", *files, "-k", selection]
    environment = os.environ | SETTINGS | {"PYTEST_ADDOPTS": ""}
    folder = pytestconfig.rootpath / "tests"
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout
    # The simulator logs a fault and carries on.
    assert log.read_text() == ""
