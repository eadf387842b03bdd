"""The limits on size and nesting that docs/models.md states, and faults that show at a run."""

import itertools
import json
import pickle

import numpy as np
import onnx
import pytest
from onnx import helper

import kernelry as kr
from kernelry.formats import limits
from support.onnx_models import floats, one_node, parsed
from support.tfjs.graph_models import call, node, placeholder, write

HEADER = '<domain: "local", opset_import: ["": 17, "local": 1]>'


def chain_of_functions(depth, calls=1):
    """Each calls the next so many times, and the last negates."""
    text = "(float x) => (float y) { y = local.F1(x) }"
    for level in range(1, depth):
        body = " ".join(f"v{i + 1} = local.F{level + 1}(v{i})" for i in range(calls))
        text += f"{HEADER} F{level} (v0) => (v{calls}) {{ {body} }}"
    return parsed(f"{text} {HEADER} F{depth} (x) => (y) {{ y = Neg(x) }}")


def test_functions_nest_64_deep():
    assert float(kr.load(chain_of_functions(64))(2.0)) == -2
    for depth in (65, 2000):
        with pytest.raises(kr.ModelError, match="nest more than 64 deep"):
            kr.load(chain_of_functions(depth))


def test_functions_that_multiply_are_refused_before_they_are_inlined():
    assert float(kr.load(chain_of_functions(6, calls=3))(2.0)) == -2
    for depth in (18, 60):
        with pytest.raises(kr.ModelError, match="more than 200000 nodes"):
            kr.load(chain_of_functions(depth, calls=2))


def test_a_graph_that_is_its_own_branch_is_refused():
    branches = "If(x) <then_branch: graph = @g, else_branch: graph = @g>"
    own = f"own () => (bool z) {{ z = {branches} }}"
    text = f"""(bool x) => (bool y) {{ y = local.F(x) <g = {own}> }}
        {HEADER} F <g> (x) => (y) {{ y = {branches} }}"""
    with pytest.raises(kr.ModelError, match="nest more than 64 deep"):
        kr.load(parsed(text))


def nested_branches(depth):
    model = onnx.ModelProto.FromString(parsed("(bool x) => (bool y) {}"))
    graph = model.graph
    for _ in range(depth):
        other = helper.make_graph([], "other", [], [onnx.ValueInfoProto(name="x")])
        graph.node.append(helper.make_node("If", ["x"], ["y"], else_branch=other))
        graph = graph.node[0].attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name="y")
    graph.node.append(helper.make_node("Not", ["x"], ["y"]))
    return model.SerializeToString()


def test_subgraphs_nest_30_deep():
    assert not kr.load(nested_branches(30))(True)
    with pytest.raises(kr.ModelError, match="subgraphs nest deeper"):
        kr.load(nested_branches(40))


def test_json_nests_64_deep(tmp_path):
    def nested(depth):
        metadata = json.loads("[" * (depth - 1) + "]" * (depth - 1))
        return write(tmp_path, [placeholder("x", [])], userDefinedMetadata=metadata)

    assert float(kr.load(nested(64))(1.0)) == 1
    with pytest.raises(kr.ModelError, match="JSON nests more than 64 deep"):
        kr.load(nested(65))


def test_nested_loops_share_one_limit(monkeypatch):
    """The state grows, so they are unrolled. The try at one trace for all counts too."""
    monkeypatch.setattr(limits, "MAX_UNROLLED_STEPS", 120)
    model = kr.load(
        parsed("""(int64 n, float[1] x) => (float[] y) {
            y = Loop(n, , x) <body = outer (int64 i, bool go, float v) => (bool go, float w) {
                w = Loop(n, , v) <body = inner (int64 j, bool on, float u) => (bool on, float t) {
                    t = Concat<axis=0>(u, x)
                }>
            }>
        }""")
    )
    with pytest.raises(kr.ModelError, match="more than 120 steps"):
        model(11, [1.0])
    assert model(10, [1.0]).shape == (101,)


@pytest.mark.parametrize(
    "layer",
    [
        "RNN(long, w, w)",
        "Scan(long) <num_scan_inputs=1, body = step (float[1,1] a) => (float[1,1] a) {}>",
    ],
    ids=["RNN", "Scan"],
)
def test_a_saved_sequence_has_100000_steps_at_most(tmp_path, layer):
    text = f"(float x) => (float[] y) {{ long = Expand(x, shape) y = {layer} }}"
    with pytest.raises(kr.ModelError, match="more than 100000 steps"):
        kr.load(parsed(text, shape=[100_001, 1, 1], w=[[[1.0]]])).save(tmp_path)


@pytest.mark.parametrize(
    ("op", "operands", "attrs"),
    [
        ("ConvTranspose", [floats(1, 1, 2, 2), floats(1, 1, 1, 1)], {"strides": [2**40, 2]}),
        ("LRN", [floats(1, 1, 1, 1)], {"size": 2**31}),
        ("RoiAlign", [floats(1, 1, 2, 2), [[0.0, 0.0, 1e9, 1e9]], [0]], {}),
        ("RoiAlign", [floats(1, 1, 2, 2), floats(1, 4), [0]], {"sampling_ratio": 160}),
        ("GridSample", [floats(*[1] * 11), floats(*[1] * 10, 9)], {"mode": "cubic", "opset": 20}),
    ],
)
def test_a_window_has_100000_steps_at_most(op, operands, attrs):
    data, feeds = one_node(op, *operands, **attrs)
    with pytest.raises(kr.ModelError, match="more than 100000 steps"):
        kr.load(data).run(feeds)


