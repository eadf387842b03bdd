"""Loops, branches and lists in both forms, against NumPy and TF.js."""

import pickle

import numpy as np
import pytest

import kernelry as kr
from kernelry.graph.nested.nodes import all_graphs, is_nested
from support.tfjs.control_flow import FORMS, Builder, write_parts
from support.tfjs.flow_cases import CASES, FLOATS, X, counted, total
from support.tfjs.graph_models import node, placeholder, write
from support.tfjs.real_tfjs import assert_close, run_in_tfjs

FEEDS = (X, -X, np.tile(X, (2, 1))[3:] * 3, X[:1])


def loaded(folder, name, form="frames", backend="reference"):
    return kr.load(write_parts(folder, *CASES[name].parts(form)), backend=backend)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", CASES)
def test_it_matches_numpy_and_becomes_the_right_kernels(tmp_path, name, form):
    model = loaded(tmp_path, name, form)
    for x in FEEDS:
        assert_close(model.run({"x": x})["y"], CASES[name].definition(x.astype(np.float64)))
    nodes = (n for graph in all_graphs(model.trace({"x": X})) for n in graph.nodes)
    assert [n.op for n in nodes if is_nested(n)] == CASES[name].kernels


def test_the_definitions_are_those_of_tfjs(tmp_path):
    keys = [(name, form) for name, case in CASES.items() for form in case.in_tfjs]
    folders = [write_parts(tmp_path / name / form, *CASES[name].parts(form)) for name, form in keys]
    answers = dict(zip(keys, run_in_tfjs([(f, {"x": X}, ["y"]) for f in folders]), strict=True))
    assert not {key: answer for key, answer in answers.items() if isinstance(answer, str)}
    for (name, _), answer in answers.items():
        assert_close(answer["y"], CASES[name].definition(X))


def test_each_backend_runs_nested_ones(tmp_path, backend):
    model = loaded(tmp_path, "nested", backend=backend)
    assert_close(model.run({"x": X})["y"], CASES["nested"].definition(X))


@pytest.mark.parametrize("name", ["recurrent", "squares"])
def test_a_new_length_is_not_traced_and_rows_are_not_scattered(tmp_path, name):
    model = loaded(tmp_path, name)
    for length in (3, 4):
        model.run({"x": X[:length]})
    with kr.profile() as profile:
        model.run({"x": np.tile(X, (4, 1))})
    assert not profile.traces
    assert not {"Scatter", "GatherV2"} & {record.name for record in profile.records}


@pytest.mark.parametrize("form", FORMS)
def test_a_loop_of_no_steps(tmp_path, form):
    assert loaded(tmp_path, "recurrent", form).run({"x": X[:0]})["y"].shape == (0, 3)


@pytest.mark.parametrize("form", FORMS)
def test_pickling_and_saving(tmp_path, form):
    model = pickle.loads(pickle.dumps(loaded(tmp_path, "recurrent", form)))
    model.save(tmp_path / "saved", {"x": X.shape})
    for each in (model, kr.load(tmp_path / "saved", backend="reference")):
        assert_close(each.run({"x": X})["y"], CASES["recurrent"].definition(X))
    with pytest.raises(kr.ModelError, match=r"While node .* depends on the values of the inputs"):
        loaded(tmp_path, "halved", form).save(tmp_path / "other", {"x": X.shape})


@pytest.mark.parametrize("name", ["recurrent", "reads_what_it_wrote", "halved", "nested"])
def test_gradients_match_finite_differences(tmp_path, name):
    model, f = loaded(tmp_path, name), CASES[name].definition
    x = X[:3] * (1000 if name == "halved" else 1)
    way = np.random.default_rng(2).normal(size=x.shape) * 1e-6
    with kr.use_backend("reference"):
        slope = kr.grad(lambda x: kr.sum(model(x)))(kr.asarray(x)).numpy()
    np.testing.assert_allclose((slope * way).sum(), (f(x + way) - f(x - way)).sum() / 2, rtol=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_a_branch_that_is_not_taken_may_be_invalid(tmp_path, form):
    g = Builder(form)
    x = g.input("x", [5, 3])
    (y,) = g.cond(g.Greater(total(g, x), 0.0), lambda: [x], lambda: [g.Reshape(x, [2])])
    model = kr.load(g.written(tmp_path, y), backend="reference")
    assert_close(model.run({"x": abs(X)})["y"], abs(X))
    with pytest.raises(kr.ModelError, match="Reshape node"):
        model.run({"x": -abs(X)})


def test_a_merge_of_three_and_a_side_that_no_merge_closes(tmp_path):
    nodes = [
        *(placeholder(name, [], "bool") for name in "pq"),
        placeholder("x", []),
        node("s", "Switch", "x", "p"),
        node("t", "Switch", "s:1", "q"),
        node("a", "Neg", "t"),
        node("b", "Square", "t:1"),
        node("y", "Merge", "a", "s", "b"),
        node("check", "Assert", "p", "x", "^y"),
        node("z", "Exp", "s:1", "^check"),
    ]
    signature = {"outputs": {name: {"name": name} for name in "yz"}}
    model = kr.load(write(tmp_path, nodes, signature=signature), backend="reference")
    for p, q, expected in ((False, True, 3), (True, False, -3), (True, True, 9)):
        assert model.run({"p": p, "q": q, "x": 3.0}, ["y"])["y"] == expected
    assert model.run({"p": True, "q": True, "x": 0.0})["z"] == 1
    with pytest.raises(kr.ModelError, match="the side of a Switch that was not taken"):
        model.run({"p": False, "q": True, "x": 0.0})


@pytest.mark.parametrize("shift", [-1, 1])
def test_an_index_outside_a_list_is_an_error_in_a_kernel_too(tmp_path, shift):
    g = Builder("functions")
    xs = g.TensorListFromTensor(g.input("x", [5, 3]), [3], **FLOATS)

    def step(i, y):
        return [g.AddV2(y, g.TensorListGetItem(xs, g.AddV2(i, shift), [3], **FLOATS))]

    model = kr.load(g.written(tmp_path, *counted(g, 5, step, [0.0] * 3)), backend="reference")
    with pytest.raises(kr.ModelError, match=r"ind(ex|ices)"):
        model.run({"x": X})
