"""What a plan does so that a device gets few and large graphs, and the host a compiled one."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pytest

import kernelry as kr
from kernelry.cli.costs import spans
from kernelry.cli.timeline import stretches
from kernelry.graph.plans import partition
from support import oracles
from support.graph_compiler import give_compiler, kernels_in
from support.kernel_definitions import DEFINITIONS
from support.mock_backend import batch_matmul, routes_of

LAYERS = {"Attention", "LayerNorm", "Gelu"}
X = np.float32([0.5, -1, 2])


@pytest.fixture
def encoder(rng):
    """Two transformer blocks, their arguments and their result."""
    w, bias, scale = (rng.standard_normal(s, np.float32) / 3 for s in ((16, 16), 16, 16))
    x, mask = rng.standard_normal((2, 2, 5, 16), np.float32), rng.random((2, 1, 1, 5)) < 0.7

    def blocks(x, mask):
        for _ in range(2):
            x = kr.nn.layer_norm(x + kr.nn.attention(x, x, x @ w + bias, mask), scale, bias)
            x = kr.nn.gelu(x @ w + bias)
        return x

    y = x.astype(float)
    for _ in range(2):
        y = y + oracles.attention(y, y, y @ w + bias, mask, scale=0.25)
        y = DEFINITIONS["Gelu"](DEFINITIONS["LayerNorm"](y, 1e-5, scale, bias) @ w + bias, False)
    return kr.jit(blocks), (x, mask), y


@pytest.mark.parametrize(
    "refuses",
    [
        set(),
        LAYERS,
        {"_FusedMatMul", "Softmax"},
        LAYERS | {"_FusedMatMul", "Softmax"},
        LAYERS | {"BatchMatMul"},
    ],
)
def test_a_compiler_that_refuses_what_has_pieces_gets_one_graph(npu, encoder, refuses):
    f, arguments, expected = encoder
    graphs = give_compiler(npu, refuses)
    y, routes = routes_of(f, *arguments)
    np.testing.assert_allclose(y, expected, atol=1e-5)
    (kernels,) = kernels_in(graphs)
    assert LAYERS - refuses <= set(kernels) and refuses.isdisjoint(kernels)
    assert [route for *_, route in routes if route != "decomposed"] == ["native"]
    assert {name for name, _, route in routes if route == "decomposed"} <= refuses


def test_inlined_layers_share_what_they_derive_from_one_mask(npu, encoder):
    f, arguments, _ = encoder
    graphs = give_compiler(npu, LAYERS)
    f(*arguments)
    assert kernels_in(graphs)[0].count("Any") == 1


def test_inlined_pieces_are_fused_again(npu, rng):
    x, w = rng.standard_normal((1, 6, 6, 3), np.float32), rng.standard_normal((3, 3, 3, 4), "f")
    bias = rng.standard_normal(4, np.float32)
    graphs = give_compiler(npu, {"FusedConv2D", "Conv2D"})
    y = kr.jit(lambda x: kr.nn.relu(kr.nn.conv2d(x, w) + bias))(x)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), (1, 2))
    expected = np.maximum(np.einsum("nhwcij,ijco->nhwo", windows, w) + bias, 0)
    np.testing.assert_allclose(y, expected, atol=1e-5)
    (kernels,) = kernels_in(graphs)
    assert "_FusedMatMul" in kernels and not {"Add", "Relu"} & set(kernels)


@pytest.mark.parametrize("is_jitted", [False, True])
@pytest.mark.parametrize(
    ("layer", "piece", "function"),
    [
        (kr.nn.gelu, "Multiply", np.multiply),
        (lambda x: kr.nn.gelu(x, approximate=True), "Tanh", lambda x: np.tanh(x)),
        (kr.nn.layer_norm, "Sqrt", np.sqrt),
        (kr.nn.rms_norm, "RealDiv", np.divide),
        (lambda x: kr.nn.attention(x, x, x), "BatchMatMul", batch_matmul),
    ],
)
def test_a_backend_with_one_piece_of_a_layer_runs_it(npu, rng, layer, piece, function, is_jitted):
    x = rng.standard_normal((5, 4), np.float32)
    with kr.use_backend("reference"):
        expected = layer(x.astype(float)).numpy()
    npu.implement(piece, function)
    y, routes = routes_of(kr.jit(layer) if is_jitted else layer, x)
    np.testing.assert_allclose(y, expected, atol=1e-5)
    assert {route for name, _, route in routes if name == piece} == {"native"}


@pytest.mark.parametrize("is_jitted", [False, True])
def test_an_override_of_a_piece_takes_effect_in_a_layer(backend, is_jitted):
    @kr.register_kernel("Erf", backend, override=True)
    def zero(call):
        return call.backend.upload(np.zeros(*call.outputs[0]))

    try:
        for size in (3, 6000):
            x = np.linspace(-2, 2, size, dtype=np.float32)
            y = (kr.jit(kr.nn.gelu) if is_jitted else kr.nn.gelu)(x)
            np.testing.assert_array_equal(y, x / 2)
    finally:
        kr.unregister_kernel("Erf", backend)


def test_an_op_with_only_a_decomposition_is_compiled_with_its_neighbours(declare_op):
    cube = kr.Decomposition(lambda inputs, attrs: inputs["x"] * inputs["x"] * inputs["x"])
    declare_op("Cube", decompositions=[cube])
    with kr.use_backend("cpu"), kr.profile() as profile:
        y = kr.jit(lambda x: kr.run_kernel("Cube", {"x": x + 1}) - x)(X)
    np.testing.assert_array_equal(y, (X + 1) ** 3 - X)
    assert [record.reason for record in profile.records[1:]] == ["compiled"]


def test_a_side_branch_does_not_cut_a_graph_in_two(npu):
    graphs = give_compiler(npu, {"Floor"})
    y = kr.jit(lambda x, z: kr.exp(x) * kr.floor(z) + kr.tanh(x) * kr.floor(x))(X, 3 * X)
    np.testing.assert_allclose(y, np.exp(X) * np.floor(3 * X) + np.tanh(X) * np.floor(X), 1e-6)
    assert len(graphs) == 1


def test_parallel_branches_leave_the_device_together(npu):
    graphs = give_compiler(npu, {"Floor"})

    def branches(xp, x):
        return sum(xp.tanh(xp.floor(x * k)) for k in (2, 3, 5))

    np.testing.assert_allclose(kr.jit(lambda x: branches(kr, x))(X), branches(np, X), 1e-6)
    assert len(graphs) == 2


def test_a_node_is_not_parted_from_its_reader_for_nothing(npu):
    graphs = give_compiler(npu, {"Floor"})
    kr.jit(lambda x, z: kr.floor(kr.exp(x)) * kr.tanh(z))(X, X)
    assert kernels_in(graphs) == [["Exp"], ["Tanh", "Multiply"]]


def test_branches_are_not_all_held_at_once(npu, monkeypatch):
    monkeypatch.setattr(partition, "_WAITING_BYTES", 0)
    give_compiler(npu, {"Floor"})
    x = np.linspace(0, 1, 1 << 16, dtype=np.float32)
    f = kr.jit(lambda x: sum(kr.max(kr.floor(x * k)) for k in range(2, 102)))
    assert float(f(x)) == sum(range(2, 102))
    tracemalloc.start()
    f(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * x.nbytes


@pytest.mark.parametrize("seed", range(20))
def test_any_split_of_a_random_graph_gives_its_result(make_backend, seed):
    rng, names = np.random.default_rng(seed), ["add", "maximum", "minimum", "subtract", "hypot"]
    steps = [(rng.choice(names), *rng.integers(0, i + 2, 2)) for i in range(30)]

    def program(xp, *values):
        for name, a, b in steps:
            values += (getattr(xp, name)(values[a], values[b]),)
        return values[-8:]

    npu = make_backend(forward_to="cpu")
    give_compiler(npu, takes={"Add", "Maximum"})
    npu.implement("Sub", np.subtract)
    with kr.use_backend("npu"):
        results = kr.jit(lambda *xs: program(kr, *xs))(X, X[::-1])
    np.testing.assert_allclose(results, program(np, X, X[::-1]), atol=1e-5)


def test_what_is_left_for_the_host_is_compiled(make_backend, encoder, monkeypatch):
    from kernelry_cpu.backend import CpuBackend

    f, arguments, expected = encoder
    graphs, compile = [], CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", lambda s, g: graphs.append(g) or compile(s, g))
    make_backend(forward_to="cpu").implement("BatchMatMul", batch_matmul)
    with kr.use_backend("npu"):
        y, routes = routes_of(f, *arguments)
    np.testing.assert_allclose(y, expected, atol=1e-5)
    assert y.device == "npu"
    assert routes.count(("BatchMatMul", "npu", "native")) == 8
    assert routes.count(("Softmax", "cpu", "forwarded")) == 2
    forwarded = [name for name, _, route in routes if route == "forwarded" and name != "Reshape"]
    on_host = [name for kernels in kernels_in(graphs) for name in kernels if name != "Reshape"]
    assert sorted(on_host) == sorted(forwarded) and len(graphs) <= 9


def test_forwarding_in_a_plan_is_still_refused(make_backend):
    make_backend(forward_to="cpu")
    refusal = pytest.raises(kr.KernelNotFoundError, match=r"Exp.* is forwarded")
    with kr.use_backend("npu"), kr.flags.override(fallback="error"), refusal:
        kr.jit(kr.exp)(X)


def test_a_users_kernel_behind_the_host_still_gets_forwarded_calls(make_backend):
    make_backend(forward_to="cpu")
    kr.register_kernel("Exp", "reference", override=True)(kr.ArrayKernel(np.negative))
    try:
        with kr.use_backend("npu"):
            np.testing.assert_array_equal(kr.jit(lambda x: kr.exp(x) + 1)(X), 1 - X)
    finally:
        kr.unregister_kernel("Exp", "reference")


def test_a_declined_graph_runs_by_kernels_and_forwarding(npu):
    graphs = give_compiler(npu, {"Floor"}, declines=lambda graph: len(graph.nodes) > 1)
    npu.implement("Tanh", np.tanh)
    y, routes = routes_of(kr.jit(lambda x: kr.sin(kr.floor(kr.tanh(kr.exp(x)) * 9))), X)
    np.testing.assert_allclose(y, np.sin(np.floor(np.tanh(np.exp(X)) * 9)), 1e-6)
    assert kernels_in(graphs) == [["Sin"]]
    assert routes[:2] == [("Exp", "reference", "forwarded"), ("Tanh", "npu", "native")]


def test_compile_must_return_a_function(npu):
    npu.can_compile, npu.compile = lambda node: True, lambda graph: "done"
    with pytest.raises(kr.BackendError, match="compile returned 'done'"):
        kr.jit(kr.exp)(X)


def test_a_backends_passes_shape_its_own_plans_alone(npu):
    seen = []

    def sine_for_cosine(graph):
        seen.append([node.op for node in graph.nodes])
        return kr.graph.rewrite(
            graph,
            lambda node, new: (
                kr.sin(new[node.inputs["x"]] + np.pi / 2) if node.op == "Cos" else None
            ),
        )

    graphs, npu.passes = give_compiler(npu), (sine_for_cosine, "simplify")
    f = kr.jit(lambda x: kr.cos(x * 1))
    np.testing.assert_allclose(f(X), np.cos(X), 1e-6)
    with kr.use_backend("reference"):
        f(X)
    assert (seen, kernels_in(graphs)) == ([["Cos"]], [["Add", "Sin"]])


def test_an_older_backend_may_have_other_passes(npu):
    npu.passes = 3
    np.testing.assert_allclose(kr.jit(kr.exp)(X), np.exp(X))
    npu.passes = ["tile"]
    with pytest.warns(RuntimeWarning, match="'tile' is neither"):
        np.testing.assert_allclose(kr.jit(kr.exp)(X), np.exp(X))


def test_a_profile_puts_each_piece_after_its_own_call(make_backend, rng):
    """Both convolutions make their patches in one run on the host, before either product."""
    make_backend(forward_to="cpu").implement("BatchMatMul", batch_matmul)
    x, w = rng.random((1, 6, 6, 2), np.float32), rng.random((2, 3, 3, 2, 4), np.float32)

    def branches(x):
        relu, elu = (kr.fused.conv2d(x, w[i], activation=a) for i, a in enumerate(("relu", "elu")))
        return relu * elu

    with kr.use_backend("npu"), kr.profile() as profile:
        kr.jit(branches)(x)
    calls = [span for span in spans(profile.records) if span.call.depth == 0]
    pieces = [
        [r.name for r in span.pieces if r.name in ("BatchMatMul", "Relu", "Elu")] for span in calls
    ]
    assert [span.call.name for span in calls] == ["FusedConv2D", "FusedConv2D", "Multiply"]
    assert pieces == [["BatchMatMul", "Relu"], ["BatchMatMul", "Elu"], []]
    turns = [(start, end) for record, start, end in stretches(profile.records) if not record.depth]
    assert len(turns) > 3 and all(a[1] <= b[0] + 1e-9 for a, b in pairwise(turns))


@pytest.mark.parametrize(
    ("takes", "function"),
    [
        ({"BatchMatMul", "Multiply", "Softmax"}, lambda x: kr.nn.softmax(x @ x.mT * 0.3) @ x),
        ({"Erf", "Multiply", "FusedBatchNorm"}, kr.nn.gelu),
    ],
)
def test_a_compiler_of_just_one_spellings_kernels_still_gets_it_whole(npu, rng, takes, function):
    graphs, x = give_compiler(npu, takes={*takes, "Transpose"}), rng.random((2, 6, 16), np.float32)
    with kr.use_backend("npu"), kr.flags.override(fallback="error"):
        y = kr.jit(function)(x)
    assert len(graphs) == 1
    np.testing.assert_allclose(y, function(x.astype(float)), 1e-5)
