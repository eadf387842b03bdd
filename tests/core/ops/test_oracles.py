"""Most tests rest on `assert_close`, so it must be able to fail."""

import numpy as np
import pytest

from support.oracles import assert_close

WRONG = {
    "small results": ([0.0, 0.0], [1e-6, -2e-6]),
    "a small scalar": (2e-30, 1e-30),
    "beside an outlier": ([1e9, 1.0, 2.0, 4.0], [1e9, 1.0, 2.0, 3.0]),
    "beside an infinity": ([np.inf, 2.0], [np.inf, 1.0]),
    "all should be zero": ([0.0, 1e-9], [0.0, 0.0]),
    "a NaN too many": ([np.nan, 1.0], [1.0, 1.0]),
    "a NaN too few": ([1.0, 1.0], [np.nan, 1.0]),
    "the other infinity": ([-np.inf], [np.inf]),
    "a shape that broadcasts": ([[1.0]], [1.0]),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_result_is_refused(name):
    got, want = WRONG[name]
    with pytest.raises(AssertionError):
        assert_close(np.float32(got), want)


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_the_tolerance_follows_the_scale(scale):
    want = scale * np.array([1.0, -1.0, 0.0, np.nan, np.inf])
    assert_close(want + 1e-5 * scale, want)
    with pytest.raises(AssertionError, match="3 of 5 differ"):
        assert_close(want + 3e-5 * scale, want)
