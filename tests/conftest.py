import os
import shutil
import tempfile
import zlib
from collections import Counter
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import pytest

import kernelry as kr
from kernelry.engine.registry import backends
from kernelry.engine.registry import ops as op_registry
from kernelry.engine.registry.names import built_in_name
from kernelry.testing import runner
from kernelry.testing.cases import cases
from support import no_telemetry  # noqa: F401
from support.mock_backend import Npu
from support.requirements import missing

pytest.register_assert_rewrite("support.routes")
kr.flags.strict = True

# A backend's own switches for sending small calls elsewhere.
SMALL_ROUTE_OFF = {"small_route": False, "cpu_small_call_limit": 0, "gpu_cpu_forward": False}
BACKEND_TESTS = Path(__file__).parent / "backends"
FOLDER_MARKERS = {"generator": "cpu", "cpu": "cpu", "wasm": "wasm", "gpu": "gpu"}


def pytest_addoption(parser):
    parser.addoption(
        "--backend", action="append", help="run the shared tests on this backend; repeatable"
    )
    parser.addoption(
        "--small-route", action="store_true", help="leave the small route on in the shared tests"
    )
    parser.addoption(
        "--declared-dtypes", action="store_true", help="do not repeat samples in other dtypes"
    )
    parser.addoption(
        "--every-dtype", action="store_true", help="check every dtype on each of cpu's targets"
    )
    parser.addoption(
        "--cases", type=int, metavar="N", help="run at most N cases of each test on each backend"
    )


def pytest_configure(config):
    # In the environment, so that subprocesses spare the user's cache too.
    folder = tempfile.mkdtemp(prefix="kernelry-tests-")
    kr.flags.cache_dir = os.environ["KERNELRY_CACHE_DIR"] = folder
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(autouse=True)
def declared_dtypes(request, monkeypatch):
    """For OpenCL on a CPU or in a simulator, where all dtypes take many times as long."""
    if request.config.getoption("declared_dtypes"):
        monkeypatch.setattr(runner, "cases", lambda *given: [forms[:1] for forms in cases(*given)])


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    if "backend" in metafunc.fixturenames and not any("backend" in m.args[0] for m in marks):
        installed = sorted(entry_points(group="kernelry.backends").names)
        names = metafunc.config.getoption("backend") or installed
        metafunc.parametrize("backend", names, indirect=True)


def pytest_itemcollected(item):
    """Marks a test with its `backend` parameter, or else with its folder's backend."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    name = params.get("backend") or params.get("guarded")
    if name not in FOLDER_MARKERS.values() and item.path.is_relative_to(BACKEND_TESTS):
        name = FOLDER_MARKERS.get(item.path.relative_to(BACKEND_TESTS).parts[0])
    if name in FOLDER_MARKERS.values():
        item.add_marker(name)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """For an emulator. A checksum picks the cases, so they are varied and the same on each run."""
    if not (most := config.getoption("cases")):
        return
    seen, dropped = Counter(), set()
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        marks = [name for name in ("cpu", "wasm", "gpu") if item.get_closest_marker(name)]
        test = (item.nodeid.partition("[")[0], *marks)
        seen[test] += 1
        if seen[test] > most:
            dropped.add(item)
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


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
    with kr.use_backend(request.param), kr.flags.override(**off):
        yield request.param


@pytest.fixture
def make_backend():
    """Registers an `Npu` with the given attributes for one test, and returns it."""
    names = []

    def make(name="npu", **attributes):
        instance = Npu(name)
        vars(instance).update(attributes)
        kr.register_backend(name, lambda: instance)
        names.append(name)
        return instance

    yield make
    for name in set(names):
        backends._entries.pop(name).announce_change()


@pytest.fixture
def npu(make_backend):
    """The current backend, with no kernels yet."""
    instance = make_backend()
    with kr.use_backend("npu"):
        yield instance


@pytest.fixture
def declare_op():
    """`kr.register_op` for one test; by default, of `x` and with its shape and dtype."""
    names = []

    def declare(name, inputs=("x",), **traits):
        traits.setdefault("infer", lambda inputs, attrs: (inputs["x"].shape, inputs["x"].dtype))
        kr.register_op(name, inputs, **traits)
        names.append(name)

    yield declare
    for name in set(names):
        del op_registry._ops[name]
        for entry in backends._entries.values():
            entry.kernels.pop(name, None)
            entry.announce_change()
        if shadowed := built_in_name(name):
            shadowed.is_shadowed = False


@pytest.fixture
def rng():
    return np.random.default_rng(0)
