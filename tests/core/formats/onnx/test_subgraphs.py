"""Branches, loops and a model's own functions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernelry as kr
from kernelry.formats.onnx.importers import control
from support.onnx_models import onnx_runtime, parsed

NESTED_BRANCHES = """(float[n] x) => (float[] y) {
    total = ReduceSum<keepdims=0>(x)
    positive = Greater(total, zero)
    y = If(positive) <
        then_branch = yes () => (float[] a) {
            large = Greater(total, ten)
            a = If(large) <
                then_branch = top () => (float[] b) { b = Mul(x, ten) },
                else_branch = middle () => (float[] c) { c = Concat<axis=0>(x, x) }
            >
        },
        else_branch = no () => (float[] d) { i = NonZero(x) at = Transpose(i) d = GatherND(x, at) }
    >
}"""
DOUBLING = """(float[n] x) => (float[] y, float[] sums) {
    first = ReduceSum<keepdims=0>(x)
    start = Less(first, ten)
    y, sums = Loop(most, start, x) <
        body = step (int64 i, bool going, float[n] old) => (bool more, float[n] new, float sum) {
            new = Add(old, old)
            sum = ReduceSum<keepdims=0>(new)
            more = Less(sum, ten)
        }
    >
}"""
BACKWARDS = """(float[n] x) => (float y, float[] all) {
    y, all = Scan(ten, x) <
        num_scan_inputs=1, scan_input_directions=[1], scan_output_directions=[1],
        body = step (float old, float item) => (float new, float out) {
            new = Sub(item, old) out = Mul(new, ten)
        }
    >
}"""
FUNCTIONS = """(float[n] x) => (float[] y) {
    a = local.Twice<slope=0.5>(x)
    b, unused = local.Leak(a, zero)
    y = Add(a, b)
}
<domain: "local", opset_import: ["": 17, "local": 1]>
Twice <slope> (x) => (y) {
    a, b = local.Leak<rate: float=@slope>(x)
    y, c = local.Leak<rate: float=@slope>(a)
}
<domain: "local", opset_import: ["": 17]>
Leak <rate: float=0.25> (x, top) => (y, a) {
    a = LeakyRelu<alpha: float=@rate>(x)
    y = Clip(a, , top)
}"""
VALUES = ([1, 2, 3], [9, 8, -1], [-4, 0, 1], [-1, -1, -1], [2, 1, 0.5], [1e-3, 0, 0], [1, 2, 3])


@pytest.mark.parametrize(
    "text", [NESTED_BRANCHES, DOUBLING, BACKWARDS, FUNCTIONS], ids=["If", "Loop", "Scan", "calls"]
)
def test_each_value_matches_onnx_runtime(load, text):
    weights = {"zero": 0.0, "ten": 10.0, "most": 15}
    model = load(text, **weights)
    for x in VALUES:
        feeds = {"x": np.float32(x)}
        expected = onnx_runtime(parsed(text, **weights), feeds)
        for got, want in zip(model.run(feeds).values(), expected, strict=True):
            assert_allclose(got, want, rtol=1e-6, strict=True)


def test_unsupported_ops_are_found_at_any_depth():
    text = NESTED_BRANCHES.replace("Mul(x, ten)", "local.F(x)").replace("NonZero", "Nothing")
    text += '<domain: "local", opset_import: ["": 17]> F (x) => (y) { y = Absent(x) }'
    with pytest.raises(kr.ModelError, match=r"Absent \(1 node\), Nothing \(1 node\)"):
        kr.load(parsed(text, zero=0.0, ten=10.0))


def test_a_function_that_calls_itself_is_refused():
    text = """(float x) => (float y) { y = local.F(x) }
        <domain: "local", opset_import: ["local": 1]> F (x) => (y) { y = local.F(x) }"""
    with pytest.raises(kr.ModelError, match="'F' is part of a cycle"):
        kr.load(parsed(text))


def test_a_subgraph_that_uses_an_undefined_value_is_refused():
    with pytest.raises(kr.ModelError, match="If node 'y' needs the value 'ten'"):
        kr.load(parsed(NESTED_BRANCHES, zero=0.0))


@pytest.mark.parametrize(
    ("state", "words"),
    [("Neg(v)", "would not end"), ("SequenceConstruct(x)", "has not ended after 20 iterations")],
)
def test_an_endless_loop_is_an_error(monkeypatch, state, words):
    monkeypatch.setattr(control, "MAX_UNROLLED_ITERATIONS", 20)
    text = f"""(float x) => (y) {{
        y = Loop("", "", x) <body = step (int64 i, bool go, v) => (bool go, w) {{ w = {state} }}>
    }}"""
    with pytest.raises(kr.ModelError, match=words):
        kr.load(parsed(text))(1.0)


def test_unsupported_types_do_not_hide_unsupported_ops():
    text = """(float[2] x) => (float[2] y) {
        a = Foo(x)  c = Constant<value=float8e4m3fn[1] {1}>()
        y = If(a) <
            then_branch = yes () => (map(int64, float) r) { r = Bar(x) },
            else_branch = no () => (float[2] s) { s = Baz(x) }
        >
    }"""
    with pytest.raises(kr.ModelError, match=r"Bar .*Baz .*Foo .*type float8.*'r' is of the kind"):
        kr.load(parsed(text))
    with pytest.raises(kr.ModelError, match="unsupported type float8e4m3fn"):
        kr.load(parsed("() => (float y) { y = Constant<value=float8e4m3fn[1] {1}>() }"))


@pytest.mark.parametrize(("condition", "expected"), [('""', 8), ("yes", 2)])
def test_a_counted_loop_heeds_its_body_only_if_it_has_a_condition(load, condition, expected):
    text = f"""(float x) => (float y) {{
        y = Loop(n, {condition}, x) <body = step (int64 i, bool go, float v) => (bool c, float w) {{
            c = Not(yes) w = Add(v, v)
        }}>
    }}"""
    assert float(load(text, n=3, yes=True)(1.0)) == expected
