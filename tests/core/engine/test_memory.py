"""Where a tensor's copies live, and that each is freed exactly once, with no garbage collector."""

import gc
import itertools
import pickle

import numpy as np
import pytest

import kernelry as kr
from support.mock_backend import batch_matmul


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def growth(since):
    return tuple(now - then for now, then in zip(kr.memory(), since, strict=True))


def test_every_copy_is_counted_and_freed(npu):
    npu.implement("Neg", np.negative)
    start = kr.memory()
    x = kr.asarray([1.0] * 4)
    assert growth(start) == (1, 16)
    y = -x
    assert growth(start) == (2, 48)
    y.numpy()
    assert growth(start) == (2, 64)
    del x, y
    assert (growth(start), sorted(npu.freed)) == ((0, 0), [1, 2])


def test_data_moves_only_when_a_kernel_needs_it(npu):
    npu.implement("Add", np.add)
    y = weight = kr.asarray([1.0])
    for _ in range(5):
        y = y + weight
    assert (npu.uploads, npu.downloads) == (1, 0)
    assert (float(y), float(y), npu.downloads) == (6, 6, 1)


def test_a_handle_that_a_kernel_hands_back_is_freed_once(npu):
    kr.register_kernel("Abs", "npu")(lambda call: call.inputs["x"].data)
    x = kr.asarray([3.0])
    y = kr.abs(kr.abs(x))
    kr.dispose(x)
    assert (npu.freed, float(y)) == ([], 3)
    kr.dispose([y, y])
    assert npu.freed == [1]


def test_cached_is_made_once_and_freed_with_the_tensor(npu):
    made = []

    @kr.register_kernel("BatchMatMul", "npu")
    def blocked(call):
        a, b = call.inputs.values()
        flipped = b.cached("flipped", lambda: made.append(1) or npu.allocate(b.numpy().mT))
        return npu.allocate(npu.buffers[a.data] @ npu.buffers[flipped].mT)

    weight = kr.asarray([[1.0, 2.0], [3.0, 4.0]])
    for rows in (1, 2, 3):
        assert kr.matmul(np.ones((rows, 2), np.float32), weight).numpy().tolist() == [[4, 6]] * rows
    assert (made, len(npu.buffers)) == ([1], 1)
    kr.dispose(weight)
    assert not npu.buffers


def test_a_device_of_low_precision_does_not_spoil_the_original(make_backend):
    make_backend(stores=np.float16)
    x = kr.asarray([0.1], device="npu")
    assert (x.device, x.numpy()[0]) == ("npu", np.float32(0.1))


@pytest.mark.parametrize("fails", [False, True])
def test_composed_kernels_free_their_temporaries_on_errors_too(npu, fails):
    npu.implement("BatchMatMul", batch_matmul)
    npu.implement("Prelu", lambda a, b: a * b * (1 // int(not fails)))
    start, errors = kr.memory(), 0
    x, filter = np.ones((1, 4, 4, 2), np.float32), np.ones((2, 2, 2, 3), np.float32)
    for _ in range(10):
        try:
            kr.fused.conv2d(x, filter, [1.0] * 3, activation="prelu", prelu_weights=[2.0] * 3)
        except ZeroDivisionError:
            errors += 1
    assert (errors, growth(start), npu.buffers) == (10 * fails, (0, 0), {})


def test_repeated_fused_calls_leave_nothing(backend):
    x, filter, bias = (kr.ones(shape) for shape in ((1, 6, 6, 3), (3, 3, 3, 5), 5))

    def layer():
        return kr.fused.conv2d(x, filter, bias, activation="prelu", prelu_weights=bias)

    layer()
    start = kr.memory()
    for _ in range(100):
        kr.dispose(layer())
    assert growth(start) == (0, 0)


def test_live_tensors_survive_a_switch(make_backend, backend):
    for name in ("npu", "other"):
        device = make_backend(name)
        device.implement("Add", np.add)
        device.implement("Reshape", lambda x, shape: x.reshape(shape))
    start = kr.memory()
    for first, second in itertools.permutations({backend, "reference", "npu", "other"}, 2):
        with kr.use_backend(first):
            x = kr.add([0.0, 1.0], 1)
            column = kr.reshape(x, (2, 1))
        with kr.use_backend(second):
            kr.dispose(x)
            y = column + 1
        assert (column.device, y.device, y.numpy().tolist()) == (first, second, [[2], [3]])
    del x, column, y
    assert growth(start) == (0, 0)


def test_dispose_walks_containers_and_a_disposed_tensor_says_so(npu):
    npu.implement("Neg", np.negative)
    start = kr.memory()
    x, kept = kr.asarray([1.0]), kr.asarray([2.0])
    nest = {"a": [(x, "text", None), kr.asarray(kept)]}
    nest["itself"] = nest
    kr.dispose(nest)
    assert (growth(start), x.shape, float(kept)) == ((1, 4), (1,), 2)
    for use in (kr.negative, kr.exp, np.asarray, kr.jit(kr.exp), lambda x: x + x):
        with pytest.raises(ValueError, match="was disposed"):
            use(x)


def test_tensors_are_values():
    array = np.zeros(2, np.float32)
    x, borrowed = kr.asarray(array), kr.asarray(array, copy=False)
    assert np.shares_memory(borrowed.numpy(), array)
    array[0] = 1
    np.array(x)[1] = 1
    with pytest.raises(ValueError, match="read-only"):
        x.numpy()[0] = 1
    assert pickle.loads(pickle.dumps(x)).numpy().tolist() == [0, 0]
    assert isinstance(array + x, kr.Tensor) and isinstance(np.float32(2) * x, kr.Tensor)


@pytest.mark.parametrize("gives", ["its own array", "a view", "a new array"])
def test_a_download_is_copied_unless_it_is_new(npu, gives):
    staging, addresses = np.zeros(3, np.float32), []

    def download(data, shape, dtype):
        staging[:] = npu.buffers[data]
        array = {"its own array": staging, "a view": staging[:]}.get(gives, staging.copy())
        addresses.append(array.ctypes.data)
        return array

    npu.download = download
    npu.implement("Neg", np.negative)
    first, second = (kr.negative(np.full(3, x, np.float32)).numpy() for x in (1, 2))
    assert (first.tolist(), second.tolist()) == ([-1] * 3, [-2] * 3)
    assert (first.ctypes.data == addresses[0]) == (gives == "a new array")
