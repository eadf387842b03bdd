"""A model is traced once for many shapes, and is right for each of them."""

import gc
import itertools

import numpy as np
import pytest

import kernelry as kr
from kernelry import onnx_backend
from kernelry.engine.registry.backends import current_device
from kernelry.formats.onnx import registry
from kernelry.formats.program import Step
from kernelry.ops.subscripts import _picked
from support.graph_compiler import give_compiler
from support.onnx_models import floats, onnx_runtime, parsed

IMAGES = """(float[N, 3, H, W] x) => (y) {
    a = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(x, w)
    b = BatchNormalization(a, scale, shift, shift, scale)
    c = Relu(b)
    d = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(c)
    e = Conv<pads=[1, 1, 1, 1]>(d, v)
    f = Add(d, e)
    y = Concat<axis=1>(f, d)
}"""
IMAGE_WEIGHTS = {"w": floats(16, 3, 3, 3), "v": floats(16, 16, 3, 3), "shift": floats(16)}
IMAGE_WEIGHTS["scale"] = floats(16) ** 2 + 1
TOKENS = """(float[N, T, 8] x) => (y) {
    shape = Shape(x)
    front = Slice(shape, zero, two)
    length = Slice(shape, one, two)
    places = Slice(table, zero, length)
    a = Add(x, places)
    split = Concat<axis=0>(front, heads)
    b = Reshape(a, split)
    q = Transpose<perm=[0, 2, 1, 3]>(b)
    k = Transpose<perm=[0, 2, 3, 1]>(b)
    scores = MatMul(q, k)
    count = Squeeze(length)
    steps = Range(first, count, step)
    bias = Cast<to=1>(steps)
    size = Cast<to=1>(count)
    c = Add(scores, bias)
    d = Div(c, size)
    y = Softmax(d)
}"""
TOKEN_WEIGHTS = {"zero": [0], "one": [1], "two": [2], "heads": [2, -1], "first": 0, "step": 1}
TOKEN_WEIGHTS["table"] = floats(64, 8)


@pytest.fixture
def traced(monkeypatch):
    """The labels of the steps that have been traced."""
    labels, apply = [], Step.apply
    monkeypatch.setattr(Step, "apply", lambda s, values: labels.append(s.label) or apply(s, values))
    return labels


def assert_right(model, data, shapes):
    for shape in shapes:
        feeds = {"x": floats(*shape)}
        (expected,) = onnx_runtime(data, feeds)
        tolerance = 1e-5 * np.abs(expected).max(initial=0)
        np.testing.assert_allclose(model.run(feeds)["y"], expected, 0, tolerance, strict=True)


@pytest.mark.parametrize("optimize", [False, True])
def test_new_image_sizes_are_not_traced(backend, optimize, traced):
    data = parsed(IMAGES, **IMAGE_WEIGHTS)
    model = kr.load(data, optimize=optimize)
    assert_right(model, data, [(1, 3, 20, 20), (1, 3, 23, 18)])
    traced.clear()
    assert_right(model, data, [(1, 3, h, w) for h, w in [(16, 16), (31, 32), (12, 55), (64, 9)]])
    assert not traced
    assert_right(model, data, [(2, 3, 9, 9), (1, 3, 1, 4), (3, 3, 3, 3), (1, 3, 4, 17)])


@pytest.mark.parametrize("optimize", [False, True])
def test_new_lengths_are_not_traced_though_the_model_computes_with_them(backend, optimize, traced):
    data = parsed(TOKENS, **TOKEN_WEIGHTS)
    model = kr.load(data, optimize=optimize)
    assert_right(model, data, [(3, 9, 8), (5, 11, 8)])
    traced.clear()
    assert_right(model, data, [(3, 5, 8), (6, 17, 8), (7, 63, 8)])
    assert not traced
    assert_right(model, data, [(n, t, 8) for n in (1, 2) for t in (1, 2, 4, 8, 64)])


def test_shapes_that_do_not_fit_are_refused_and_spoil_nothing(traced):
    data = parsed(TOKENS, **TOKEN_WEIGHTS)
    model = kr.load(data)
    assert_right(model, data, [(1, 9, 8)])
    for length in (65, 66, 67):
        with pytest.raises(kr.ShapeError, match=rf"\(1, {length}, 8\)"):
            model.run({"x": floats(1, length, 8)})
    assert_right(model, data, [(1, 10, 8)])
    traced.clear()
    assert_right(model, data, [(1, 11, 8)])
    assert not traced
    with pytest.raises(kr.ShapeError, match=r"\(1, 70, 8\)"):
        model.run({"x": floats(1, 70, 8)})


def swallowing(n):
    try:
        return int(n)
    except BaseException:
        return -1


