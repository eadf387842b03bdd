"""Which calls leave the device, and what the user is told."""

import numpy as np
import pytest

import kernelry as kr
from kernelry.engine.registry.backends import device_of


def routes(function, *arguments):
    with kr.profile() as profile:
        result = function(*arguments)
    assert result.device == "gpu"
    return result, [record.route for record in profile.records]


def ones(length, dtype=np.float32):
    return np.ones(length, dtype)


@pytest.fixture
def forwarding():
    with kr.flags.override(gpu_cpu_forward=True):
        yield


@pytest.fixture
def override():
    done = []

    def register(name, backend, function):
        kr.register_kernel(name, backend, override=True)(function)
        done.append((name, backend))

    yield register
    for registration in done:
        kr.unregister_kernel(*registration)


def test_a_small_call_does_not_touch_the_device(forwarding, runtime, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "allocate", lambda *_: pytest.fail("the device was used"))
        y, taken = routes(kr.add, [1.0, 2.0], [3.0, 4.0])
    assert (y.numpy().tolist(), y.dtype, taken) == ([4, 6], np.float32, ["small"])
    z, taken = routes(kr.add, y, ones((200, 2)))
    assert (z.numpy()[-1].tolist(), taken) == ([5, 7], ["native"])


def test_the_threshold_and_the_switch(forwarding):
    assert routes(kr.negative, ones(127))[1] == ["small"]
    assert routes(kr.negative, ones(128))[1] == ["native"]
    with kr.flags.override(gpu_cpu_forward_threshold=1000):
        assert routes(kr.negative, ones(128))[1] == ["small"]
    with kr.flags.override(gpu_cpu_forward=False):
        assert routes(kr.negative, ones(1))[1] == ["native"]


def test_small_data_on_the_device_stays_there(forwarding):
    y, taken = routes(kr.negative, kr.sum(ones(200)))
    assert (float(y), taken) == (-200, ["native"])


@pytest.mark.parametrize("small_route", [True, False])
def test_a_wrong_device_kernel_cannot_hide(override, small_route):
    override("Add", "gpu", lambda call: call.inputs["a"].data)
    with kr.flags.override(gpu_cpu_forward=small_route):
        assert kr.add([1.0], [2.0]).numpy().tolist() == [1]


def test_a_failed_shortcut_runs_on_the_device_unless_strict(forwarding, override):
    override("Neg", "cpu", lambda call: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        kr.negative([1.0])
    assert kr.get_backend() == "gpu"
    with kr.flags.override(strict=False), pytest.warns(RuntimeWarning, match="small route"):
        y, taken = routes(kr.negative, [1.0])
    assert (y.numpy().tolist(), taken) == ([-1], ["native"])


def test_a_kernel_that_only_the_device_has_runs_there(forwarding, declare_op):
    declare_op("Same")
    with pytest.raises(kr.KernelNotFoundError, match="Same"):
        kr.run_kernel("Same", {"x": ones(4)})
    kr.register_kernel("Same", "gpu")(lambda call: call.inputs["x"].data)
    y, taken = routes(kr.run_kernel, "Same", {"x": ones(4)})
    assert (y.numpy().tolist(), taken) == ([1] * 4, ["native"])


def test_a_missing_kernel_is_forwarded_also_inside_a_plan(declare_op):
    declare_op("Halve")
    kr.register_kernel("Halve", "reference")(lambda call: call.inputs["x"].data / 2)

    def function(x):
        return x + kr.run_kernel("Halve", {"x": -x})

    with pytest.raises(kr.KernelNotFoundError, match="'gpu' has no Halve kernel"):
        function(kr.asarray(ones(3)))
    with kr.flags.override(fallback="allow"):
        for run in (function, kr.jit(function)):
            y, taken = routes(run, kr.asarray(ones(3)))
            assert (y.numpy().tolist(), taken) == ([0.5] * 3, ["native", "forwarded", "native"])


def test_fallback_names_the_kernel_and_the_dtype():
    x, words = ones(3, np.complex64), "Add kernel of 'gpu' does not take complex64"
    with pytest.raises(kr.KernelNotFoundError, match=words):
        kr.add(x, x)
    with kr.flags.override(fallback="warn"), pytest.warns(RuntimeWarning, match=words):
        y, taken = routes(kr.add, x, x)
    assert (y.numpy().tolist(), y.dtype, taken) == ([2] * 3, np.complex64, ["forwarded"])


@pytest.mark.parametrize("cause", ["device", "flag"])
def test_missing_float64_warns_once_and_narrows_nothing(pretend, monkeypatch, cause):
    monkeypatch.setattr(device_of("gpu"), "warned_of_float64", False)
    pretend(has_float64=cause != "device")
    x = np.array([1 + 1e-12])
    with kr.flags.override(gpu_float64=cause != "flag"):
        with pytest.raises(kr.KernelNotFoundError, match=r"Neg.*no float64"):
            kr.negative(x)
        with kr.flags.override(fallback="allow"):
            with pytest.warns(RuntimeWarning, match=r"Add.*no float64"):
                y, taken = routes(kr.add, x, x)
            assert (y.numpy().tolist(), taken) == ([2 + 2e-12], ["forwarded"])
            assert routes(kr.jit(kr.negative), x)[1] == ["forwarded"]
            assert routes(kr.astype, ones(3), kr.float64)[1] == ["forwarded"]
        assert routes(kr.negative, ones(3))[1] == ["native"]


def test_what_the_kernels_cannot_index_is_forwarded(pretend, rng):
    x = rng.standard_normal((2,) * 9, np.float32)
    pretend(has_int64=False)
    with kr.flags.override(fallback="allow"):
        y, taken = routes(kr.permute_dims, x, tuple(range(9))[::-1])
        assert routes(kr.negative, ones(3, np.int64))[1] == taken == ["forwarded"]
    np.testing.assert_array_equal(y.numpy(), x.T)


def test_logic_and_its_reductions_stay_on_the_device():
    x = np.float32([[0.5, 2, -1], [0.1, 0.2, 0.3]])
    with kr.flags.override(fallback="error", gpu_cpu_forward=False):
        inside = kr.greater(x, 0) & ~kr.greater_equal(x, 1)
        assert inside.numpy().tolist() == [[True, False, False], [True, True, True]]
        assert kr.all(inside, axis=1).numpy().tolist() == [False, True]
        assert kr.any(~inside, axis=0).numpy().tolist() == [False, True, True]
        assert (~kr.asarray([5, -1]) ^ 3).numpy().tolist() == [-7, 3]
