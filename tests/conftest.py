import os
import shutil
import tempfile
from importlib.metadata import entry_points

import numpy as np
import pytest

import kernelry as kr
from requirements import missing

pytest.register_assert_rewrite("routes")
kr.flags.strict = True

# A backend's own switches for sending small calls elsewhere.
SMALL_ROUTE_OFF = {"small_route": False, "cpu_small_call_limit": 0, "gpu_cpu_forward": False}


def pytest_addoption(parser):
    parser.addoption(
        "--backend", action="append", help="run the shared tests on this backend; repeatable"
    )
    parser.addoption(
        "--small-route", action="store_true", help="leave the small route on in the shared tests"
    )


def pytest_configure(config):
    # In the environment, so that subprocesses spare the user's cache too.
    if "cache_dir" in dir(kr.flags):
        folder = tempfile.mkdtemp(prefix="kernelry-tests-")
        kr.flags.cache_dir = os.environ["KERNELRY_CACHE_DIR"] = folder
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    if "backend" in metafunc.fixturenames and not any("backend" in m.args[0] for m in marks):
        installed = sorted(entry_points(group="kernelry.backends").names)
        names = metafunc.config.getoption("backend") or installed
        metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture
def backend(request):
    """The name of each backend under test, made current and with the small route off."""
    try:
        with kr.use_backend(request.param):
            pass
    except kr.BackendError as error:
        if request.config.getoption("backend"):
            raise
        missing(str(error))
    off = {} if request.config.getoption("small_route") else SMALL_ROUTE_OFF
    known = {name: value for name, value in off.items() if name in dir(kr.flags)}
    with kr.use_backend(request.param), kr.flags.override(**known):
        yield request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