@pytest.mark.parametrize(
    "use",
    [
        lambda n: 1 if n % 5 == 0 else 2,
        lambda n: min(n, 7) > 6,
        lambda n: n in {6, 9},
        lambda n: {8: 3}.get(n, 4),
        lambda n: len(range(n)),
        lambda n: len(f"{n}"),
        lambda n: float(np.sqrt(n)),
        lambda n: np.array([n, 1]).sum().item(),
        lambda n: (n / 2).is_integer(),
        lambda n: n.bit_length(),
        lambda n: 3 if isinstance(n, int) else 4,
        lambda n: n,
        swallowing,
    ],
)
def test_whatever_a_users_importer_does_with_a_length_holds_for_that_length_alone(use, monkeypatch):
    monkeypatch.setitem(registry.IMPORTERS, ("", "Relu"), {})
    onnx_backend.register_importer("Relu")(lambda x: x * use(x.shape[0]))
    model = kr.load(parsed("(float[N] x) => (y) { y = Relu(x) }"))
    for n in range(3, 13):
        expected = np.full(n, use(n), np.float32)
        np.testing.assert_array_equal(model(np.ones(n, np.float32)), expected, strict=True)


def test_a_backend_that_asks_for_free_lengths_compiles_once(npu):
    npu.free_lengths, shapes = True, []
    npu.can_compile = lambda node: True

    def compile(graph):
        rows, columns = graph.outputs[0].shape
        shapes.append((str(rows), columns))
        return lambda x: (npu.allocate(np.resize(npu.buffers[x], (int(rows), columns))),)

    npu.compile = compile
    data = parsed("(float[N, 3] x) => (y) { y = Concat<axis=0>(x, x) }")
    assert_right(kr.load(data), data, [(n, 3) for n in (5, 2, 9, 100)])
    assert shapes == [("2*N", 3)]


def test_any_other_backend_gets_numbers(npu, traced):
    graphs, data = give_compiler(npu), parsed(TOKENS, **TOKEN_WEIGHTS)
    model = kr.load(data)
    assert_right(model, data, [(3, 9, 8), (5, 11, 8)])
    traced.clear()
    assert_right(model, data, [(3, 5, 8), (6, 17, 8), (3, 5, 8)])
    assert (len(graphs), traced) == (4, [])
    values = [x for graph in graphs for node in graph.nodes for x in node.outputs]
    assert {type(n) for x in values for n in x.shape} == {int}


@pytest.mark.parametrize("backend", ["cpu", "wasm"], indirect=True)
def test_a_new_length_builds_nothing(backend, monkeypatch):
    data = parsed(TOKENS, **TOKEN_WEIGHTS)
    model = kr.load(data)
    assert_right(model, data, [(3, 9, 8), (5, 11, 8)])
    monkeypatch.setattr(type(current_device().backend), "compile", None)
    assert_right(model, data, [(n % 5 + 2, n, 8) for n in range(4, 64, 3)])


def test_the_profile_says_why_a_model_was_traced_again():
    model = kr.load(parsed(TOKENS, **TOKEN_WEIGHTS))
    with kr.profile() as profile:
        for length in (9, 11, 12, 1):
            model(floats(3, length, 8))
    assert len(profile.traces) == 2
    assert "relied on T > 1, and it is now 1" in profile.traces[-1]
    assert profile.traces[-1] in str(profile)


def test_the_profile_explains_a_first_stage_too():
    model = kr.load(parsed("(float[N] x) => (y) { y = NonZero(x) }"))
    with kr.profile() as profile:
        assert [model(np.ones(n)).shape[1] for n in (3, 4, 1)] == [3, 4, 1]
    assert "N > 1, and it is now 1" in profile.traces[-1]


def test_an_operator_that_is_a_function_keeps_its_lengths_free():
    data = parsed("(float[N, 3] x) => (y) { y = CenterCropPad<axes=[1]>(x, two) }", 18, two=[2])
    model = kr.load(data)
    with kr.profile() as profile:
        assert_right(model, data, [(n, 3) for n in (5, 6, 9)])
    assert len(profile.traces) == 1


@pytest.mark.parametrize("name", ["axes", "starts", "steps"])
def test_a_slice_may_take_any_of_its_numbers_from_an_input(name):
    fixed = {"starts": [2], "ends": [5], "axes": [2], "steps": [2]}
    del fixed[name]
    text = "(float[A, B, C, D] x, int64[1] NAME) => (y) { y = Slice(x, starts, ends, axes, steps) }"
    data = parsed(text.replace("NAME", name), **fixed)
    model = kr.load(data)
    for number in (2, 3, 2, 1, 3):
        feeds = {"x": floats(4, 5, 6, 7), name: np.int64([number])}
        np.testing.assert_array_equal(model(feeds), onnx_runtime(data, feeds)[0], strict=True)


