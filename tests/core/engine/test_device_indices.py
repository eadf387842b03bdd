"""Several devices of one backend, selected as "NAME:N"."""

import json
import os
import pickle

import numpy as np
import pytest

import kernelry as kr
from kernelry import onnx_backend
from kernelry.engine.registry import backends
from kernelry.testing import check_backend
from support.fresh_process import output_of
from support.mock_backend import Npu, routes_of
from support.onnx_models import parsed

X = np.float32([1, 2])
NEGATION = "(float[2] x) => (float[2] y) { y = Neg(x) }"
PLUGIN = """
import kernelry as kr

class Toy(kr.Backend):
    def __init__(self, index=0): self.index = index
    def upload(self, array): return array
    def download(self, data, shape, dtype): return data
    def can_compile(self, node): return True
    def compile(self, graph): return lambda x: (x * 0 + self.index,)

kr.register_kernel("Neg", "toy")(lambda call: -call.inputs["x"].data)
"""


class Cards(Npu):
    """No two have an address in common, so another device's handle is a KeyError."""

    def __init__(self, index=0):
        super().__init__(self.list_devices()[index])
        self._addresses = iter(range(1000 * index + 1, 1000 * index + 1000))

    def list_devices(self):
        return ["Left", "Right"]


def kernel(function):
    return lambda call: call.backend.allocate(
        np.asarray(function(call.backend.buffers[call.inputs["x"].data]))
    )


def instance(name):
    return backends.device_of(name).backend


@pytest.fixture
def register(make_backend):
    def register(factory, name="npu"):
        make_backend(name)  # for its cleaning up
        kr.register_backend(name, factory)
        kr.register_kernel("Neg", name, ["float32"])(kernel(np.negative))

    return register


@pytest.fixture
def cards(register):
    register(Cards)


def test_tensors_move_between_devices_and_are_freed_on_each(cards):
    before = kr.memory().num_bytes
    with kr.use_backend(["npu:2", "npu:1", "npu"]):
        y, routes = routes_of(kr.negative, X)
    assert (y.device, routes) == ("npu:1", [("Neg", "npu:1", "native")])
    with kr.use_backend("npu"):
        z = kr.negative(y)
    assert kr.memory().num_bytes - before == 4 * X.nbytes  # y on both and the host, and z
    assert (z.device, z.numpy().tolist()) == ("npu", [1, 2])
    del y, z
    assert instance("npu").buffers == instance("npu:1").buffers == {}


def test_index_zero_is_reported_as_the_plain_name(cards):
    x = kr.asarray(X, device="npu:0")
    assert x.device == "npu" and instance("npu:0") is instance("npu")
    assert kr.asarray(x, device="npu:0", copy=False) is x
    assert kr.astype(x, x.dtype, device="npu:0", copy=False) is x
    assert kr.load(parsed(NEGATION), backend="npu:0")(x).device == "npu"
    with kr.use_backend("npu:0"):
        assert kr.get_backend() == "npu"


@pytest.mark.parametrize("index", ["", "x", "-1", "+1", " 1", "01", "1.0", "\u0661", "9" * 20])
def test_a_malformed_index_is_refused(cards, index):
    for function in (kr.set_backend, kr.list_kernels):
        with pytest.raises(kr.BackendError, match="is not the index of a device"):
            function(f"npu:{index}")


@pytest.mark.parametrize("factory", [Cards, lambda index=0: Cards(index % 2)])
def test_an_index_out_of_range_lists_the_devices(register, factory):
    register(factory)
    with pytest.raises(kr.BackendError, match=r"'npu:2'.*npu \(Left\), npu:1 \(Right\)"):
        kr.set_backend("npu:2")


def test_a_factory_without_an_index_has_one_device(register):
    register(lambda: Cards())
    with pytest.raises(kr.BackendError, match="'npu' has one device"):
        kr.set_backend("npu:1")
    assert backends.devices_of("npu") == {"npu": None}


def test_a_device_works_though_the_first_does_not(register):
    register(lambda index=0: Cards(index) if index else 1 / 0)
    assert kr.ones(2, device="npu:1").device == "npu:1"
    with pytest.raises(kr.BackendError, match="'npu:2' cannot start"):
        kr.set_backend("npu:2")


@pytest.mark.parametrize("older", [None, ["a"], lambda: "ab", lambda: [1, 2], lambda bus: ["a"]])
def test_list_devices_may_be_something_else(make_backend, older):
    make_backend(list_devices=older)
    assert backends.devices_of("npu") == {"npu": None}


