"""Damaged frames and libraries get a ModelError."""

import random
from contextlib import suppress

import pytest

import kernelry as kr
from kernelry.formats.tfjs.control import blocks
from support.tfjs.control_flow import FORMS, Builder, write_parts
from support.tfjs.flow_cases import CASES, FLOATS, X, counted
from support.tfjs.graph_models import node


def first(nodes, op):
    return next(n for n in nodes if n["op"] == op)


def rewired(op, *sources):
    def damage(nodes, functions):
        first(nodes, op)["input"] = [first(nodes, source)["name"] for source in sources]

    return damage


def calling_itself(nodes, functions):
    body = functions[1]
    name, (argument,) = body["signature"]["name"], body["signature"]["inputArg"]
    body["nodeDef"].append(
        node("again", "PartitionedCall", argument["name"], f={"func": {"name": name}})
    )
    body["ret"]["out0"] = "again:output:0"


def with_a_cycle(nodes, functions):
    own = functions[1]["nodeDef"]
    first(own, "Mul")["input"][0] = first(own, "Identity")["name"]


DAMAGED = [
    ("frames", "has 1 inputs, but needs 2", rewired("Switch", "Merge")),
    ("frames", "ends no loop", rewired("Exit", "Merge")),
    ("frames", "ends no loop", rewired("Merge", "Enter", "Enter")),
    ("frames", "cycle", rewired("Enter", "Exit")),
    ("frames", "needs its own result", rewired("NextIteration", "Exit")),
    ("frames", "outside its loop", lambda n, f: n[-1].update(input=[first(n, "Mul")["name"]])),
    ("frames", "would never end", rewired("LoopCond", "Const")),
    ("frames", "must be one value", rewired("LoopCond", "Merge")),
    ("functions", "not in its library", lambda n, f: f.pop()),
    ("functions", "names no function", lambda n, f: first(n, "While")["attr"].pop("body")),
    ("functions", "library is damaged", lambda n, f: f[1].pop("ret")),
    ("functions", "library is damaged", lambda n, f: f.insert(0, 7)),
    ("functions", "passes 2 arguments", lambda n, f: first(n, "While")["input"].append("x")),
    ("functions", "give 1 and 0 results", lambda n, f: f[1]["signature"].pop("outputArg")),
    ("functions", "nothing defines", lambda n, f: f[1]["ret"].update(out0="x")),
    ("functions", "ops: Foo", lambda n, f: first(f[1]["nodeDef"], "Mul").update(op="Foo")),
    ("functions", "calls itself", calling_itself),
    ("functions", "cycle", with_a_cycle),
]


@pytest.mark.parametrize(("form", "message", "damage"), DAMAGED, ids=[d[1] for d in DAMAGED])
def test_damage_is_named(tmp_path, form, message, damage):
    nodes, weights, library = CASES["halved"].parts(form)
    damage(nodes, library["function"])
    with pytest.raises(kr.ModelError, match=message):
        kr.load(write_parts(tmp_path, nodes, weights, library), backend="reference").run({"x": X})


@pytest.mark.parametrize("form", FORMS)
def test_any_wiring_is_loaded_or_refused(tmp_path, form):
    """It is not run, since a loop that is well formed may be endless."""
    rng = random.Random(0)
    for _ in range(40):
        nodes, weights, library = CASES["nested"].parts(form)
        own = rng.choice([nodes, *(function["nodeDef"] for function in library["function"])])
        inputs = rng.choice([n["input"] for n in own if n["input"]])
        inputs[rng.randrange(len(inputs))] = rng.choice(own)["name"] + rng.choice(("", "", ":1"))
        with suppress(kr.ModelError):
            kr.load(write_parts(tmp_path, nodes, weights, library), optimize=False)


@pytest.mark.parametrize("form", FORMS)
def test_deep_nesting_runs_or_is_refused(tmp_path, form):
    def model(depth):
        g = Builder(form)

        def nest(x, left):
            return counted(g, 1, lambda _, y: [nest(y, left - 1)], x)[0] if left else g.Neg(x)

        return kr.load(g.written(tmp_path, nest(g.input("x", []), depth)), backend="reference")

    assert model(20).run({"x": 2.0})["y"] == -2
    with pytest.raises(kr.ModelError, match="more than 64 deep"):
        model(70)


def test_calls_that_double_at_each_level_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_INLINED_NODES", 500)
    functions = [
        {
            "signature": {
                "name": f"f{i}",
                "inputArg": [{"name": "x"}],
                "outputArg": [{"name": "y"}],
            },
            "nodeDef": [
                node(name, "PartitionedCall", x, f={"func": {"name": f"f{i + 1}"}})
                for name, x in (("a", "x"), ("b", "a:output:0"))
                if i < 50
            ],
            "ret": {"y": "b:output:0" if i < 50 else "x"},
        }
        for i in range(51)
    ]
    nodes = [
        node("x", "Placeholder"),
        node("y", "PartitionedCall", "x", f={"func": {"name": "f0"}}),
    ]
    with pytest.raises(kr.ModelError, match="expand to more than 500 nodes"):
        kr.load(write_parts(tmp_path, nodes, {}, {"function": functions}))


MISUSED = {
    "cannot leave the model": lambda g, xs: xs,
    "takes tensors, but is given a list of 5 float32": lambda g, xs: g.Neg(xs),
    "where it needs a tensor list": lambda g, xs: g.TensorListLength(1),
    "index 5 is not within": lambda g, xs: g.TensorListGetItem(xs, 5, [3]),
    "cannot go into": lambda g, xs: g.TensorListPushBack(xs, [1, 2, 3]),
    "cannot be stacked": lambda g, xs: g.TensorListStack(g.TensorListPushBack(xs, 1.0), -1),
    "expects 4 elements": lambda g, xs: g.TensorListStack(xs, -1, num_elements=4),
    "no shape given": lambda g, xs: g.TensorListStack(g.TensorListReserve(-1, 2, **FLOATS), -1),
}


@pytest.mark.parametrize("message", MISUSED)
def test_a_misused_list_is_named(tmp_path, message):
    g = Builder("frames")
    y = MISUSED[message](g, g.TensorListFromTensor(g.input("x", [5, 3]), [3]))
    with pytest.raises(kr.ModelError, match=message):
        kr.load(g.written(tmp_path, y), backend="reference").run({"x": X})
