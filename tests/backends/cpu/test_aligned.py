import numpy as np
import pytest

from kernelry_cpu.aligned import address_of, aligned_empty


def test_an_address_is_the_one_that_numpy_reports():
    whole = np.arange(24, dtype=np.float32).reshape(4, 6)
    borrowed = np.frombuffer(bytes(16), np.float32)
    for array in (whole, whole[1:, 2:], whole[::-1], whole.T, whole[:0], np.ones(()), borrowed):
        assert address_of(array) == array.__array_interface__["data"][0]


@pytest.mark.parametrize("shape", [(), (1,), (3, 5), (2, 0), (1 << 18,)])
def test_new_arrays_start_on_a_cache_line(shape):
    arrays = [aligned_empty(shape) for _ in range(20)]
    for number, array in enumerate(arrays):
        array[...] = number
    for number, array in enumerate(arrays):
        assert array.ctypes.data % 64 == 0
        np.testing.assert_array_equal(array, np.full(shape, number, np.float32), strict=True)
