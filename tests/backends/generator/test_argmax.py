"""The generated ArgMax and ArgMin, against NumPy."""

import numpy as np
import pytest

import kernelry as kr


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize(
    ("shape", "axis", "backend_name"),
    [
        ((2, 21, 37, 41), 1, "cpu"),
        ((1013, 21), 1, "cpu"),
        ((3, 7, 5), 1, "cpu"),
        ((150, 33), 0, "cpu"),
        ((40, 1), 1, "cpu"),
        ((3, 5), None, "cpu"),
        ((3, 1000), 1, "reference"),
    ],
)
def test_ties_and_nans_go_to_the_first(name, shape, axis, backend_name, rng):
    kinds = np.float32([-np.inf, -0.0, 0.0, 1, 2, np.inf, np.nan])
    x = rng.choice(kinds, shape, p=[0.03, 0.2, 0.2, 0.3, 0.21, 0.03, 0.03])
    with kr.flags.override(cpu_small_call_limit=0, num_threads=3), kr.profile() as profile:
        y = getattr(kr, name)(x, axis=axis)
    np.testing.assert_array_equal(y.numpy(), getattr(np, name)(x, axis=axis), strict=True)
    assert [record.backend for record in profile.records] == [backend_name]
