"""The generated TopK, beside Python's stable sort."""

import numpy as np
import pytest

import kernelry as kr


def ranks(row, k, largest):
    keys = [(x != x, 0 if x != x else x) for x in row.tolist()]
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=largest)[:k]


def awkward(rng, shape, dtype):
    """Many ties, and the ends of the type's range."""
    if dtype.kind == "f":
        special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, np.finfo(dtype).smallest_subnormal]
        usual = rng.standard_normal(shape).round(1).astype(dtype)
    else:
        special = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0]
        usual = rng.integers(special[0], special[1], shape, dtype)
    return np.where(rng.random(shape) < 0.1, rng.choice(np.array(special, dtype), shape), usual)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint32", "int64"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cpu", "wasm")]
)
def test_ties_nan_and_extremes(rng, name, dtype, largest):
    for shape, k in (((3, 1), 1), ((5, 37), 37), ((2, 3, 64), 17), ((200, 403), 50)):
        x = awkward(rng, shape, np.dtype(dtype))
        x[0].sort()
        x[1] = x[0].flat[0]
        f = kr.jit(lambda x, k=k: kr.run_kernel("TopK", {"x": x}, {"k": k, "largest": largest}))
        with kr.use_backend(name), kr.profile() as profile:
            entries, indices = f(x)
        assert [(r.name, r.reason) for r in profile.records] == [("TopK", "compiled")]
        expected = np.apply_along_axis(ranks, -1, x, k, largest)
        np.testing.assert_array_equal(indices, expected)
        assert np.array_equal(entries, np.take_along_axis(x, expected, -1), equal_nan=True)
