"""Temporaries are freed, buffers are reused, and failures leave the backend usable."""

import numpy as np
import pytest

import kernelry as kr
from kernelry.testing import samples


def as_tensors(inputs):
    return {
        name: tuple(map(kr.asarray, x)) if isinstance(x, tuple) else kr.asarray(x)
        for name, x in inputs.items()
    }


def still_works():
    return kr.add([1.0], [2.0]).numpy().tolist() == [3]


@pytest.mark.parametrize("kernel", kr.list_kernels("gpu"))
def test_a_second_call_adds_exactly_its_result(runtime, kernel):
    for inputs, attrs in samples(kernel)[1:4]:
        dtypes = attrs.get("dtype"), *(getattr(x, "dtype", None) for x in inputs.values())
        if "float64" in map(str, dtypes) and not runtime.limits.has_float64:
            continue
        tensors = as_tensors(inputs)
        kr.run_kernel(kernel, tensors, attrs)
        before = kr.memory()
        y = kr.run_kernel(kernel, tensors, attrs)
        after = kr.memory()
        assert after.num_tensors == before.num_tensors + 1
        # These may share their input's buffer.
        sizes = {y.size * y.dtype.itemsize, *([0] if kernel in ("Reshape", "Cast") else [])}
        assert after.num_bytes - before.num_bytes in sizes
        del y


def test_repeated_calls_make_no_new_buffers(runtime, monkeypatch, rng):
    shapes = ((1, 5, 5, 3), (3, 3, 3, 7), (7,))
    x, filter, bias = (kr.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes)

    def call():
        kr.nn.softmax(kr.fused.conv2d(x, filter, bias, activation="prelu", prelu_weights=bias))
        runtime.pool.collect()

    call()
    spare, memory = runtime.pool.spare_bytes, kr.memory()
    monkeypatch.setattr(runtime.pool, "_create", lambda size: pytest.fail("a new buffer"))
    for _ in range(100):
        call()
    assert (runtime.pool.spare_bytes, kr.memory()) == (spare, memory)


def test_the_pool_keeps_to_its_budget():
    from kernelry_gpu.pool import Pool

    pool = Pool(bytearray, largest=1 << 20, memory=8000)
    for size in range(1, 300):
        pool.returned.append(pool.take(size))
    pool.collect()
    assert 700 < pool.spare_bytes <= 1000
    assert pool.take((1 << 20) - 1)[0] == 1 << 20


def test_a_buffer_that_is_too_large(pretend):
    before = kr.memory()
    with pytest.raises(kr.BackendError, match=r"shape \(1048576, 1048576\).*at most"):
        kr.broadcast_to(1.0, (1 << 20, 1 << 20))
    pretend(largest_buffer=1 << 40)
    with pytest.raises(kr.BackendError, match="at most"):  # 32-bit indices could not reach its end
        kr.broadcast_to(True, (1 << 31,))
    pretend(largest_buffer=1000)
    for function in (kr.negative, kr.jit(kr.negative)):
        with pytest.raises(kr.BackendError, match="at most 1000"):
            function(np.ones(256, np.float32))
    assert still_works()
    assert kr.memory() == before


def test_a_full_device_gives_up_its_spare_buffers_first(runtime, monkeypatch):
    import pyopencl as cl

    from kernelry_gpu.runtime import _Buffer

    real, refusals = _Buffer, [1]

    def scarce(*arguments):
        if refusals[0]:
            refusals[0] -= 1
            code = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
            raise cl.MemoryError(cl._cl._ErrorRecord(msg="", code=code, routine="clCreateBuffer"))
        return real(*arguments)

    assert still_works()
    monkeypatch.setattr("kernelry_gpu.runtime._Buffer", scarce)
    kept = runtime.new_buffer(64)
    assert (kept.size, runtime.pool.spare_bytes) == (64, 0)
    refusals[0] = 2
    with pytest.raises(kr.BackendError, match="memory may be full"):
        kr.negative([1.0])
    assert still_works()


def test_empty_tensors_need_no_empty_buffer_or_launch(launches):
    y = kr.nn.relu(kr.asarray(np.zeros((0, 3), np.float32), device="gpu"))
    assert y.numpy().shape == (0, 3)
    kr.dispose(y)
    assert not launches


def test_sizes_that_keep_changing_share_a_few_buffers():
    from kernelry_gpu.pool import Pool

    created = []
    pool = Pool(created.append, largest=1 << 20, memory=1 << 30)
    with kr.flags.override(strict=False):
        for nbytes in range(4096, 65536, 12):
            size, buffer = pool.take(nbytes)
            assert nbytes <= size <= nbytes * 9 / 8
            pool.returned.append((size, buffer))
    assert len(created) <= 33
