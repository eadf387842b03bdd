"""`find_regions`, as a stranger's backend would call it."""

import numpy as np
import pytest

import kernelry as kr
from kernelry.graph import Graph, RegionPolicy, find_regions
from support.oracles import assert_close
from support.rewrites import normal

X, W = normal(1, 6, 8), normal(1, 8, 8)


def regions(f, policy=None):
    found = find_regions(kr.graph.trace(f, X), policy)
    return [(region.kind, " ".join(node.op for node in region.nodes)) for region in found]


def centred(x):
    return x - kr.mean(x, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: kr.exp(x) * kr.sin(x), [("formula", "Exp Sin Multiply")]),
        (lambda x: kr.tanh(x @ W + x), [("anchored", "BatchMatMul Add Tanh")]),
        (lambda x: kr.exp(x) @ W, [("formula", "Exp"), ("anchored", "BatchMatMul")]),
        (lambda x: kr.sum(kr.square(x), axis=1), [("reduction", "Square Sum")]),
        (lambda x: kr.exp(centred(x)), [("rows", "Mean Sub Exp")]),
        (lambda x: kr.nn.layer_norm(x + 1) * x, [("rows", "Add LayerNorm Multiply")]),
        (lambda x: kr.sort(-x), [("formula", "Neg"), ("single", "Sort")]),
        (lambda x: ((y := kr.exp(x)), -y), [("formula", "Exp"), ("formula", "Neg")]),
        (
            lambda x: x * kr.exp(x[:, :1]),
            [("single", "Slice"), ("formula", "Exp"), ("formula", "Multiply")],
        ),
    ],
)
def test_each_kind(f, expected):
    assert regions(f) == expected


def test_attention_that_is_spelt_out():
    def attend(x):
        return kr.nn.softmax(kr.abs(x @ x.mT)) @ x

    region = find_regions(kr.graph.optimize(kr.graph.trace(attend, X)))[-1]
    assert region.kind == "attention"
    assert [node.op for node in region.attention.scoring] == ["Abs"]


def test_a_users_op_joins_by_its_traits(declare_op):
    declare_op("Mine", kind="elementwise")
    declare_op("Unknown")
    for op, count in (("Mine", 1), ("Unknown", 3)):
        assert len(regions(lambda x, op=op: -kr.run_kernel(op, {"x": x @ W}))) == count


class Narrow(RegionPolicy):
    def role(self, node):
        return "opaque" if node.op == "Sin" else super().role(node)

    def most_nodes(self, kind):
        return 2

    def accepts(self, region):
        return region.kind != "anchored"


def test_a_policy_limits_what_joins():
    found = regions(lambda x: -kr.exp(kr.cos(kr.sin(kr.abs(x @ W)))), Narrow())
    assert [ops for _, ops in found] == ["BatchMatMul", "Abs", "Sin", "Cos", "Exp Neg"]


def test_an_unknown_role_is_named():
    policy = RegionPolicy()
    policy.role = lambda node: "fused"
    with pytest.raises(kr.BackendError, match="gives Exp the role 'fused'"):
        regions(kr.exp, policy)


class Repeating(RegionPolicy):
    def may_repeat(self, region, kind):
        return True


STEPS = (
    lambda xp, a, b: xp.tanh(a),
    lambda xp, a, b: a * b,
    lambda xp, a, b: a - xp.mean(b, axis=-1, keepdims=True),
    lambda xp, a, b: a - xp.max(b, axis=1, keepdims=True),
    lambda xp, a, b: a @ W / 3,
    lambda xp, a, b: xp.reshape(xp.sin(xp.reshape(a, (2, 3, 8))), X.shape),
)


@pytest.mark.parametrize("policy", [RegionPolicy(), Narrow(), Repeating()])
def test_regions_of_random_graphs_run_in_order_on_each_others_results(rng, policy):
    def f(xp, x, choices):
        values = [x]
        for step, i, j in choices:
            values.append(STEPS[step](xp, values[~(i % len(values))], values[~(j % len(values))]))
        return values[-1] + values[len(values) // 2]

    for choices in rng.integers(0, (len(STEPS), 2, 4), (60, 9, 3)):
        graph = kr.graph.trace(lambda x, choices=choices: f(kr, x, choices), X)
        known = {graph.inputs[0]: X}
        for region in find_regions(graph, policy):
            inputs = [value for value in region.inputs if not value.is_constant]
            with kr.use_backend("reference"):
                results = Graph(inputs, region.nodes, region.outputs)(*(known[x] for x in inputs))
            known.update(zip(region.outputs, results, strict=True))
        assert_close(known[graph.outputs[0]].numpy(), f(np, np.float64(X), choices))
