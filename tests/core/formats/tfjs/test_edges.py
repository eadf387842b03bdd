"""Every importer's value and gradient at zero, kinks, large, infinite, NaN and empty inputs."""

import dataclasses
import re

import numpy as np
import pytest

import kernelry as kr
from kernelry.formats.tfjs.steps import IMPORTERS
from support.tfjs.edge_cases import EDGES, ROWS, Floats
from support.tfjs.graph_models import Call, array, call, write
from support.tfjs.real_tfjs import assert_close
from support.tfjs.slopes import analytic_bounds, gradient_bounds, reals


@pytest.fixture(autouse=True)
def on_reference():
    """The spellings are under test. The conformance run holds other backends to this one."""
    with kr.use_backend("reference"):
        yield


def inputs_of(case):
    for operand in case.operands:
        if isinstance(operand, Call):
            yield from inputs_of(operand)
        elif isinstance(operand, Floats | np.ndarray):
            yield operand


def with_arrays(case):
    def fed(operand):
        if isinstance(operand, Call):
            return with_arrays(operand)
        return np.zeros(operand.shape) if isinstance(operand, Floats) else operand

    return dataclasses.replace(case, operands=tuple(map(fed, case.operands)))


def loaded(case, folder):
    """A model that takes inputs of any shape, and whose outputs are all of the op's."""
    nodes, _, weights = with_arrays(case).parts()
    for node in nodes:
        if node["op"] == "Placeholder":
            del node["attr"]["shape"]
    outputs = {f"y:{i}": {} for i in range(case.outputs)}
    return kr.load(write(folder, nodes, weights, signature={"outputs": outputs}))


def fillings(row):
    """Each kind of input, its arrays, and ordinary arrays of their shapes."""
    inputs, rng = list(inputs_of(row.call)), np.random.default_rng(0)

    def filled(draw):
        return [rounded(draw(x.shape)) if isinstance(x, Floats) else x for x in inputs]

    ordinary = filled(rng.standard_normal)
    cut = [x.batch if isinstance(x, Floats) else True for x in inputs]
    empty = [a[:0] if batch else a for a, batch in zip(ordinary, cut, strict=True)]
    yield "empty", empty, empty
    if row.elementwise:
        grid = [rounded(a.ravel()) for a in np.meshgrid(*[EDGES] * len(inputs))]
        infinite = np.isinf(grid).any(0)
        for kind, chosen in (("edges", ~infinite), ("infinite", infinite)):
            yield kind, [a[chosen] for a in grid], [a[chosen] for a in grid]
        return
    yield "ordinary", ordinary, ordinary
    yield "zero", filled(np.zeros), ordinary
    yield "kinks", filled(lambda shape: rng.choice([0, 0, 1, 1, -1, 6], shape)), ordinary
    for i, a in enumerate(ordinary):
        if a.dtype.kind == "f":
            first, last = (np.arange(a.size).reshape(a.shape) == at for at in (0, a.size - 1))
            for kind, edge in (
                ("large", a * 300),
                ("huge", np.where(first | last, a * 1e25, a)),
                ("infinite", np.where(first, np.inf, a)),
                ("infinite", np.where(last, -np.inf, a)),
                ("nan", np.where(last, np.nan, a)),
            ):
                if kind not in row.no_value:
                    yield kind, [*ordinary[:i], rounded(edge), *ordinary[i + 1 :]], ordinary


def rounded(x):
    return np.asarray(x, np.float32).astype(float)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def check_value(row, model, arrays):
    with np.errstate(all="ignore"):
        expected = [np.asarray(y) for y in as_tuple(row.definition(*arrays))]
        expected = [y.astype(np.complex64) if y.dtype.kind == "c" else array(y) for y in expected]
    for got, want in zip(as_tuple(model(*map(array, arrays))), expected, strict=True):
        got = got.numpy()
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if row.elementwise:
            got, want = (reals(y) if y.dtype.kind == "c" else y * 1.0 for y in (got, want))
            wrong = ~np.isclose(got, want, rtol=1e-5, atol=1e-37, equal_nan=True)
            assert not wrong.any(), listed(
                wrong, *(np.resize(a, got.shape) for a in arrays), got, want
            )
        else:
            assert_close(got, want)


