"""Assignment in place: that it makes no copy, and that nothing can tell."""

import threading
import tracemalloc
import warnings
import weakref

import numpy as np
import pytest

import kernelry as kr
from kernelry.engine.data.dtypes import ALL

X = np.arange(24, dtype=np.float32).reshape(4, 6)


def address(x):
    return x.numpy().ctypes.data


def fill(x):
    x[0] = 1
    for i in range(1, 4):
        x[i] = x[i - 1] * 2
        x[i, :] += x[0]
        x[i, i] = x[i - 1, i] + 1
        x[np.int64(i), ::-2] = 0.5
        x[[i, 0], [1, 2]] += 3
        x[[i]] -= np.ones(x.shape[1])


def test_filling_allocates_no_second_matrix(backend):
    expected = np.zeros((2000, 128), np.float32)
    x = kr.zeros(expected.shape)
    fill(x)  # compiles, and brings x to the host
    tracemalloc.start()
    try:
        fill(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    fill(expected)
    fill(expected)
    np.testing.assert_array_equal(x, expected, strict=True)
    assert peak < x.nbytes / 4
    assert not x._storage.copies  # nor did the device get all of it


@pytest.mark.parametrize(
    "make",
    [
        lambda: kr.asarray(X),
        lambda: kr.zeros(X.shape),
        lambda: kr.asarray(X) + 1,
        lambda: kr.asarray(X.ravel()).reshape(4, 6),
        lambda: kr.asarray(X)[:],
    ],
)
def test_even_the_first_assignment_is_in_place(make):
    x = make()
    before = address(x)
    for _ in range(2):
        fill(x)
        x[x > 3] = 0
        x @ x.T  # may leave packed copies
        assert address(x) == before
    assert not x.numpy().flags.writeable


SHARERS = [
    kr.Tensor.copy,
    kr.Tensor.numpy,
    np.asarray,
    lambda x: x.reshape(-1),
    lambda x: x.T,
    lambda x: x[1:],
    lambda x: x[...],
    lambda x: x.numpy()[1:, ::2],
    lambda x: x.numpy().base,
    lambda x: memoryview(x.numpy()),
    lambda x: kr.asarray(x.numpy(), copy=False),
    lambda x: kr.broadcast_to(x, x.shape),
    lambda x: x.to_device("reference"),
]
if np.lib.NumpyVersion(np.__version__) >= "2.1.0":
    SHARERS.append(lambda x: np.from_dlpack(x, copy=False))


def test_random_programs_agree_with_a_model_that_always_copies(rng):
    pairs, seen = [(kr.asarray(X), X.copy())], []
    for step in range(2000):
        x, model = pairs[rng.integers(len(pairs))]
        action = rng.random()
        if action < 0.6:
            i, j = rng.integers(-4, 4, 2).tolist()
            index = [i, (i, j), np.s_[i:, ::-2], [i, j], model > step - 20, ...][rng.integers(6)]
            other, its_model = pairs[rng.integers(len(pairs))]
            x[index] = other[index] if step % 2 else step
            model[index] = its_model[index].copy() if step % 2 else step
        elif action < 0.7:
            twin = x.copy() if step % 2 else x.reshape(-1).reshape(X.shape)
            pairs.append((twin, model.copy()))
            del twin
        elif action < 0.8:
            seen.append(SHARERS[rng.integers(len(SHARERS))](x))
            seen[-1] = seen[-1], np.array(seen[-1])
        elif action < 0.9:
            del seen[:1]
        elif len(pairs) > 1:
            del pairs[rng.integers(len(pairs))]
        assert all(np.array_equal(y, expected) for y, expected in pairs + seen), step


def test_memory_that_is_lent_is_never_written(tmp_path):
    np.save(tmp_path / "x.npy", X)
    array, data = X.copy(), X.tobytes()
    for lend in (
        lambda: array,
        lambda: array[1:],
        lambda: np.frombuffer(data, X.dtype),
        lambda: np.load(tmp_path / "x.npy", mmap_mode="r+"),
    ):
        x = kr.asarray(lend(), copy=False)
        x[0] = x[1] = -1
    assert array.flags.writeable
    for kept in (array, np.frombuffer(data, X.dtype), np.load(tmp_path / "x.npy")):
        np.testing.assert_array_equal(kept.ravel(), X.ravel())


def test_copies_on_a_device_do_not_outlive_an_assignment(backend):
    x, expected = kr.asarray(X), X.copy()
    for i in range(3):
        x[i] = expected[i] = -i
        np.testing.assert_array_equal(x @ x.T, expected @ expected.T)


def test_caches_and_jit_notice_an_assignment():
    x = kr.asarray(X)
    x[0] = 0
    cache = weakref.WeakKeyDictionary({x._storage: "known"})
    x[0] = 1
    assert x._storage not in cache
    with kr.use_backend("reference"):
        graph = kr.graph.trace(lambda y: x[0] * y, 1.0)
        state = {"x": x}
        first_row = kr.jit(lambda y: state["x"][0] * y)
        for value in range(2, 6):
            x[0] = value
            assert first_row(1.0).tolist() == [value] * 6
        assert graph(1.0).tolist() == [1] * 6


def test_another_thread_sees_whole_values_that_stay():
    x, done, taken = kr.zeros(200_000), threading.Event(), []

    def watch():
        while len(taken) < 50:
            y = x.copy()
            taken.append((y, float(y[0])))
            done.wait(1e-4)

    watcher = threading.Thread(target=watch)
    watcher.start()
    count = 0
    while watcher.is_alive():
        x[::-1] = count = count + 1
    assert len(taken) == 50
    assert all((y.numpy() == first).all() for y, first in taken)


class Interrupting:
    def __index__(self):
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("index", "value", "error"),
    [
        (4, 0, kr.IndexingError),
        ([0, 4], 0, kr.IndexingError),
        (np.uint64([2**64 - 1]), 0, kr.IndexingError),
        (np.zeros(0, bool), 0, kr.IndexingError),
        (np.s_[::0], 0, kr.IndexingError),
        (0, [1, 2], kr.ShapeError),
        ((0, 0), np.int8([1, 2]), kr.ShapeError),
        (0, [1, 2, 3, 4, 5, 300], kr.KernelryError),
        ([0], 300, kr.KernelryError),
        (0, 1j, kr.DTypeError),
        (np.s_[: Interrupting()], 0, KeyboardInterrupt),
    ],
)
def test_a_failed_assignment_changes_nothing(index, value, error):
    x = kr.asarray(X, kr.int8)
    x[0, 0] = 0
    with pytest.raises(error):
        x[index] = value
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize("dtype", ALL)
def test_values_convert_as_they_do_for_the_kernels(dtype):
    def outcome(index, value):
        x = kr.zeros(2, dtype=dtype)
        try:
            x[index] = value
        except kr.KernelryError as error:
            return type(error)
        assert x[0].numpy().dtype is x[0].dtype is dtype
        return x.numpy().tobytes()

    numbers = [True, -1, 300, 2**40 + 1, 2**70, -1.5, 1e5, 1e30, 1e300, 1e-300, np.nan, 1j]
    with warnings.catch_warnings(action="error"):
        for value in (*numbers, np.float64(2.5), np.ones((1, 1), dtype), kr.asarray([3])):
            for index in (0, slice(1), [0]):
                with kr.profile():
                    expected = outcome(index, value)
                assert outcome(index, value) == expected, (index, value)


def test_profiles_and_users_kernels_get_their_calls():
    x, calls = kr.asarray(X), []
    x[0] = x[1]
    with kr.profile() as profile:
        x[0] = x[1]
    assert {"Slice", "Scatter"} <= {record.name for record in profile.records}
    for name in ("Slice", "Scatter"):
        kr.register_kernel(name, "cpu", override=True)(
            lambda call: calls.append(call.name) or np.zeros(*call.outputs[0])
        )
    try:
        x[0] = x[1]
    finally:
        for name in ("Slice", "Scatter"):
            kr.unregister_kernel(name, "cpu")
    assert calls == ["Slice", "Scatter"]


def test_fallback_still_objects(npu):
    x = kr.asarray(X)
    x[0] = 0
    with kr.flags.override(fallback="error"):
        with pytest.raises(kr.KernelNotFoundError):
            x[0]
        with pytest.raises(kr.KernelNotFoundError):
            x[0] = 1
