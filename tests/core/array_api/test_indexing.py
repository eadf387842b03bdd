"""Indexing, assignment and the in-place operators."""

import numpy as np
import pytest

import kernelry as kr

X = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)


def random_index(rng):
    """Valid or not: NumPy decides."""
    index, axis = [], 0
    for _ in range(rng.integers(1, 5)):
        length = X.shape[min(axis, 3)]
        ends = [None if rng.random() < 0.5 else int(n) for n in rng.integers(-6, 6, 2)]
        choices = [
            (int(rng.integers(-length, length)), 1),
            (slice(*ends, rng.choice([1, 2, -1, -3])), 1),
            (slice(None), 1),
            (rng.integers(-length, length, [(), (2,), (3, 1)][rng.integers(3)]), 1),
            (rng.integers(0, length, 2).tolist(), 1),
            (rng.random(length) < 0.6, 1),
            (rng.random(X.shape[axis : axis + 2]) < 0.6, 2),
            (None, 0),
            (Ellipsis, 0),
            (bool(rng.random() < 0.8), 0),
        ]
        item, width = choices[rng.integers(len(choices))]
        index.append(item)
        axis += width
    return tuple(index)


def test_random_indices_read_and_write_as_in_numpy(backend, rng):
    for _ in range(1500 if backend == "reference" else 15):
        index, x, expected = random_index(rng), kr.asarray(X), X.copy()
        try:
            selected = X[index]
        except IndexError:
            with pytest.raises(IndexError):
                x[index].numpy()
            continue
        np.testing.assert_array_equal(x[index].numpy(), selected, repr(index), strict=True)
        value = -rng.random(selected.shape[rng.integers(selected.ndim + 1) :], np.float32)
        x[index] = expected[index] = value
        np.testing.assert_array_equal(x.numpy(), expected, repr(index), strict=True)


@pytest.mark.parametrize(
    "index",
    [[2], ([0], [3]), ([0], [-4]), ([0, 1], [0, 1, 2]), [True], [0.5], 1.0, "a", (0,) * 5],
)
def test_bad_indices_are_refused_and_change_nothing(index):
    x = kr.asarray(X)
    with pytest.raises(kr.IndexingError):
        x[index]
    with pytest.raises(kr.IndexingError):
        x[index] = 0
    np.testing.assert_array_equal(x, X)


def test_a_value_must_fit():
    x = kr.zeros((2, 3))
    with pytest.raises(kr.ShapeError, match=r"value \(2,\) does not broadcast"):
        x[0] = [1, 2]
    with pytest.raises(kr.DTypeError, match="imaginary"):
        x[0] = 1j
    x[0], x[[]] = np.ones((1, 1, 3)), 5
    assert (x.tolist(), x.dtype) == ([[1, 1, 1], [0, 0, 0]], kr.float32)


@pytest.mark.parametrize(
    "derive",
    [
        kr.asarray,
        kr.positive,
        kr.flip,
        kr.real,
        kr.clip,
        kr.Tensor.copy,
        kr.jit(lambda x: x),
        lambda x: x[...],
        lambda x: x.T,
        lambda x: x.reshape(1, 1),
        lambda x: x.astype(x.dtype),
        lambda x: kr.roll(x, 0, axis=0),
        lambda x: kr.diff(x, n=0),
        lambda x: kr.pad(x, 0, "edge"),
        lambda x: kr.einsum("ij->ij", x),
        lambda x: kr.linalg.matrix_power(x, 1),
    ],
)
def test_assignment_changes_one_tensor_alone(derive):
    x = kr.ones((1, 1))
    y, array = derive(x), x.numpy()
    y[0] = 2
    y += 1
    assert (x.item(), array.item(), y.item()) == (1, 1, 3)


def test_in_place_operators_keep_the_object_shape_and_dtype():
    x = alias = kr.asarray([1.0, 2.0])
    x *= np.array([2.0, 3.0])
    x[1:] += 1
    assert x is alias
    assert (x.tolist(), x.dtype) == ([2, 7], kr.float32)
    with pytest.raises(kr.ShapeError, match="in place"):
        x += kr.ones((2, 2))
    counts = kr.arange(2)
    with pytest.raises(kr.DTypeError, match="in place"):
        counts /= 2
    assert (x.tolist(), counts.tolist()) == ([2, 7], [0, 1])


def edit(x, i):
    before = x * x
    x[i] = 3 * x[0]
    x[x < 0] = 0
    x *= x
    return (x + before).sum()


