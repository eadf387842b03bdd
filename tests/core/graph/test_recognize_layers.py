"""Spellings of layers, and near misses. Each is a function of `xp`, and NumPy gives its answers."""

import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import kernelry as kr
from support.graph_compiler import give_compiler
from support.onnx_models import onnx_runtime, parsed
from support.oracles import assert_close
from support.rewrites import kernels, normal

LAYERS = ("LayerNorm", "RMSNorm", "Gelu", "Attention")
SHARED = ("sqrt", "square", "tanh", "exp", "mean", "sum", "max", "var", "maximum", "where", "floor")
SHARED += ("isnan", "reshape", "permute_dims", "repeat", "tile", "einsum", "broadcast_to")
KR = SimpleNamespace(
    **{name: getattr(kr, name) for name in SHARED},
    erf=kr.erf,
    sigmoid=kr.nn.sigmoid,
    softmax=kr.nn.softmax,
)


def spelt_softmax(xp, x, axis=-1):
    powers = xp.exp(x - xp.max(x, axis=axis, keepdims=True))
    return powers / xp.sum(powers, axis=axis, keepdims=True)


NP = SimpleNamespace(
    **{name: getattr(np, name) for name in SHARED},
    erf=np.vectorize(math.erf),
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    softmax=lambda x, axis=-1: spelt_softmax(np, x, axis),
)


def checked(f, *inputs):
    """The optimized graph of `f`, after comparing its results with NumPy's in float64."""
    graph = kr.graph.optimize(kr.graph.trace(lambda *given: f(KR, *given), *inputs))
    with np.errstate(all="ignore"):
        want = f(NP, *(x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs))
    with kr.use_backend("reference"):
        got = graph(*inputs)
    for y, expected in zip(got, want, strict=True) if type(got) is tuple else [(got, want)]:
        assert_close(y.numpy(), expected)
    return graph


def layers(graph):
    return [node.op for node in graph.nodes if node.op in LAYERS]


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


X, W, B = normal(3, 6, 6) * 2, normal(6), normal(2, 6)[0]
S, C = math.sqrt(2 / math.pi), 0.044715


@each(
    {
        "torch": lambda xp, x: x * (xp.erf(x / 1.4142135) + 1) * 0.5,
        "half first": lambda xp, x: 0.5 * x * (1 + xp.erf(x * 0.70710678)),
        "gate first": lambda xp, x: x * ((1 + xp.erf(x / math.sqrt(2))) / 2),
        "a sum": lambda xp, x: x / 2 + x / 2 * xp.erf(x / math.sqrt(2)),
        "erfc": lambda xp, x: 0.5 * x * (1 - xp.erf(-x * math.sqrt(0.5))),
        "gpt2": lambda xp, x: 0.5 * x * (1 + xp.tanh(S * (x + C * x**3))),
        "bloom": lambda xp, x: x * 0.5 * (1 + xp.tanh(0.79788456 * x * (1 + C * x * x))),
        "horner": lambda xp, x: x * (0.5 + 0.5 * xp.tanh(x * (0.797885 + 0.0356774 * x**2))),
        "sigmoid": lambda xp, x: x * xp.sigmoid(2 * S * (x + C * x * x * x)),
    }
)
def test_gelu(case):
    assert kernels(checked(case, X)) == "Gelu"
    assert kernels(checked(lambda xp, x: case(xp, x * x - 1), X)) == "Multiply Sub Gelu"


