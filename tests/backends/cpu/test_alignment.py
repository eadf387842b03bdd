import numpy as np
import pytest

from kernelry_cpu.program.alignment import aligned_empty


@pytest.mark.parametrize("dtype", [np.dtype(code) for code in "?efd"])
@pytest.mark.parametrize("shape", [(), (1,), (3, 5), (2, 0), (1 << 18,)])
def test_new_arrays_start_on_a_cache_line(shape, dtype):
    arrays = [aligned_empty(shape, dtype) for _ in range(20)]
    for number, (array, _) in enumerate(arrays):
        array[...] = number
    for number, (array, address) in enumerate(arrays):
        assert address == array.ctypes.data
        assert address % 64 == 0
        np.testing.assert_array_equal(array, np.full(shape, number, dtype), strict=True)