@pytest.mark.parametrize(
    "case", [call("Unpack", np.ones(65_537)), call("Split", 0, np.ones(0), num_split=65_537)]
)
def test_a_node_has_65536_outputs_at_most(tmp_path, case):
    folder, feeds, _ = case.written(tmp_path)
    with pytest.raises(kr.ModelError, match="65537 outputs, and the most is 65536"):
        kr.load(folder).run(feeds)


@pytest.mark.parametrize(
    ("dims", "words"), [([1] * 65, "65 dimensions"), ([2**30, 2**29, 0], "more bytes than any")]
)
def test_a_weight_is_within_numpys_limits(dims, words):
    model = onnx.ModelProto.FromString(parsed("() => (float w) {}", w=1.0))
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(kr.ModelError, match=words):
        kr.load(model.SerializeToString())


@pytest.mark.parametrize("scale", [10**400, 1e308, float("nan")], ids=["int", "float", "NaN"])
def test_a_quantization_scale_is_within_float32(tmp_path, scale):
    def edit(document):
        (entry,) = document["weightsManifest"][0]["weights"]
        entry.update(shape=[4], quantization={"dtype": "uint8", "scale": scale, "min": 0})

    with pytest.raises(kr.ModelError, match="that float32 can hold"):
        kr.load(write(tmp_path, [], {"w": 1.0}, edit))


def test_a_tensor_in_place_of_a_choice_is_refused():
    data, _ = one_node("Cast", floats(1), to=onnx.numpy_helper.from_array(np.array([1])))
    with pytest.raises(kr.ModelError, match="Cast with to="):
        kr.load(data)


def test_a_name_that_is_not_utf8_is_refused():
    data = parsed("(float x) => (float y) { inner = Neg(x) y = Neg(inner) }")
    with pytest.raises(kr.ModelError, match="not UTF-8"):
        kr.load(data.replace(b"inner", b"inn\xffr"))


def test_original_names_apply_to_weights_and_must_differ(tmp_path):
    def renamed(**names):
        nodes = [placeholder("x", []), node("y", "Add", "x", "w")]
        return kr.load(
            write(tmp_path, nodes, {"w": 2.0}, userDefinedMetadata={"originalNames": names})
        )

    assert renamed(w="a:w", y="a:y").run({"x": 1}) == {"a:y": 3}
    with pytest.raises(kr.ModelError, match="originalNames are damaged"):
        renamed(w="x")


@pytest.mark.parametrize(
    ("op", "operands", "fed", "kind"),
    [
        ("Add", [floats(2), floats(3)], 1, kr.ShapeError),
        ("Neg", [[True]], 1, kr.DTypeError),
        ("Gather", [floats(2), [2]], 2, kr.IndexingError),
        ("Gather", [floats(2), [2]], 0, kr.IndexingError),
        ("Expand", [floats(1), [2**55]], 1, MemoryError),
        ("Expand", [floats(1), [2**55]], 0, MemoryError),
    ],
)
def test_a_fault_at_a_run_is_a_model_error_and_keeps_its_own_type(op, operands, fed, kind):
    data, feeds = one_node(op, *operands, fed=fed)
    with pytest.raises(kr.ModelError) as caught:
        kr.load(data).run(feeds)
    # As a worker process hands it back.
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, kind)
    assert (type(error), str(error)) == (type(caught.value), str(caught.value))


def test_a_graph_that_a_function_is_given_counts_once_for_each_use():
    def negations(start, name):
        names = [start, *(f"{name}{i}" for i in range(60))]
        return [helper.make_node("Neg", [a], [b]) for a, b in itertools.pairwise(names)]

    def info(name, dtype=1):
        return helper.make_tensor_value_info(name, dtype, [])

    names, opsets = ("then_branch", "else_branch"), [helper.make_opsetid("", 17)]
    choice, one = (
        helper.make_node("If", ["c"], ["k"]),
        helper.make_node("Constant", [], ["u"], value_float=1.0),
    )
    choice.attribute.extend(onnx.AttributeProto(name=n, ref_attr_name=n, type=5) for n in names)
    body = [*negations("x", "f"), choice, helper.make_node("Add", ["f59", "k"], ["y"])]
    function = helper.make_function("local", "F", ["x", "c"], ["y"], body, opsets, names)
    branch = helper.make_graph([one, *negations("u", "b")], "branch", [], [info("b59")])
    caller = helper.make_node(
        "F", ["x", "c"], ["y"], domain="local", **dict.fromkeys(names, branch)
    )
    graph = helper.make_graph([caller], "main", [info("x"), info("c", 9)], [info("y")])
    opsets.append(helper.make_opsetid("local", 1))
    model = helper.make_model(graph, functions=[function], opset_imports=opsets)
    assert kr.load(model.SerializeToString())(np.float32(2), np.array(True)) == 3