@each(
    {
        "short root": lambda xp, x: x * (xp.erf(x / 1.41) + 1) * 0.5,
        "no half": lambda xp, x: x * (xp.erf(x / math.sqrt(2)) + 1),
        "other side": lambda xp, x: x * (1 - xp.erf(x / math.sqrt(2))) * 0.5,
        "other factor": lambda xp, x: xp.exp(x) * (xp.erf(x / math.sqrt(2)) + 1) * 0.5,
        "other cubic": lambda xp, x: 0.5 * x * (1 + xp.tanh(S * (x + 0.0447 * x**3))),
        "a square": lambda xp, x: 0.5 * x * (1 + xp.tanh(S * (x + C * x**2))),
        "quick": lambda xp, x: x * xp.sigmoid(1.702 * x),
        "shared gate": lambda xp, x: (x * (g := xp.erf(x / math.sqrt(2)) + 1) * 0.5, g),
        "stretched": lambda xp, x: (
            x * (xp.erf(x / math.sqrt(2)) + np.ones((2, 1, 1, 1), np.float32)) * 0.5
        ),
    }
)
def test_nearly_gelu(case):
    assert not layers(checked(case, X))


def test_a_constant_must_have_the_digits_of_its_dtype():
    def gelu(root):
        return lambda xp, x: x * (xp.erf(x / root) + 1) * 0.5

    assert not layers(checked(gelu(1.4142135), X.astype(np.float64)))
    assert layers(checked(gelu(math.sqrt(2)), X.astype(np.float64)))


def mean(xp, x, axis=-1):
    return xp.mean(x, axis=axis, keepdims=True)


def unit(xp, x, axis=-1, epsilon=1e-2):
    centred = x - mean(xp, x, axis)
    return centred / xp.sqrt(mean(xp, centred**2, axis) + epsilon)


def keras_norm(xp, x):
    m = mean(xp, x)
    inverse = 1 / xp.sqrt(mean(xp, xp.square(x - m)) + 1e-3) * W
    return x * inverse + (B - m * inverse)


def flax_norm(xp, x):
    m = xp.mean(x, axis=-1)
    variance = xp.maximum(xp.mean(x * x, axis=-1) - m * m, 0)
    return (x - m[..., None]) * ((variance[..., None] + 1e-2) ** -0.5 * W) + B


def summed_norm(xp, x):
    centred = x - xp.sum(x, axis=-1, keepdims=True) / 6
    return W * centred / xp.sqrt(1e-2 + xp.sum(centred * centred, axis=-1)[..., None] * (1 / 6))


@each(
    {
        "torch": lambda xp, x: unit(xp, x) * W + B,
        "bare": unit,
        "no epsilon": lambda xp, x: unit(xp, x, epsilon=0),
        "offset alone": lambda xp, x: unit(xp, x) - B,
        "numbers": lambda xp, x: unit(xp, x) * 3 + 1,
        "var": lambda xp, x: (x - mean(xp, x)) / xp.sqrt(xp.var(x, axis=-1, keepdims=True) + 1),
        "two axes": lambda xp, x: unit(xp, x, (1, 2)) * normal(6, 6) + normal(1, 6, 6),
        "keras": keras_norm,
        "flax": flax_norm,
        "sums": summed_norm,
    }
)
def test_layer_norm(case):
    assert kernels(checked(case, X)) == "LayerNorm"


@each(
    {
        "llama": lambda xp, x: W * (x * (1 / xp.sqrt(mean(xp, x**2) + 1e-2))),
        "gemma": lambda xp, x: x * (mean(xp, x * x) + 1e-2) ** -0.5 * (1 + W),
        "bare": lambda xp, x: x / xp.sqrt(mean(xp, xp.square(x))),
    }
)
def test_rms_norm(case):
    assert kernels(checked(case, X)) == "RMSNorm"


def rms_over(xp, x, squares):
    return x / xp.sqrt(squares + 1e-2)


