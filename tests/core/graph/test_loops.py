"""scan, while_loop and cond: their results on each backend, their errors and their graphs."""

import gc
import pickle
import weakref
from dataclasses import dataclass

import numpy as np
import pytest

import kernelry as kr
from kernelry.engine.errors import ArgumentError, TraceError
from kernelry.testing.comparison import Precision
from kernelry.testing.divergence import Comparison
from support import python_loops
from support.graph_compiler import give_compiler
from support.mock_backend import batch_matmul, routes_of
from support.onnx_models import floats
from support.oracles import assert_close

W = floats(4, 4)


def program(xp, xs, scale):
    def step(carry, x):
        h = xp.tanh(carry["h"] @ W * xp.exp(scale) + x)
        return {"unused": xp.cos(carry["unused"]), "h": h, "same": carry["same"]}, xp.sort(h)

    last, ys = xp.scan(step, {"h": xs[0], "same": scale, "unused": scale}, xs, reverse=True)
    grown = xp.while_loop(lambda z: xp.sum(abs(z)) < 100, lambda z: z * 2, last["h"])
    return xp.cond(scale > 0, lambda z: z + 1, lambda z: z * last["same"], grown), ys


def traced():
    return kr.graph.trace(lambda *given: program(kr, *given), floats(6, 4), floats())


def check(function, scale=0.3):
    xs, scale = floats(6, 4), np.float32(scale)
    kr.tree_map(assert_close, function(xs, scale), program(python_loops, xs.astype(float), scale))


@pytest.mark.parametrize("scale", [0.3, -0.3])
@pytest.mark.parametrize("wrap", [kr.jit, lambda f: f])
def test_results_are_those_of_python_loops(backend, wrap, scale):
    check(wrap(lambda *given: program(kr, *given)), scale)


def test_a_device_gets_the_work_in_a_body(npu):
    npu.implement("BatchMatMul", batch_matmul)
    _, routes = routes_of(check, kr.jit(lambda *given: program(kr, *given)))
    assert routes.count(("BatchMatMul", "npu", "native")) == 6
    assert routes.count(("Scan", "npu", "decomposed")) == 1


def test_a_compiler_gets_a_body_once(npu):
    graphs = give_compiler(npu, refuses=("Scan", "While", "Cond"))
    check(kr.jit(lambda *given: program(kr, *given)))
    assert sum(node.op == "Tanh" for graph in graphs for node in graph.nodes) == 1


def test_a_loop_keeps_only_what_it_needs():
    graph = kr.graph.optimize(traced())
    (loop,) = (node for node in graph.nodes if node.op == "Scan")
    ops = {node.op for node in loop.attrs["body"].nodes}
    assert len(loop.inputs["carries"]) == 1
    assert "Tanh" in ops
    assert ops.isdisjoint({"Exp", "Cos"})
    check(graph)


def test_passes_printing_drawing_and_pickles_go_inside():
    def sine_for_tanh(graph):
        return kr.graph.rewrite(
            graph, lambda n, new: kr.sin(new[n.inputs["x"]]) if n.op == "Tanh" else None
        )

    graph = traced()
    twin, changed = pickle.loads(pickle.dumps(graph)), kr.graph.optimize(graph, [sine_for_tanh])
    assert "\n    body(in0: float32[4]," in str(changed)
    assert "= Sin(" in str(changed)
    assert 'label="Tanh"' in graph.to_dot().partition("subgraph cluster_")[2]
    assert graph.fingerprint() == twin.fingerprint() != changed.fingerprint()
    check(twin)


def test_no_cache_keeps_a_body():
    graph = kr.graph.optimize(traced())
    check(graph)
    bodies = [weakref.ref(node.attrs["body"]) for node in graph.nodes if "body" in node.attrs]
    del graph
    gc.collect()
    assert [body() for body in bodies] == [None, None]


def test_python_numbers_take_the_type_of_what_replaces_them():
    total, counts = kr.scan(lambda t, x: (t + x, 1), 0, np.float16([1, 2]))
    assert (total.dtype, total.item(), counts.numpy().tolist()) == (kr.float16, 3, [1, 1])
    assert kr.cond(0, lambda: 1, lambda: kr.asarray(2.5)) == 2.5
    root = kr.jit(lambda a: kr.while_loop(lambda x: x * x > a + 1e-5, lambda x: (x + a / x) / 2, a))
    assert root(4.0).item() == pytest.approx(2)