def test_a_registered_name_keeps_its_colon(cards, register):
    negative = kr.jit(kr.negative)
    with kr.use_backend("npu:1"):
        negative(X)
        for name in ("npu:0", "npu:1", "usb:left"):
            register(lambda name=name: Npu(name), name)
            assert (kr.ones(2, device=name).device, instance(name).name) == (name, name)
        assert negative(X).numpy().tolist() == [-1, -2] and instance("npu:1").downloads == 1
    assert backends.devices_of("npu") == {"npu": "Left"}


def test_kernels_and_overrides_serve_every_device_and_its_plans(cards):
    negative = kr.jit(kr.negative)

    def results():
        for name in ("npu", "npu:1"):
            with kr.use_backend(name):
                yield from ((y.device, float(y[1])) for y in (negative(X), kr.negative(X)))

    assert [*results()] == [("npu", -2)] * 2 + [("npu:1", -2)] * 2
    kr.register_kernel("Neg", "npu:1", override=True)(kernel(np.square))
    assert {value for _, value in results()} == {4}
    kr.unregister_kernel("Neg", "npu:0")
    assert {value for _, value in results()} == {-2}
    assert kr.list_kernels("npu:1") == ["Neg"] and "npu:1" not in kr.list_backends()


def test_a_backend_forwards_to_a_device(cards, make_backend):
    make_backend("front", forward_to="npu:1")
    with kr.use_backend("front"):
        assert routes_of(kr.negative, X)[1] == [("Neg", "npu:1", "forwarded")]
    make_backend("front", forward_to="cpu:0")
    with kr.use_backend("front"):
        assert routes_of(kr.jit(kr.exp), X)[1] == [("Exp", "cpu", "forwarded")]
    make_backend("front", forward_to="front:0")
    with kr.use_backend("front"), pytest.raises(kr.BackendError, match="in a circle"):
        kr.exp(X)


def test_models_pickles_and_sessions(cards):
    pinned = pickle.loads(pickle.dumps(kr.load(parsed(NEGATION), backend="npu:1")))
    assert routes_of(pinned, X)[1] == [("Neg", "npu:1", "native")]
    session = kr.load(parsed(NEGATION)).session({"x": "y"})
    for name, feeds in [("npu", {"x": X}), ("npu:1", {}), ("npu", {})]:
        with kr.use_backend(name):
            assert routes_of(session.run, feeds)[1] == [("Neg", name, "native")]
    assert session.state["x"].tolist() == [-1, -2]


def test_other_interfaces_know_the_devices(cards):
    assert {"npu", "npu:1"} <= set(kr.__array_namespace_info__().devices())
    assert [onnx_backend.supports_device(f"npu:{i}") for i in "12x"] == [True, False, False]
    report = check_backend("npu:1")
    assert report and report.backend == "npu:1" and not instance("npu").uploads


def test_the_commands_list_and_take_devices(cards, kernelry):
    with kr.use_backend("npu:1"):
        lines = kernelry("backends").out.splitlines()
        first = json.loads(kernelry("backends", "--json").out)["backends"][0]
    assert [line.split()[:4] for line in lines[1:3]] == [
        ["npu", "works", "Left:", "1"],
        ["npu:1", "(default)", "works", "Right:"],
    ]
    assert (first["name"], first["default"], first["kernels"]) == ("npu", True, ["Neg"])
    listed = [(x["name"], x["description"], x["default"]) for x in first["devices"]]
    assert listed == [("npu", "Left", False), ("npu:1", "Right", True)]
    assert json.loads(kernelry("check", "--backend", "npu:1", "--json").out)["backend"] == "npu:1"
    assert "no device 'npu:2'" in kernelry("check", "--backend", "npu:2").err


@pytest.mark.parametrize(("name", "expected"), [("toy:0", "toy 0.0"), ("toy:3", "toy:3 3.0")])
def test_the_environment_selects_a_device_of_an_installed_backend(tmp_path, name, expected):
    (tmp_path / "toy_backend.py").write_text(PLUGIN)
    (metadata := tmp_path / "toy-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[kernelry.backends]\ntoy = toy_backend:Toy\n")
    code = """
        import kernelry as kr
        x = kr.ones(1)
        print(x.device, kr.jit(kr.negative)(x).numpy()[0])  # compiled: the kernel is its own
        kr.register_kernel("Abs", "toy:1")(lambda call: call.inputs["x"].data * 7)
        print(kr.jit(kr.abs)(x).numpy()[0])  # not compiled: the kernel is a user's
    """
    lines = output_of(code, PYTHONPATH=str(tmp_path), KERNELRY_BACKEND=name).splitlines()
    assert lines == [expected, "7.0"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_new_locks(cards):
    device = backends.device_of("npu:1")
    inherited = device.lock
    if not (child := os.fork()):
        os._exit(device.lock is inherited)
    assert os.waitpid(child, 0)[1] == 0