@each(
    {
        "other axis": lambda xp, x: unit(xp, x, 1),
        "instance norm": lambda xp, x: unit(xp, x, (1, 2)),
        "epsilon outside": lambda xp, x: x / (xp.sqrt(mean(xp, x * x)) + 1e-2) * W,
        "negative epsilon": lambda xp, x: unit(xp, x, epsilon=-1e-2),
        "unit length": lambda xp, x: rms_over(xp, x, xp.sum(x * x, axis=-1, keepdims=True)),
        "unbiased": lambda xp, x: rms_over(xp, x, xp.sum(x * x, axis=-1, keepdims=True) / 5),
        "along columns": lambda xp, x: rms_over(xp, x, xp.mean(x * x, axis=-1)[:, None]),
        "not centred": lambda xp, x: rms_over(xp, x, xp.var(x, axis=-1, keepdims=True)),
        "other data": lambda xp, x: rms_over(xp, x + 1, mean(xp, x * x)),
        "other mean": lambda xp, x: rms_over(
            xp, x - mean(xp, x, 1), xp.var(x, axis=-1, keepdims=True)
        ),
        "times the root": lambda xp, x: x * xp.sqrt(mean(xp, x * x) + 1),
        "shared mean": lambda xp, x: (unit(xp, x), mean(xp, x)),
        "a jump": lambda xp, x: xp.floor(x / xp.sqrt(mean(xp, x * x))),
    }
)
def test_nearly_a_norm(case):
    assert not layers(checked(case, X))


def test_what_is_no_parameter_stays_after_the_norm():
    assert kernels(checked(lambda xp, x: unit(xp, x) * W[:, None], X)) == "LayerNorm Multiply"
    assert kernels(checked(lambda xp, x: unit(xp, x) * W + x, X)) == "LayerNorm Add"
    shared = checked(lambda xp, x: (unit(xp, x) * W, unit(xp, x) + B), X)
    assert kernels(shared) == "LayerNorm Multiply Add"
    assert kernels(checked(lambda xp, x, w, b: unit(xp, x) * w + b, X, W, B)) == "LayerNorm"


def test_transposes_do_not_hide_a_norm():
    graph = checked(lambda xp, x: unit(xp, x.mT) * W + B, X)
    assert kernels(graph) == "Transpose LayerNorm"
    graph = checked(lambda xp, x: (unit(xp, x.mT, 1) * W[:, None]).mT, X)
    assert kernels(graph) == "LayerNorm"


Q, K, V = normal(2, 4, 5, 8), normal(2, 4, 7, 8), normal(2, 4, 7, 3)
BIAS = normal(1, 4, 5, 7)
KEEP = normal(2, 1, 5, 7) > -0.5
KEEP[1, 0, 2] = False
TRIANGLE = np.tri(5, 7, 2, bool)
LOWEST = float(np.finfo(np.float32).min)


def flat(xp, x):
    return xp.reshape(x, (8, *x.shape[2:]))


def guarded(xp, weights):
    return xp.where(xp.isnan(weights), 0, weights)


@each(
    {
        "plain": lambda xp, q, k, v: xp.softmax(q @ k.mT) @ v,
        "scores scaled": lambda xp, q, k, v: xp.softmax(q @ k.mT / 3 + BIAS) @ v,
        "queries scaled": lambda xp, q, k, v: xp.softmax((q * 0.3) @ k.mT) @ v,
        "both scaled": lambda xp, q, k, v: xp.softmax((q * 0.6) @ (k.mT * 0.6)) @ v,
        "mask scaled": lambda xp, q, k, v: xp.softmax((BIAS + q @ k.mT) * 0.3 - BIAS[0, 0]) @ v,
        "capped": lambda xp, q, k, v: xp.softmax(xp.tanh(q @ k.mT / 8) * 3 + BIAS) @ v,
        "spelt softmax": lambda xp, q, k, v: spelt_softmax(xp, q @ k.mT) @ v,
        "flat heads": lambda xp, q, k, v: (
            xp.softmax(flat(xp, q) @ flat(xp, k).mT + normal(8, 1, 7)) @ flat(xp, v)
        ),
        "flat but for the mask": lambda xp, q, k, v: (
            xp.softmax(flat(xp, xp.reshape(flat(xp, q) @ flat(xp, k).mT, (2, 4, 5, 7)) + BIAS))
            @ flat(xp, v)
        ),
        "windows": lambda xp, q, k, v: (
            xp.softmax(flat(xp, xp.reshape(q @ k.mT + BIAS, (4, 2, 5, 7)) + normal(2, 1, 7)))
            @ flat(xp, v)
        ),
        "keys first": lambda xp, q, k, v: xp.softmax(k @ q.mT + BIAS.mT, axis=2).mT @ v,
        "causal": lambda xp, q, k, v: xp.softmax(xp.where(TRIANGLE, q @ k.mT, -1e9)) @ v,
        "causal with a bias": lambda xp, q, k, v: (
            xp.softmax(xp.where(~TRIANGLE, -math.inf, q @ k.mT + BIAS)) @ v
        ),
        "other triangle": lambda xp, q, k, v: (
            xp.softmax(xp.where(np.tri(5, 7, 0, bool), q @ k.mT, LOWEST)) @ v
        ),
    }
)
def test_attention(case):
    assert kernels(checked(case, Q, K, V)) == "Attention"