@pytest.mark.parametrize("wrap", [lambda f: f, kr.jit])
def test_assignment_under_jit_and_grad(backend, wrap):
    x = kr.asarray([1.0, -2.0, 4.0])
    step = wrap(kr.value_and_grad(wrap(edit)))
    for i, loss, gradient in ((2, 31, [22, -4, 8]), (1, 47, [22, -4, 16])):
        value, dx = step(x, kr.asarray(i))
        assert (value.item(), dx.tolist()) == (loss, gradient)
    assert x.tolist() == [1, -2, 4]


def test_a_jitted_function_has_its_own_arguments_inside_another():
    def outer(x):
        kr.jit(edit)(x, 0)
        return x

    assert kr.jit(outer)(kr.asarray([1.0, -2.0])).tolist() == [1, -2]


def test_jit_refuses_to_assign_to_a_tensor_from_outside():
    state = kr.zeros(2)

    def fill(target, x):
        target[0] = x
        target[1] = x
        return target

    with pytest.raises(kr.KernelryError, match="from outside"):
        kr.jit(lambda x: fill(state, x))(1.0)
    assert state.tolist() == [0, 0]
    assert kr.jit(lambda x: fill(kr.asarray([0.0, 0.0]), x))(1.0).tolist() == [1, 1]


def test_a_traced_float_stays_a_value():
    def halved(x, rate):
        old = rate
        rate /= 2
        return x * rate, x * old

    results = kr.jit(halved)(np.float16([4]), 0.5)
    assert [(y.item(), y.dtype) for y in results] == [(1, kr.float16), (2, kr.float16)]


def random_block(rng):
    def item(length):
        ends = [None if rng.random() < 0.4 else int(n) for n in rng.integers(-6, 6, 2)]
        return slice(*ends) if rng.random() < 0.7 else int(rng.integers(-length, length))

    index = [item(length) for length in X.shape]
    first, last = sorted(rng.integers(0, 5, 2))
    index[first:last] = [Ellipsis]
    if rng.random() < 0.3:
        index.insert(rng.integers(len(index) + 1), None)
    return tuple(index)


def test_a_traced_write_to_a_block_is_slices_and_joins(rng):
    for index in [(), *(random_block(rng) for _ in range(150))]:
        shape = [n if rng.random() < 0.7 else 1 for n in X[index].shape]
        value = rng.integers(-9, 0, shape).astype(np.float32)
        expected, kept = X.copy(), X.copy()
        expected[index], kept[index] = value, 0

        def write(x, value, index=index):
            x[index] = value
            return x

        graph = kr.graph.trace(write, X, value)
        assert {node.op for node in graph.nodes} <= {"Slice", "Concat", "Reshape", "BroadcastTo"}
        with kr.use_backend("reference"):
            np.testing.assert_array_equal(graph(X, value), expected, strict=True)
            loss = kr.grad(lambda x, value: kr.sum(write(x, value) * X), argnums=(0, 1))
            dx, dvalue = kr.jit(loss)(X, value)
        spread = tuple(axis for axis, n in enumerate(shape) if n == 1)
        np.testing.assert_array_equal(dx, kept)
        np.testing.assert_array_equal(dvalue, X[index].sum(spread, keepdims=True))


@pytest.mark.parametrize(
    ("index", "kernel"),
    [(np.s_[1:-1, 1:-1], "Concat"), (np.s_[...], "BroadcastTo"), (np.s_[3:4, 4], "Scatter")],
)
def test_an_eager_write_joins_a_large_block_and_scatters_a_small_one(index, kernel):
    expected = np.arange(90000, dtype=np.int32).reshape(300, 300)
    x, value = kr.asarray(expected), -expected[index]
    expected[index] = value
    with kr.use_backend("reference"), kr.profile() as profile:
        x[index] = value
    value[...] = 0
    np.testing.assert_array_equal(x, expected, strict=True)
    assert [r.name for r in profile.records if r.name != "Reshape"][-1] == kernel


@pytest.mark.parametrize(
    ("index", "error"), [(np.s_[1:1], kr.ShapeError), (0, kr.ShapeError), (2, kr.IndexingError)]
)
def test_a_traced_write_that_does_not_fit_is_refused(index, error):
    with pytest.raises(error):
        kr.jit(lambda x: x.__setitem__(index, kr.ones(7)))(X)