def test_no_steps_and_dataclasses(backend):
    @dataclass
    class State:
        x: np.ndarray
        rate: float

    def step(state, _):
        return State(state.x * state.rate, state.rate), state.x

    for length in (0, 3):
        last, ys = kr.scan(step, State(np.ones(2, np.float32), 2.0), length=length)
        assert (last.x.numpy().tolist(), ys.shape) == ([2**length] * 2, (length, 2))


X = kr.ones(3)


def assigning(carry, _):
    X[0] = carry
    return carry, None


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: kr.scan(lambda c, x: ({"a": [kr.tile(c["a"][0], 2)]}, x), {"a": [X]}, X),
            kr.ShapeError,
            r"carry\['a'\]\[0\] starts as float32\[3\], but one step makes it float32\[6\]\. Give",
        ),
        (
            lambda: kr.while_loop(lambda c: True, lambda c: c > 0, X),
            kr.DTypeError,
            r"while_loop: carry starts as float32\[3\], .* bool\[3\]\. Convert",
        ),
        (lambda: kr.scan(lambda c, x: ((c, c), x), X, X), ArgumentError, "same structure"),
        (lambda: kr.scan(lambda c, x: c, X, X), kr.DTypeError, r"Return \(carry, y\)"),
        (lambda: kr.scan(max, X, (X, X[1:])), kr.ShapeError, r"xs\[0\]: 3, xs\[1\]: 2"),
        (lambda: kr.scan(max, X), ArgumentError, "no length"),
        (lambda: kr.scan(max, X, length=-1), ArgumentError, "0 or more"),
        (lambda: kr.scan(assigning, 1.0, length=2), TraceError, "scan: the function assigns"),
        (lambda: kr.scan(lambda c, x: (float(x), x), 0.0, X), TraceError, "no data"),
        (lambda: kr.while_loop(lambda c: c > 0, abs, X), kr.ShapeError, "kr.any or kr.all"),
        (lambda: kr.cond(True, abs, kr.sum, X), kr.ShapeError, r"float32\[\] from if_false"),
        (lambda: kr.cond(True, abs, X), kr.DTypeError, "if_false is a Tensor"),
    ],
)
def test_an_error_names_the_value_and_the_fix(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert X.numpy().tolist() == [1, 1, 1]


INSIDE = {
    "scan": lambda f, x: kr.scan(lambda c, _: (f(c), None), x, length=2)[0],
    "while_loop": lambda f, x: kr.while_loop(lambda c: c[1] < 3, f, x),
    "cond": lambda f, x: kr.cond(x[0] > 0, lambda: f(f(x)), lambda: x),
    "vmap": lambda f, x: kr.vmap(lambda x: f(f(x)))(x[None])[0],
}
AROUND = {"eager": lambda f, x: f(x), "jit": lambda f, x: kr.jit(f)(x)}
AROUND["vmap"] = lambda f, x: kr.vmap(f)(x[None])[0]
AROUND["scan"] = lambda f, x: kr.scan(lambda _, x: (None, f(x)), None, x[None])[1][0]


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("inside", INSIDE)
def test_a_body_assigns_only_to_its_own_tensors(inside, around):
    def run(x, own):
        outer = x * 1

        def step(c):
            y = own(outer)
            y += c
            return y

        return INSIDE[inside](step, x)

    with kr.use_backend("reference"):
        assert AROUND[around](lambda x: run(x, kr.Tensor.copy), X).tolist() == [3, 3, 3]
        with pytest.raises(TraceError, match=f"{inside}: the function assigns"):
            AROUND[around](lambda x: run(x, lambda y: y), X)


def test_a_comparison_blames_a_node_in_the_body(npu):
    npu.implement("BatchMatMul", lambda *given, **attrs: batch_matmul(*given, **attrs) * 1.1)
    graph = kr.graph.trace(lambda xs: kr.scan(lambda h, x: (h @ W + x, h), kr.zeros(4), xs), W)
    found = (
        Comparison(graph, [W], "npu", "reference", Precision({}, None))
        .run(lambda *_: None)
        .divergence
    )
    assert (graph.nodes[found.index].op, found.node.op) == ("Scan", "BatchMatMul")
    assert "in the body of that Scan" in found.problem
