"""Ops that move elements, against the NumPy functions of the same meaning."""

import numpy as np
import pytest

import kernelry as kr
from support.routes import run

X = np.arange(105, dtype=np.float32).reshape(3, 1, 5, 7)
# One expression serves both libraries.
CALLS = [
    ("Reshape", lambda xp, x: xp.reshape(x, (7, -1))),
    ("Reshape", lambda xp, x: xp.squeeze(x, 1)),
    ("Reshape", lambda xp, x: xp.squeeze(x)),
    ("Reshape", lambda xp, x: xp.expand_dims(x, (0, -1))),
    ("Transpose", lambda xp, x: xp.permute_dims(x, (2, -1, 1, 0))),
    ("BroadcastTo", lambda xp, x: xp.broadcast_to(x, (2, 3, 3, 5, 7))),
    ("BroadcastTo", lambda xp, x: xp.tile(x, (2, 1, 3))),
    ("Concat", lambda xp, x: xp.concat([x, x[:, :, :2], x], axis=-2)),
    ("Concat", lambda xp, x: xp.concat([x, x[0]], axis=None)),
    ("PadV2", lambda xp, x: xp.pad(x, ((0, 1), (2, 0), (0, 0), (1, 3)), constant_values=-2.5)),
    ("PadV2", lambda xp, x: xp.pad(x, (1, 2))),
    ("GatherV2", lambda xp, x: xp.take(x, [[4, -5], [0, 0]], axis=2)),
    ("GatherV2", lambda xp, x: xp.take(x, [104, 3])),
    ("Slice", lambda xp, x: x[-1, ..., None, 5:0:-2]),
    ("Slice", lambda xp, x: x[::-1, 0, 1:99:3]),
    ("Slice", lambda xp, x: x[2, 0, 4, 6]),
]


@pytest.mark.parametrize(("kernel", "call"), CALLS, ids=[kernel for kernel, _ in CALLS])
def test_matches_numpy(backend, kernel, call):
    got = run(kernel, lambda x: call(kr, x), kr.asarray(X))
    np.testing.assert_array_equal(got, call(np, X), strict=True)


def test_seeded_slices(backend, rng):
    def bound():
        return None if rng.random() < 0.3 else int(rng.integers(-9, 9))

    x = kr.asarray(X)
    for _ in range(50):
        index = tuple(slice(bound(), bound(), bound() or None) for _ in range(4))
        np.testing.assert_array_equal(x[index].numpy(), X[index], strict=True)


def test_an_index_out_of_range_is_refused(backend):
    with pytest.raises(IndexError, match=r"GatherV2.*index 3"):
        kr.take(X, [0, 3], axis=0).numpy()


def test_filled_tensors(backend):
    np.testing.assert_array_equal(kr.zeros((2, 3)), np.zeros((2, 3), np.float32), strict=True)
    np.testing.assert_array_equal(kr.ones(2, dtype=kr.int8), np.ones(2, np.int8), strict=True)
    np.testing.assert_array_equal(kr.full((0, 2), 7), np.full((0, 2), 7), strict=True)