def check_gradient(row, model, kind, arrays, ordinary):
    floats = tuple(i for i, a in enumerate(arrays) if a.dtype.kind == "f")
    if not floats or {kind, "any"} & {*row.no_gradient}:
        return
    with np.errstate(all="ignore"):
        weights = rounded(np.linspace(1, 0.5, reals(row.definition(*arrays)).size))

    def loss(*tensors):
        ys = [y.reshape(y.size) for y in as_tuple(model(*tensors)) if y.dtype.kind in "fc"]
        parts = [*map(kr.real, ys), *(kr.imag(y) for y in ys if y.dtype.kind == "c")]
        return kr.sum(kr.concat([kr.zeros(0), *parts]) * array(weights))

    gradients = kr.grad(loss, argnums=floats)(*(kr.asarray(array(a)) for a in arrays))
    for which, gradient in zip(floats, gradients, strict=True):
        assert gradient.shape == arrays[which].shape
        if not gradient.size:
            continue
        with np.errstate(all="ignore"):
            if row.slopes:
                bounds = analytic_bounds(row.slopes(*arrays)[which], weights)
            else:
                bounds = gradient_bounds(
                    row.definition, arrays, ordinary, which, weights, row.elementwise
                )
            low, high = bounds.astype(np.float32)
        got = gradient.numpy().ravel()
        wrong = ~np.isnan(low) & ~((low <= got) & (got <= high))
        at = arrays if row.elementwise else [arrays[which].ravel()]
        assert not wrong.any(), f"by input {which}: {listed(wrong, *at, got, low, high)}"


def listed(wrong, *columns):
    return "; ".join(" ".join(f"{n:.6g}" for n in line) for line in np.transpose(columns)[wrong])


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.call.op)
def test_value_and_gradient_at_the_edges(tmp_path, row):
    model = loaded(row.call, tmp_path)
    for kind, arrays, ordinary in fillings(row):
        try:
            check_value(row, model, arrays)
            check_gradient(row, model, kind, arrays, ordinary)
        except Exception as error:
            error.add_note(f"The kind of input: {kind}")
            raise


@pytest.mark.parametrize("op", ["Dilation2D", "Max", "MaxPool", "MaxPool3D", "Min", "TopKV2"])
def test_elements_that_tie_share_one_gradient(tmp_path, op):
    """The bounds above would let each take all of it, or none."""
    case = next(row.call for row in ROWS if row.call.op == op)
    model, (x, *others) = loaded(case, tmp_path), (kr.zeros(a.shape) for a in inputs_of(case))
    gradient = kr.grad(lambda x: kr.sum(as_tuple(model(x, *others))[0]))(x)
    assert gradient.numpy().sum() == as_tuple(model(x, *others))[0].size


def test_a_crop_of_a_ramp_has_the_ramps_slope_at_whole_places_too(tmp_path):
    ramp = np.arange(5.0).reshape(1, 1, 5, 1).tolist()
    model = loaded(call("CropAndResize", ramp, Floats((1, 4), True), [0], [1, 2]), tmp_path)
    boxes = kr.asarray([[0, 0.25, 1, 1]])
    assert kr.grad(lambda b: kr.sum(model(b)))(boxes).numpy().tolist() == [[0, 4, 0, 4]]


def test_every_importer_is_swept():
    """Lists and branches compute nothing, and have their own tests."""
    passing = {op for op in IMPORTERS if re.search("TensorList|TensorArray|Merge|Switch", op)}
    assert {row.call.op for row in ROWS} == IMPORTERS.keys() - passing
