"""Sizes past 32 bits, impossible allocations, indices out of range, and empty tensors."""

import mmap
import sys
from functools import partial

import numpy as np
import pytest

import kernelry as kr
from kernelry.engine.data.spec import each_input, map_inputs
from kernelry.engine.errors import ArgumentError
from kernelry.engine.execution.dispatch import as_tuple
from kernelry.testing import samples
from support import served
from support.oracles import assert_close

LONG = (1 << 31) + 24
BOTH_WAYS = pytest.mark.parametrize("run", [lambda f: f, kr.jit], ids=["eager", "jit"])


def still_works():
    x = served.image(0)
    assert_close(served.network(x).numpy(), served.expected(x))


@pytest.fixture
def long_tensor():
    """8 GiB of zeros in pages that take no memory, and then 1 to 8."""
    if sys.platform != "linux":
        pytest.skip("needs memory that is not reserved")
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    pages = mmap.mmap(-1, 4 * LONG, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    array = np.frombuffer(pages, np.float32)
    array[-8:] = np.arange(1, 9)
    return kr.asarray(array, copy=False)


def far_end(x):
    rows = kr.reshape(x, (-1, 8))
    return (
        x[-8:] * 2,
        x[LONG - 1 :: -(1 << 31)] + 1,
        kr.take(x, np.array([0, LONG - 2]), axis=0),
        rows[:: rows.shape[0] - 1] @ np.ones((8, 9), np.float32),
        kr.sum(rows[:: rows.shape[0] - 1], axis=1),
        kr.nn.max_pool(kr.reshape(x, (1, 2, LONG // 8, 4)), 1, strides=(1, LONG // 8 - 1)),
    )


def test_elements_past_two_to_the_31_are_reached_or_refused(backend, long_tensor):
    if backend in ("wasm", "gpu"):
        for function in (kr.negative, kr.jit(kr.max)):
            with pytest.raises(kr.BackendError, match=r"(?s)(4 GiB|holds at most).*cpu"):
                function(long_tensor)
    else:
        *got, pooled = (y.numpy().tolist() for y in kr.jit(far_end)(long_tensor))
        assert got == [list(range(2, 18, 2)), [9, 1], [0, 7], [[0] * 9, [36] * 9], [0, 36]]
        assert pooled == [[[[0] * 4] * 2, [[0] * 4, [5, 6, 7, 8]]]]
    still_works()


@pytest.mark.parametrize("backend", ["wasm"], indirect=True)
def test_a_broadcast_longer_than_a_word_is_refused_and_not_wrapped(backend):
    with pytest.raises(kr.BackendError, match="4 GiB"):
        kr.jit(lambda x: kr.sum(kr.broadcast_to(x, ((1 << 32) + 5,))))(np.ones(1, np.float32))


IMPOSSIBLE = {
    "result": lambda x: kr.broadcast_to(x, (1 << 46, 2, 1)) + 1,
    "scratch": lambda x: kr.max(kr.pad(x, ((0, 1 << 46), (0, 0))) @ np.ones((1, 9), np.float32)),
    "beyond 64 bits": lambda x: kr.broadcast_to(x[0], (1 << 32, 1 << 32)),
}


@BOTH_WAYS
@pytest.mark.parametrize("name", IMPOSSIBLE)
def test_an_impossible_allocation_is_an_error_that_harms_nothing(backend, name, run):
    x = np.ones((2, 1), np.float32)
    with pytest.raises((MemoryError, kr.KernelryError), match=r"bytes|4 GiB|Unable to allocate"):
        run(IMPOSSIBLE[name])(x)
    still_works()


@BOTH_WAYS
@pytest.mark.parametrize("index", [5, -6, 1 << 32, -(1 << 32), np.uint64(2**64 - 1)])
def test_an_index_out_of_range_is_refused_and_not_wrapped(backend, index, run):
    x, indices = np.ones((5, 3), np.float32), np.array([index])
    with pytest.raises(IndexError, match=f"index {index} is out of range"):
        run(lambda x: kr.take(x, indices, axis=0) * 2)(x)
    with pytest.raises(IndexError, match=f"index {index} is out of range"):
        run(lambda x, indices: kr.take(x, indices, axis=0) * 2)(x, indices)


@BOTH_WAYS
def test_a_step_longer_than_a_word_is_not_wrapped(backend, run):
    x = np.arange(15, dtype=np.float32).reshape(3, 5)
    for step in ((1 << 32) + 1, -(1 << 70)):
        y = run(lambda x, step=step: x[::step, ::step] + 1)(kr.asarray(x))
        assert y.numpy().tolist() == (x[::step, ::step] + 1).tolist()


def test_an_empty_batch_goes_through_a_model_a_plan_and_eager_calls(backend):
    for form in served.forms():
        assert form(np.zeros((0, 6, 7, 16), np.float32)).shape == (0, 16)


@pytest.mark.parametrize("backend", served.BACKENDS, indirect=True)
def test_any_axis_of_any_native_kernel_may_be_empty(backend):
    def emptied(length, x):
        return x[tuple(slice(0 if n == length else None) for n in x.shape)]

    def first_result(kernel, attrs, inputs):
        return as_tuple(kr.run_kernel(kernel, inputs, attrs))[0]

    compared = set()
    for kernel in kr.list_kernels(backend):
        # A scalar has no axis to empty.
        full, attrs = next(s for s in samples(kernel) if any(x.ndim for x in each_input(s[0])))
        call = partial(first_result, kernel, attrs)
        for length in {n for x in each_input(full) for n in x.shape}:
            inputs = map_inputs(partial(emptied, length), full)
            try:
                with kr.use_backend("reference"):
                    expected = call(inputs).numpy()
            except (kr.ShapeError, ArgumentError):
                continue  # such as the maximum of nothing
            for function in (call, kr.jit(call)):
                np.testing.assert_allclose(function(inputs), expected, 1e-5, strict=True)
            compared.add(kernel)
    # The attributes of these name the lengths, so they fit no emptied input.
    assert set(kr.list_kernels(backend)) - compared <= {"BroadcastTo", "Reshape", "Slice", "TopK"}
    assert "Conv2D" in compared
