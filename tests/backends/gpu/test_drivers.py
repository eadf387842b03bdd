"""Finding a device, and living with its driver in threads and processes."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

import kernelry as kr
from kernelry.engine.execution.scope import revision
from kernelry.engine.registry.backends import device_of
from kernelry_gpu import devices, programs, sources
from kernelry_gpu import runtime as runtimes


def run(code, **variables):
    script = "import numpy as np, kernelry as kr, os, sys\n" + textwrap.dedent(code)
    command, environment = [sys.executable, "-W", "error", "-c", script], os.environ | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_reading_the_flags_loads_no_driver():
    assert run("kr.flags.gpu_pack; print('pyopencl' in sys.modules)") == "False\n"


def test_without_a_driver_everything_else_works(tmp_path):
    code = """
        try:
            kr.set_backend("gpu")
        except kr.BackendError as error:
            print(error)
        kr.set_backend(["gpu", "cpu"])
        print(kr.get_backend(), kr.add([1], [2]).numpy())
    """
    output = run(code, OCL_ICD_VENDORS=str(tmp_path), OCL_ICD_FILENAMES="")
    assert "pocl-opencl-icd" in output
    assert output.endswith("cpu [3]\n")


@pytest.mark.parametrize("order", [("cpu", "gpu"), ("gpu", "cpu")], ids="-".join)
def test_two_compilers_share_a_process_which_exits_with_work_queued(order):
    code = f"""
        x = np.ones((200, 200), np.float32)
        for name in {order}:
            with kr.use_backend(name):
                print(kr.jit(kr.matmul)(x, x).numpy().max())
        kr.set_backend("gpu")
        results = [kr.matmul(x, x) for _ in range(50)]
    """
    assert run(code, KERNELRY_CACHE_DIR="") == "200.0\n200.0\n"


def test_a_forked_child_gets_an_error_and_exits():
    code = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
        kr.set_backend("gpu")
        x = np.ones((200, 200), np.float32)
        jitted = kr.jit(kr.matmul)
        y = jitted(x, x)
        if os.fork() == 0:
            for use in (y.numpy, lambda: kr.negative(x), lambda: jitted(y, y)):
                try:
                    use()
                except kr.BackendError as error:
                    print("spawn" in str(error))
            with kr.use_backend("cpu"):
                sys.exit(int(jitted(x, x).numpy().max() != 200))
        print(os.wait()[1], y.numpy().max())
    """
    assert run(code) == "True\nTrue\nTrue\n0 200.0\n"


def test_threads_do_not_mix_their_arguments():
    def count(step):
        with kr.use_backend("gpu"), kr.flags.override(gpu_cpu_forward=False):
            total, constant = kr.zeros(3), kr.asarray(float(step))
            for _ in range(1000):
                total = total + constant
            return total.numpy().tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(count, range(8))) == [[1000 * step] * 3 for step in range(8)]


def test_real_and_discrete_gpus_come_first(monkeypatch):
    def device(name, kind, unified, units):
        traits = {"host_unified_memory": unified, "max_compute_units": units}
        return SimpleNamespace(name=name, type=kind, max_clock_frequency=1000, **traits)

    kinds = cl.device_type
    found = [
        device("Simulator", kinds.CPU | kinds.GPU, False, 1),
        device("Big CPU", kinds.CPU, True, 128),
        device("Integrated GPU", kinds.GPU, True, 96),
        device("Small GPU", kinds.GPU, False, 10),
        device("Big GPU", kinds.GPU, False, 80),
    ]
    monkeypatch.setattr(devices, "_all_devices", lambda: found)
    assert devices.candidates("") == found[::-1]
    assert [device.name for device in devices.candidates("big")] == ["Big GPU", "Big CPU"]
    with pytest.raises(kr.BackendError, match=r"'TPU'.*'Integrated GPU'"):
        devices.candidates("TPU")


def test_a_device_that_cannot_build_is_passed_over(runtime, monkeypatch):
    texts = iter(["broken", sources.source("probe", dtype=kr.float32).text(), "broken"])
    monkeypatch.setattr(runtimes, "source", lambda *_, **__: SimpleNamespace(text=texts.__next__))
    monkeypatch.setattr(devices, "candidates", lambda wanted: runtime.context.devices * 2)
    assert runtimes.start("", 0).limits == runtime.limits
    monkeypatch.setattr(devices, "candidates", lambda wanted: runtime.context.devices)
    with pytest.raises(kr.BackendError, match=r"no OpenCL device can run a kernel.*Install"):
        runtimes.start("", 0)


def test_two_devices_in_one_process(runtime):
    if "Portable" not in runtime.context.devices[0].platform.name:
        pytest.skip("asks PoCL for a second device")
    code = """
        kr.flags.gpu_cpu_forward, kr.flags.fallback = False, "error"
        x, twice = np.ones((9, 9), np.float32), kr.jit(lambda x: x + x)
        for name in ("gpu:1", "gpu", "gpu:1"):
            with kr.use_backend(name), kr.profile() as profile:
                x = twice(x)
            print(x.device, profile.records[0].backend)
        print(x.numpy().max())
        from kernelry.cli import main
        main(["backends"])
    """
    lines = run(code, POCL_DEVICES="pthread basic").splitlines()
    assert lines[:4] == ["gpu:1 gpu:1", "gpu gpu", "gpu:1 gpu:1", "8.0"]
    assert any(line.startswith("gpu:1") and "basic" in line for line in lines[4:])


