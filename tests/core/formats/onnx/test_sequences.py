"""Sequences and optionals, inside a model and at its edges."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import kernelry as kr
from kernelry import cli, onnx_backend
from support.onnx_models import floats, onnx_runtime, parsed

EDITS = """(seq(float[]) s, float[n,2] x, int64 at) => (seq(float[]) t, float[] y, int64 count) {
    parts = SplitToSequence(x, two)
    last = SequenceAt(parts, back)
    more = SequenceInsert(s, last, at)
    t = SequenceErase(more, back)
    y = ConcatFromSequence<axis=0>(more)
    count = SequenceLength(parts)
}"""
MAYBE = """(float[2] x, optional(float[2]) b) => (optional(float[2]) y) {
    has = OptionalHasElement(b)
    y = If(has) <
        then_branch = p () => (r) { e = OptionalGetElement(b) s = Mul(x, e) r = Optional(s) },
        else_branch = q () => (t) { t = Optional<type=float[2]>() }
    >
}"""
SQUARES = """(seq(float[]) s) => (seq(float[]) t) {
    t = SequenceMap(s) <body = each (float[] a) => (float[] b) { b = Mul(a, a) }>
}"""


def loaded(text):
    return kr.load(parsed(text, two=2, back=-1), backend="reference")


def test_edits_match_onnx_runtime():
    model = loaded(EDITS)
    assert [info.kind for info in model.inputs] == ["sequence", "tensor", "tensor"]
    for rows, n, at in (([1, 3], 5, 0), ([2, 4], 4, -1), ([], 3, 0), ([3, 3, 0], 1, 3)):
        feeds = {"s": [floats(r, 2) for r in rows], "x": floats(n, 2), "at": np.array(at)}
        t, *others = model.run(feeds).values()
        want, *rest = onnx_runtime(parsed(EDITS, two=2, back=-1), feeds)
        for pair in zip([*t, *others], [*want, *rest], strict=True):
            assert_array_equal(*pair, strict=True)
        assert not any(np.shares_memory(y, x) for y in t for x in feeds["s"])


def test_an_optional_may_be_none_or_left_out():
    model = loaded(MAYBE)
    assert model([1, 2], [3, 4]).tolist() == [3, 8]
    assert model([1, 2]) is model([1, 2], None) is model.run({"x": [1, 2]})["y"] is None
    with pytest.raises(kr.ShapeError, match=r"'b' optional of float32\[2\]"):
        model([1, 2], [3])


def test_lists_pass_through_transforms_and_traces():
    model, s = loaded(SQUARES), [np.float32([1, 2]), np.float32(3)]
    with kr.use_backend("reference"):
        for results in (model(s), kr.jit(model)(s), model.trace({"s": s})(*s)):
            assert [y.tolist() for y in results] == [[1, 4], 9]
        slopes = kr.grad(lambda s: sum(map(kr.sum, model(s))))(s)
    assert [y.tolist() for y in slopes] == [[2, 4], 6]
    assert model([]) == model.run({"s": []})["t"] == []


def test_the_backend_interface_takes_lists_and_protos():
    s = [np.float32([1, 2]), np.float32([3])]
    (t,) = onnx_backend.run_model(parsed(SQUARES), [onnx.numpy_helper.from_list(s)], "reference")
    assert [y.tolist() for y in t] == [[1, 4], [9]]
    for op, given, expected in (("SequenceLength", s, 2), ("OptionalHasElement", None, False)):
        node = onnx.helper.make_node(op, ["x"], ["y"])
        assert onnx_backend.run_node(node, [given], "reference")[0] == expected


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = SequenceAt(s, two)", "position 2 is out of range for a sequence of 2"),
        ("y = SequenceAt(two, two)", "needs a sequence, and is given int64"),
        ("y = SequenceInsert(s, two)", "tensors of one dtype"),
        ("y = Add(s, s)", "Add node 'y'.*[Ss]equence"),
        ("e = SequenceEmpty() y = ConcatFromSequence<axis=0>(e)", "sequence is empty"),
        ("e = Optional<type=float>() y = OptionalGetElement(e)", "optional is empty"),
        ("x = SequenceAt(s, back) y = SplitToSequence(x, back)", "split is -1"),
    ],
)
def test_faults_are_named(body, words):
    with pytest.raises(kr.ModelError, match=words):
        loaded(f"(seq(float[]) s) => (y) {{ {body} }}")([[1], [2]])


def test_what_takes_only_tensors_says_so(tmp_path):
    model = loaded(SQUARES)
    for use in (lambda: model(np.ones(2)), lambda: model.save(tmp_path), model.session):
        with pytest.raises(kr.ModelError, match="'s' sequence of float32"):
            use()


def test_the_command_saves_each_array_of_a_sequence(tmp_path):
    model, x, out = (str(tmp_path / name) for name in ("m.onnx", "x.npy", "y.npz"))
    (tmp_path / "m.onnx").write_bytes(
        parsed("(float[2] x) => (seq(float[1]) y) { y = SplitToSequence(x) }")
    )
    np.save(x, np.float32([4, 5]))
    assert cli.main(["run", model, "--input", x, "--output", out, "--backend", "reference"]) == 0
    with np.load(out) as saved:
        assert {name: y.tolist() for name, y in saved.items()} == {"y[0]": [4], "y[1]": [5]}


@pytest.mark.parametrize(
    "split",
    [
        "<axis=1>(x)",
        "<axis=-1, keepdims=0>(x)",
        "<axis=1, keepdims=0>(x, one)",  # PyTorch's unbind
        "<axis=1>(x, one)",
        "<axis=1, keepdims=0>(x, ones)",
    ],
)
@pytest.mark.parametrize("join", ["axis=0", "axis=-1", "axis=1, new_axis=1"])
def test_attributes_of_splitting_mapping_and_joining(split, join):
    data = parsed(
        f"""(float[2, 3, 4] x) => (y) {{
            parts = SplitToSequence{split}
            mapped = SequenceMap<body = each (float[] a) => (float[] b) {{ b = Neg(a) }}>(parts)
            y = ConcatFromSequence<{join}>(mapped)
        }}""",
        one=1,
        ones=[1, 1, 1],
    )
    feeds = {"x": floats(2, 3, 4)}
    np.testing.assert_array_equal(
        kr.load(data).run(feeds)["y"], onnx_runtime(data, feeds)[0], strict=True
    )
