"""The arrays of other libraries, as arguments of a jitted function and in its objects."""

import array
from types import SimpleNamespace

import numpy as np
import pytest

import kernelry as kr

X = kr.asarray([1.0, 2.0, 3.0])


class Foreign:
    """Hashed by identity, as a torch.Tensor is."""

    def __init__(self, data):
        self.data = np.float32(data)

    def __array__(self, dtype=None, copy=None):
        return np.array(self.data, dtype)

    def mean(self):
        return self.data.mean(axis=0)  # as in pandas


def test_another_librarys_array_is_an_input():
    traces = []
    f = kr.jit(lambda x: traces.append(1) or X * x + kr.asarray(x))
    x = Foreign([1, 1, 1])
    f(x)
    x.data[:] = 2
    assert f(x).tolist() == [4, 6, 8]
    assert f(Foreign([0, 1, 2])).tolist() == [0, 3, 8]
    assert len(traces) == 1
    assert f(array.array("f", [1, 0, 0])).tolist() == [2, 0, 0]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: X * x.mean(),
        lambda x: X * np.asarray(x),
        lambda x: x,
        lambda x: X * (x.data if isinstance(x, Foreign) else 0),
        lambda x: X * (x.data if hasattr(x, "data") else 0),
    ],
)
def test_another_librarys_array_keeps_its_own_methods(f):
    jitted, x = kr.jit(f), Foreign([[1, 2, 3], [5, 6, 7]])
    for _ in range(3):
        np.testing.assert_array_equal(np.asarray(jitted(x)), np.asarray(f(x)), strict=True)
        x.data += 1


def test_another_librarys_array_in_an_object():
    box = SimpleNamespace(w=Foreign([1, 1, 1]))
    f = kr.jit(lambda x: x * box.w)
    f(X)
    box.w.data *= 2
    np.testing.assert_array_equal(f(X), X * 2, strict=True)