def test_a_constant_triangle_is_no_mask():
    def causal(xp, q, k, v):
        return xp.softmax(xp.where(TRIANGLE, q @ k.mT, -math.inf)) @ v

    (node,) = checked(causal, Q, K, V).nodes
    assert (node.attrs["causal"], "mask" in node.inputs) == (True, False)


@pytest.mark.parametrize("guard", [guarded, lambda xp, weights: weights])
@each(
    {
        "where": lambda xp, s, keep: xp.where(keep, s, -math.inf),
        "fill": lambda xp, s, keep: xp.where(xp.broadcast_to(~keep, s.shape), -math.inf, s) / 2,
        "two": lambda xp, s, keep: xp.where(keep[:, :, :1], xp.where(keep, s, -np.inf), -np.inf),
        "added": lambda xp, s, keep: s + xp.where(keep, s.dtype.type(0), -math.inf),
    }
)
def test_empty_rows_and_nan_keys_give_what_they_gave(case, guard):
    keys = K.copy()
    keys[0, 1, 3, 0] = np.nan
    graph = checked(
        lambda xp, q, k, v, keep: guard(xp, xp.softmax(case(xp, q @ k.mT, keep))) @ v,
        *(Q, keys, V, KEEP),
    )
    assert layers(graph) == ["Attention"]


def heads(xp, x, seed, count=4):
    y = x @ (normal(seed, 6, 2 * count)[0] / 2)
    return xp.permute_dims(xp.reshape(y, (*x.shape[:2], count, 2)), (0, 2, 1, 3))


@pytest.mark.parametrize("fill", [-1e9, LOWEST, -math.inf])
@pytest.mark.parametrize("biased", [False, True])
def test_a_finite_fill_still_weighs_hidden_keys_alike(fill, biased):
    def attend(xp, x, keep):
        scores = xp.where(keep, heads(xp, x, 1) @ heads(xp, x, 2).mT, fill)
        return xp.softmax(scores + normal(4, 6, 6) if biased else scores) @ heads(xp, x, 3)

    keep = normal(3, 1, 1, 6) > 0
    keep[1] = False
    if biased and fill == -1e9:  # where float64 keeps the bias, float32 loses it
        assert not layers(kr.graph.optimize(kr.graph.trace(lambda *a: attend(KR, *a), X, keep)))
    else:
        assert layers(checked(attend, X, keep)) == ["Attention"]


@each(
    {
        "small fill": lambda xp, s, keep: xp.softmax(xp.where(keep, s, -3.0)),
        "finite fill over a NaN": lambda xp, s, keep: xp.softmax(xp.where(keep, s, LOWEST)),
        "fill and bias over a NaN": lambda xp, s, keep: xp.softmax(
            xp.where(keep, s + BIAS, -math.inf)
        ),
        "down the queries": lambda xp, s, keep: xp.softmax(s, axis=2),
        "across the heads": lambda xp, s, keep: xp.softmax(s, axis=1),
        "negative scale": lambda xp, s, keep: xp.softmax(xp.where(keep, s, -math.inf) * -2),
        "subtracted": lambda xp, s, keep: xp.softmax(BIAS - s),
        "divisor": lambda xp, s, keep: xp.softmax(2 / s),
        "capped after the mask": lambda xp, s, keep: xp.softmax(xp.tanh(s + BIAS)),
        "scores read twice": lambda xp, s, keep: xp.softmax(s + mean(xp, s, 1)),
        "weights scaled": lambda xp, s, keep: xp.softmax(s) * BIAS,
        "other guard": lambda xp, s, keep: xp.where(xp.isnan(w := xp.softmax(s)), 1, w),
        "scrambled": lambda xp, s, keep: xp.softmax(xp.reshape(s, (2, 4, 7, 5))).mT,
    }
)
def test_nearly_attention(case):
    keys = K.copy()
    keys[0, 1, 3, 0] = np.nan
    graph = checked(lambda xp, q, k, v, keep: case(xp, q @ k.mT, keep) @ v, Q, keys, V, KEEP)
    assert not layers(graph)


