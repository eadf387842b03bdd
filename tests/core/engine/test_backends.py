"""Finding, starting and choosing backends."""

import asyncio
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelry as kr
from support.fresh_process import output_of
from support.mock_backend import Npu

PLUGIN = """
    import kernelry as kr

    class Toy(kr.Backend):
        def __init__(self):
            print("started")
        def upload(self, array):
            return array
        def download(self, data, shape, dtype):
            return data

    kr.flags.define("toy_gain", 1, "A gain.")
    kr.register_kernel("Neg", "toy")(lambda call: call.inputs["x"].data * kr.flags.toy_gain)
"""


def install(folder, source):
    (folder / "toy_backend.py").write_text(textwrap.dedent(source))
    metadata = folder / "toy-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[kernelry.backends]\ntoy = toy_backend:Toy\n")
    return str(folder)


def no_driver():
    raise OSError("no driver")


def test_importing_kernelry_imports_numpy_and_typing_extensions_only():
    code = """
        import sys, numpy.random
        before = set(sys.modules)
        import kernelry
        packages = {name.split(".")[0] for name in set(sys.modules) - before}
        print(packages - sys.stdlib_module_names - {"numpy", "typing_extensions"})
    """
    assert output_of(code) == "{'kernelry'}"


def test_a_plugin_is_found_and_started_on_first_use(tmp_path):
    code = """
        import sys, kernelry as kr
        print("toy" in kr.list_backends(), "toy_backend" in sys.modules, kr.get_backend())
        print(kr.list_kernels("toy"))
        print(float(kr.negative(2.0)), float(kr.exp(0.0)))
    """
    settings = {"KERNELRY_BACKEND": "toy", "KERNELRY_TOY_GAIN": "5"}
    lines = output_of(code, PYTHONPATH=install(tmp_path, PLUGIN), **settings).splitlines()
    assert lines == ["True False toy", "['Neg']", "started", "10.0 1.0"]


@pytest.mark.parametrize("ending", ["raise OSError('no driver')", "raise SystemExit('no driver')"])
def test_a_broken_plugin_harms_nothing_else(tmp_path, ending):
    code = """
        import kernelry as kr
        repr(kr.flags)
        try:
            kr.set_backend("toy")
        except kr.BackendError as error:
            print(error)
        kr.set_backend(["toy", "cpu"])
        print(kr.get_backend(), float(kr.add(1.0, 2.0)))
    """
    folder = install(tmp_path, f"{PLUGIN}\n    {ending}")
    message, after = output_of(code, PYTHONPATH=folder).splitlines()
    assert "importing toy_backend failed" in message and "no driver" in message
    assert after == "cpu 3.0"


def test_a_backend_starts_once_whatever_the_threads(make_backend):
    make_backend()
    started = []
    kr.register_backend("npu", lambda: started.append(1) or Npu("npu"))
    assert "npu" in kr.list_backends() and not started
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: kr.asarray(1.0, device="npu"), range(32)))
    assert started == [1]


@pytest.mark.parametrize(("factory", "words"), [(no_driver, "no driver"), (dict, "kr.Backend")])
def test_a_backend_that_cannot_start_says_why(make_backend, factory, words):
    make_backend()
    kr.register_backend("npu", factory)
    before = kr.get_backend()
    for choice in ("npu", ["nonsense", "npu"]):
        with pytest.raises(kr.BackendError, match=f"'npu' cannot start.*{words}"):
            kr.set_backend(choice)
    assert kr.get_backend() == before
    with kr.use_backend(["npu", "reference"]):
        assert kr.get_backend() == "reference"


def test_an_installed_backend_cannot_be_replaced():
    with pytest.raises(kr.BackendError, match="'cpu' belongs to an installed package"):
        kr.register_backend("cpu", Npu)


def test_set_backend_is_for_the_process_and_use_backend_for_the_thread(make_backend):
    make_backend()
    before = kr.get_backend()
    assert kr.negative(1.0).device == before
    kr.set_backend("npu")
    try:
        assert kr.negative(1.0).device == "npu"
        with kr.use_backend("reference"), ThreadPoolExecutor(1) as pool:
            assert (kr.get_backend(), pool.submit(kr.get_backend).result()) == ("reference", "npu")
    finally:
        kr.set_backend(before)


def test_tasks_keep_their_own_backend_flags_and_profile(make_backend):
    make_backend()

    async def task(name, threads):
        with kr.use_backend(name), kr.flags.override(num_threads=threads), kr.profile() as profile:
            await asyncio.sleep(0)
            y = kr.negative(1.0)
            await asyncio.sleep(0)
            return y.device, kr.flags.num_threads, len(profile.records)

    async def both():
        return await asyncio.gather(task("npu", 3), task("reference", 5))

    assert asyncio.run(both()) == [("npu", 3, 1), ("reference", 5, 1)]
