"""Tensors among Python's protocols, NumPy and SciPy."""

import collections
import copy
import operator
import pickle

import numpy as np
import pytest

import kernelry as kr
from support.fresh_process import output_of

OPERATORS = "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift lt eq"


@pytest.mark.parametrize("name", OPERATORS.split())
def test_numpy_on_either_side_of_an_operator(name):
    apply, a, b = getattr(operator, name), np.array([7, 2, 5]), np.array([1, 2, 3])
    pairs = [(a, kr.asarray(b)), (kr.asarray(a), b)]
    for left, right in pairs if name == "matmul" else [*pairs, (a[0], kr.asarray(b))]:
        result = apply(left, right)
        assert isinstance(result, kr.Tensor)
        np.testing.assert_array_equal(result, apply(np.array(left), np.array(right)), strict=True)


@pytest.mark.parametrize(
    "name",
    [
        "sum",
        "mean",
        "std",
        "var",
        "max",
        "min",
        "prod",
        "argmax",
        "all",
        "any",
        "cumsum",
        "sort",
        "squeeze",
        "transpose",
        "round",
    ],
)
def test_numpy_functions_take_tensors(name):
    x, function = np.array([[3.0, 1.5], [2.0, 5.0]]), getattr(np, name)
    np.testing.assert_allclose(function(kr.asarray(x)), function(x))


def test_python_protocols():
    x = kr.asarray([[1.0, 2.5]])
    assert (len(x), x.tolist(), x[0, 1].item(), complex(x[0, 0])) == (1, [[1, 2.5]], 2.5, 1)
    assert f"{x.sum():.2f}" == "3.50"
    assert repr(x) == "Tensor([[1. , 2.5]], dtype=float32, device='cpu')"
    assert (round(x[0, 1]), x.nbytes) == (2, 8)
    assert "shape=(0, 2)" in repr(x[:0])
    assert 2.5 in x
    assert 3 not in x


def test_pickling_and_copying(backend):
    x = kr.asarray(np.float32([1, 2])) + 1
    for y in (pickle.loads(pickle.dumps(x)), copy.copy(x), copy.deepcopy(x)):
        y[0] = 9
        assert (y.tolist(), y.dtype, x.tolist()) == ([9, 3], kr.float32, [2, 3])


def test_a_list_of_traced_tensors_is_stacked():
    def f(x):
        return (kr.asarray([[x[0], 2.0], [x[1] * x[0], x[1]]]) ** 2).sum()

    for gradient in (kr.grad(f), kr.jit(kr.grad(f))):
        assert gradient(kr.asarray([1.0, 3.0])).tolist() == [20, 12]


def test_dlpack_shares_memory_only_on_request():
    array = np.arange(4.0)
    copied, shared = kr.from_dlpack(array), kr.from_dlpack(array, copy=False)
    assert not np.shares_memory(copied.numpy(), array)
    assert np.shares_memory(shared.numpy(), array)
    assert not np.shares_memory(np.from_dlpack(copied), copied.numpy())
    assert np.from_dlpack(copied).tolist() == [0, 1, 2, 3]


def test_inspection():
    info = kr.__array_namespace_info__()
    assert kr.ones(1).__array_namespace__(api_version="2025.12") is kr
    assert info.default_device() == kr.get_backend()
    assert list(info.dtypes(kind=("bool", "real floating"))) == ["float32", "float64", "bool"]
    assert (kr.finfo(kr.complex64).eps, kr.iinfo(kr.arange(1)).max) == (2**-23, 2**63 - 1)
    assert kr.can_cast(kr.uint8, kr.int16)
    assert not kr.can_cast(kr.int8, kr.uint64)
    for a in (np.ones(1, dtype) for dtype in (bool, np.int8, np.int64, np.float16, np.float64)):
        for b in (1, 1.0, 1j, np.uint8([1])):
            assert kr.result_type(a, b) == kr.multiply(a, b).dtype


def test_tree_map():
    point = collections.namedtuple("point", "x y")
    a, b = {"p": point(1, [2, None]), "q": 3}, {"q": 30, "p": point(10, [20, None])}
    assert kr.tree_map(operator.add, a, b) == {"p": point(11, [22, None]), "q": 33}
    assert type(kr.tree_map(str, a)["p"]) is point
    with pytest.raises(kr.KernelryError, match=r"at \['p'\]\[1\].*2 items and a leaf"):
        kr.tree_map(operator.add, a, {"q": 1, "p": point(1, 2)})


def test_scipy_takes_and_returns_tensors():
    # SciPy reads the variable when it is imported.
    printed = output_of(
        """
        import numpy as np
        import kernelry as kr
        from scipy.cluster.vq import whiten
        from scipy.special import logsumexp, softmax

        x = np.random.default_rng(0).random((5, 3), np.float32)
        for function in (softmax, whiten, logsumexp):
            y = function(kr.asarray(x))
            assert isinstance(y, kr.Tensor) and y.dtype == kr.float32
            np.testing.assert_allclose(y, function(x), rtol=1e-5)
            print(function.__name__)
        """,
        SCIPY_ARRAY_API="1",
    )
    assert printed.split() == ["softmax", "whiten", "logsumexp"]


def test_matplotlib_reads_a_table_by_columns():
    from matplotlib.figure import Figure

    table, axes = np.arange(12.0).reshape(4, 3), Figure().subplots()
    counts = axes.hist(kr.asarray(table), bins=[0, 4, 12])[0]
    assert counts.tolist() == [[2, 2], [1, 3], [1, 3]]
    medians = [line.get_ydata()[0] for line in axes.boxplot(kr.asarray(table))["medians"]]
    assert medians == [4.5, 5.5, 6.5]
