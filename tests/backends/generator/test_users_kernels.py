"""A user's kernel keeps its calls, though the backend can now generate code for them."""

from typing import Generic, TypeVar

import numpy as np
import pytest

import kernelry as kr
from kernelry.engine.registry import backends
from kernelry_cpu.backend import CpuBackend
from kernelry_wasm import WasmBackend
from support.plan_steps import BACKENDS


@pytest.fixture
def sevens(monkeypatch):
    """Registers a kernel that gives 7 everywhere, for one test."""

    def register(name, backend, dtypes):
        entry = backends.entry_of(backend)
        monkeypatch.setattr(entry, "kernels", dict(entry.kernels))
        kernel = kr.register_kernel(name, backend, dtypes)
        kernel(
            lambda call: call.backend.upload(
                np.full(call.outputs[0].shape, 7, call.outputs[0].dtype)
            )
        )

    yield register
    monkeypatch.undo()
    for name in BACKENDS:
        backends.entry_of(name).announce_change()


@pytest.mark.parametrize("backend", BACKENDS, indirect=True)
@pytest.mark.parametrize(("name", "function"), [("Sin", kr.sin), ("Add", lambda x: x + x)])
def test_a_name_or_a_dtype_that_has_a_generated_form(backend, sevens, name, function):
    sevens(name, backend, ["float64"])
    for run in (function, kr.jit(function)):
        assert run(kr.asarray(np.ones(3))).numpy().tolist() == [7] * 3


@pytest.mark.parametrize("backend", BACKENDS, indirect=True)
def test_a_product_that_is_reached_through_a_decomposition(backend, sevens):
    sevens("BatchMatMul", backend, ["float64"])
    a, image = kr.asarray(np.ones((4, 4))), kr.asarray(np.ones((1, 4, 4, 4)))
    for function, x, expected in [
        (lambda a: kr.fused.matmul(a, a, a[0]), a, 8),
        (lambda x: kr.nn.conv2d(x, x[:, :1]), image, 7),
    ]:
        for run in (function, kr.jit(function)):
            assert set(run(x).numpy().ravel()) == {expected}


@pytest.mark.parametrize("base", [CpuBackend, WasmBackend])
def test_a_subclass_keeps_its_own_kernels_and_compiles_the_rest(base, sevens):
    kr.register_backend("mine", type("Mine", (base,), {}))
    try:
        sevens("Sin", "mine", ["float32"])
        with kr.use_backend("mine"), kr.flags.override(small_route=False), kr.profile() as profile:
            y = kr.jit(lambda x: kr.sin(x) * x)(np.float32([1, 2]))
        assert y.numpy().tolist() == [7, 14]
        assert [record.reason == "compiled" for record in profile.records] == [False, True]
    finally:
        backends._entries.pop("mine").announce_change()


@pytest.mark.parametrize("backend", ["wasm"], indirect=True)
def test_unregistering_a_built_in_kernel_removes_it_for_every_dtype(backend, sevens):
    sevens("Exp", "wasm", ["float64"])
    kr.unregister_kernel("Exp", "wasm")
    assert "Exp" in kr.list_kernels("wasm")
    kr.unregister_kernel("Exp", "wasm")
    assert "Exp" not in kr.list_kernels("wasm")


def test_a_backend_may_name_generic_first():
    handle = TypeVar("handle")

    class Own(Generic[handle], kr.Backend):
        pass

    assert isinstance(Own[int](), kr.Backend)