def test_slices_follow_pythons_rules():
    ends = [None, *range(-5, 6), 2**63]
    for length, *parts in itertools.product(range(5), ends, ends, [None, 1, 2, -1, -3]):
        start, size, step = _picked(slice(*parts), length)
        assert [start + i * step for i in range(size)] == list(range(length)[slice(*parts)])


@pytest.mark.parametrize("enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(enabled):
    model = kr.load(parsed(TOKENS, **TOKEN_WEIGHTS))
    (gc.enable if enabled else gc.disable)()
    try:
        model(floats(1, 3, 8))
        with pytest.raises(kr.ShapeError):
            model(floats(1, 99, 8))
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


# As a speech model stretches each token, and a detector keeps some rows.
COUNTED = """(float[T, 4] x) => (y) {
    sums = ReduceSum<keepdims=0>(x, one)
    mask = Greater(sums, nothing)
    found = NonZero(mask)
    rows = Transpose(found)
    kept = GatherND(x, rows)
    doubled = Add(kept, kept)
    changed = ScatterND(x, rows, doubled)
    best = ArgMax<axis=1>(changed)
    peaks = GatherElements<axis=1>(changed, best)
    total = ReduceSum<keepdims=0>(best)
    frames = Cast<to=1>(total)
    whole = Cast<to=7>(frames)
    limit = Cast<to=1>(whole)
    times = Range(nothing, limit, step)
    table = Mul(peaks, times)
    length = Shape<end=1>(x)
    pads = Concat<axis=0>(none, length, zero, zero, zero)
    y = Pad(table, pads)
}"""
COUNTED_WEIGHTS = {"one": [1], "zero": [0], "nothing": 0.0, "step": 1.0, "none": np.int64([])}


@pytest.mark.parametrize("optimize", [False, True])
def test_counts_that_come_from_values_are_left_free_too(backend, optimize, traced):
    text = COUNTED.replace("nothing, limit, step", "first, total, next").replace(
        "Mul(peaks, times)", "Mul(peaks, seconds) seconds = Cast<to=1>(times)"
    )
    data = parsed(text, first=0, next=1, **COUNTED_WEIGHTS)
    model = kr.load(data, optimize=optimize)
    assert_right(model, data, [(n, 4) for n in range(80, 90)])
    traced.clear()
    assert_right(model, data, [(n, 4) for n in (91, 100, 100, 100, 77)])
    assert not traced
    assert_right(model, data, [(n, 4) for n in (1, 2, 3, 4) * 4])


def test_a_count_that_is_read_as_a_float_is_traced_for_each_value():
    data = parsed(COUNTED, **COUNTED_WEIGHTS)
    assert_right(kr.load(data), data, [(n, 4) for n in (30, 30, 30, 31, 32, 2, 33, 1)])


def test_a_range_of_floats_may_end_at_a_free_length(traced):
    data = parsed(
        """(float[T] x) => (y) {
            size = Size(x) limit = Cast<to=1>(size) times = Range(first, limit, step)
            y = Mul(x, times)
        }""",
        first=0.0,
        step=1.0,
    )
    model = kr.load(data)
    assert_right(model, data, [(5,), (6,)])
    traced.clear()
    assert_right(model, data, [(7,), (40,)])
    assert not traced


def test_branches_and_loops_follow_the_values_at_every_length():
    data = parsed(
        """(float[T] x) => (y) {
            s = ReduceSum<keepdims=0>(x) up = Greater(s, nothing)
            z = If(up) <then_branch = a () => (p) { n = Shape(x) p = Tile(x, n) },
                        else_branch = b () => (q) { m = Greater(x, nothing) q = Compress(x, m) }>
            y = Loop(most, always, z) <body = c (int64 i, bool g, v) => (bool more, w) {
                size = Size(v) scale = Cast<to=1>(size) u = Abs(v) w = Add(u, scale)
                total = ReduceSum<keepdims=0>(w) more = Less(total, enough)
            }>
        }""",
        nothing=0.0,
        enough=200.0,
        most=6,
        always=True,
    )
    assert_right(kr.load(data), data, [(n,) for n in [*range(3, 12)] * 3])


def test_a_count_too_large_is_a_model_error_once_counts_are_free():
    model = kr.load(parsed("(int64 n) => (y) { y = Range(zero, n, one) }", zero=0, one=1))
    for n in (3, 4, 5):
        np.testing.assert_array_equal(model(n), np.arange(n))
    with pytest.raises(kr.ModelError, match="Range"):
        model(2**62)