@each(
    {
        "weights wanted": lambda xp, q, k, v: ((w := xp.softmax(q @ k.mT)) @ v, w),
        "dense layers": lambda xp, q, k, v: xp.softmax(q @ K.mT) @ V,
        "keys stored transposed": lambda xp, q, k, v: (
            xp.softmax(q @ xp.reshape(k, (2, 4, 8, 7))) @ v
        ),
    }
)
def test_attention_that_would_cost_more_stays(case):
    assert not layers(checked(case, Q, K, V))


@pytest.mark.parametrize("sizes", [(2, 5, 7), (1, 5, 7), (2, 1, 7), (2, 4, 4), (1, 1, 2)])
@pytest.mark.parametrize("groups", [1, 2, 4])
@each(
    {
        "keras": ("aecd,abcd->acbe", "acbe,aecd->abcd"),
        "flax": ("bkhd,bqhd->bhqk", "bhqk,bkhd->bqhd"),
        "result transposed": ("bkhd,bqhd->bhqk", "bhqk,bkhd->bdhq"),
    }
)
def test_heads_in_any_layout_are_transposed_once_and_never_repeated(case, groups, sizes):
    def attend(xp, q, k, v, mask):
        k, v = (xp.repeat(x, 4 // groups, axis=2) for x in (k, v))
        return xp.einsum(case[1], xp.softmax(xp.einsum(case[0], k, q / 3) + mask), v)

    batch, queries, keys = sizes
    k, v = normal(batch, keys, groups, 8), normal(batch, keys, groups, 4)
    graph = checked(attend, normal(batch, queries, 4, 8), k, v, normal(batch, 1, 1, keys))
    counts = Counter(kernels(graph).split())
    assert counts.pop("Transpose", 0) <= 4
    assert counts == {"Attention": 1}


def test_heads_that_repeat_in_another_order_are_copied():
    def attend(xp, q, k, v):
        return xp.softmax(q @ xp.tile(k, (1, 2, 1, 1)).mT) @ xp.repeat(v, 2, axis=1)

    graph = checked(attend, Q, K[:, :2], V[:, :2])
    assert graph.nodes[-1].inputs["key"].shape == K.shape


def test_keys_that_broadcast():
    def attend(xp, q, k, v):
        return xp.softmax(q @ k.mT + BIAS) @ v

    for part in (np.s_[:, :1], np.s_[:1], np.s_[0, 0]):
        assert layers(checked(attend, Q, K[part], V[part])) == ["Attention"]


BLOCK = """
(float[batch, length, 8] x, float[batch, 1, 1, length] mask) => (float[batch, length, 8] y) {
    m = ReduceMean<axes = [-1]>(x)
    c = Sub(x, m)
    squares = Pow(c, two)
    variance = ReduceMean<axes = [-1]>(squares)
    padded = Add(variance, epsilon)
    deviation = Sqrt(padded)
    u = Div(c, deviation)
    scaled = Mul(u, w)
    n = Add(scaled, b)
    split = Reshape(n, by_heads)
    v = Transpose<perm = [0, 2, 1, 3]>(split)
    k = Transpose<perm = [0, 2, 3, 1]>(split)
    products = MatMul(v, k)
    scores = Div(products, root)
    masked = Add(scores, mask)
    weights = Softmax<axis = -1>(masked)
    mixed = MatMul(weights, v)
    back = Transpose<perm = [0, 2, 1, 3]>(mixed)
    h = Reshape(back, joined)
    cube = Pow(h, three)
    small = Mul(cube, cubic)
    inner = Add(h, small)
    argument = Mul(inner, slope)
    t = Tanh(argument)
    gate = Add(t, one)
    twice = Mul(h, gate)
    y = Div(twice, two)
}
"""
NUMBERS = {"one": 1, "two": 2, "three": 3, "epsilon": 1e-3, "root": 3, "cubic": C, "slope": S}


def block():
    weights = {name: np.array(number, np.float32) for name, number in NUMBERS.items()}
    shapes = {"by_heads": np.array([0, 0, 2, 4]), "joined": np.array([0, 0, 8])}
    return parsed(BLOCK, w=normal(8), b=normal(1, 8)[0] / 2, **weights, **shapes)


def run_block(model, batch=2, length=5):
    feeds = {"x": normal(batch, length, 8), "mask": normal(batch, 1, 1, length)}
    assert_close(model.run(feeds)["y"], onnx_runtime(block(), feeds)[0])
    return feeds


@pytest.mark.parametrize("backend", ["reference", "npu"])
def test_one_template_serves_all_lengths(backend, npu, monkeypatch):
    graphs = give_compiler(npu, refuses=LAYERS)
    model = kr.load(block(), backend=backend)
    assert layers(model.trace(run_block(model))) == ["LayerNorm", "Attention", "Gelu"]
    run_block(model, 3, 6)
    monkeypatch.setattr(kr.graph.optimizer, "optimize", None)
    for sizes in ((5, 9), (2, 2), (4, 4), (7, 3), (3, 64)):
        run_block(model, *sizes)
    assert len(graphs) == (7 if backend == "npu" else 0)


def counting_kernel(op, backend, calls, **settings):
    @kr.register_kernel(op, backend, **settings)
    def kernel(call):
        calls[op] += 1
        data = {name: x.data for name, x in call.inputs.items()}
        if backend == "npu":
            data = {name: call.backend.buffers[handle] for name, handle in data.items()}
        with kr.use_backend("reference"):
            y = kr.run_kernel(op, data, call.attrs)
        return call.backend.allocate(y.numpy()) if backend == "npu" else y.numpy()


@pytest.mark.parametrize("op", ["Square", "Pow", "Tanh", "Mean", "Softmax", "FusedBatchNorm"])
def test_an_override_of_any_piece_keeps_its_effect(op):
    calls = Counter()
    counting_kernel(op, "cpu", calls, override=True)
    try:
        run_block(kr.load(block(), backend="cpu"))
    finally:
        kr.unregister_kernel(op, "cpu")
    assert calls[op] == (2 if op == "Mean" else 1)


@pytest.mark.parametrize(
    ("ops", "named"),
    [
        ({"Square": 1, "Pow": 1}, ["Attention"]),
        ({"RealDiv": 3}, ["LayerNorm"]),
        ({"Tanh": 1, "BatchMatMul": 2, "Sqrt": 1}, ["LayerNorm", "Attention", "Gelu"]),
        ({"Square": 0, "LayerNorm": 1}, ["LayerNorm", "Attention", "Gelu"]),
    ],
)
def test_a_device_keeps_the_kernels_that_it_had(npu, ops, named):
    calls = Counter()
    for op in ops:
        counting_kernel(op, "npu", calls)
    model = kr.load(block(), backend="npu")
    feeds = run_block(model)
    assert calls == Counter(ops)
    assert layers(model.trace(feeds)) == named


def test_float16_is_named_only_for_a_backend_that_asks(npu):
    graph = kr.graph.trace(lambda x: unit(KR, x), X.astype(np.float16))
    assert not layers(kr.graph.optimize(graph))
    counting_kernel("LayerNorm", "npu", Counter())
    assert layers(kr.graph.optimize(graph)) == ["LayerNorm"]