@pytest.fixture
def refusing(runtime, monkeypatch):
    """Makes the driver refuse the programs that hold some text."""
    text = sources.Source.text

    def refuse(part):
        monkeypatch.setattr(
            sources.Source, "text", lambda x: text(x) + "\n#error old driver" * (part in text(x))
        )

    monkeypatch.setattr(
        runtime, "programs", programs.Programs(runtime.context, runtime.queue.device)
    )
    monkeypatch.setattr(device_of("gpu").backend, "_broken", set())
    revision.advance()
    with kr.flags.override(fallback="allow"):
        yield refuse
    revision.advance()


@pytest.mark.parametrize("transform", [kr.jit, lambda f: f], ids=["jit", "eager"])
def test_a_kernel_that_does_not_build_costs_that_kernel_alone(refusing, transform):
    refusing("define MAXIMUM")
    x = np.arange(32, dtype=np.float32).reshape(1, 4, 4, 2)
    function = transform(lambda x: kr.abs(kr.nn.max_pool(kr.negative(x), 2)))
    with pytest.warns(RuntimeWarning, match="(?s)slide kernel.*old driver") as caught:
        results = [function(x)]
    with kr.profile() as profile:
        results.append(function(x))
    assert len(caught) == 1
    assert [record.route for record in profile.records] == ["native", "forwarded", "native"]
    for y in results:
        np.testing.assert_array_equal(y.numpy(), x[:, ::2, ::2])


def test_a_formula_that_does_not_build_runs_op_by_op(refusing):
    refusing("v1;")
    with pytest.warns(RuntimeWarning, match="old driver"), kr.profile() as profile:
        y = kr.jit(lambda x: kr.floor(x) * x)(np.float32([2.5]))
    assert (y.item(), [record.route for record in profile.records]) == (5, ["native"] * 2)


def test_naming_another_device_too_late_is_an_error():
    with kr.flags.override(gpu_device="Abacus"), pytest.raises(kr.BackendError, match="already"):
        kr.negative([1.0])


def test_binaries_are_kept_for_drivers_without_a_cache(runtime, monkeypatch, tmp_path):
    monkeypatch.setattr(programs, "has_src_build_cache", lambda device: False)
    (device,), built, build = runtime.context.devices, [], programs.Programs._from_source
    monkeypatch.setattr(programs.Programs, "_from_source", lambda *a: built.append(1) or build(*a))
    with kr.flags.override(cache_dir=str(tmp_path)):
        runtimes.Runtime(device).probe()
        runtimes.Runtime(device).probe()
        assert len(built) == 1
        (stored,) = tmp_path.rglob("*.kernel")
        stored.write_bytes(stored.read_bytes()[:100])
        runtimes.Runtime(device).probe()
    assert len(built) == 2


def test_an_unusable_cache_folder_stops_neither_pyopencl_nor_the_driver(tmp_path):
    (tmp_path / "file").touch()
    code = """
        os.environ.pop("POCL_CACHE_DIR", None)
        kr.set_backend("gpu")
        print(kr.asarray([1.0], device="gpu").numpy(), "POCL_CACHE_DIR" in os.environ)
    """
    unusable = dict.fromkeys(("XDG_CACHE_HOME", "KERNELRY_CACHE_DIR"), str(tmp_path / "file"))
    assert run(code, **unusable, TMPDIR=str(tmp_path)) == "[1.] False\n"
    assert os.listdir(tmp_path) == ["file"]


USE_GPU = """
kr.flags.gpu_cpu_forward = False
kr.set_backend("gpu")
print(kr.jit(kr.negative)(np.float32([1])).numpy())
"""


def test_pyopencl_keeps_its_own_cache():
    code = """
        import pyopencl, pyopencl.invoker as invoker
        print(type(invoker.invoker_cache).__module__, pyopencl._PYOPENCL_NO_CACHE)
    """
    assert run(USE_GPU + textwrap.dedent(code)) == "[-1.]\n" + run(code)


def test_a_damaged_cache_of_pyopencl_is_passed_by_and_left_to_it(tmp_path):
    run(USE_GPU, XDG_CACHE_HOME=str(tmp_path))
    (database,) = tmp_path.glob("pytools/*.sqlite")
    database.write_text("not a database" * 9)
    code = USE_GPU + "print('pyopencl.invoker' in sys.modules)"
    assert run(code, XDG_CACHE_HOME=str(tmp_path)) == "[-1.]\nFalse\n"


def test_an_upload_outlives_its_array():
    results = [kr.negative(np.full(5000, i, np.float32)) for i in range(50)]
    assert [set(y.numpy().tolist()) for y in results] == [{-i} for i in range(50)]
