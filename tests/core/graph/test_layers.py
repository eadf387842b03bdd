"""A layer's name keeps from no pass what it would do to the layer's pieces."""

from functools import partial

import numpy as np
import pytest

import kernelry as kr
from support.rewrites import kernels, normal, optimized

X = normal(2, 3, 4, 5)
NORMS = {"LayerNorm": kr.nn.layer_norm, "RMSNorm": kr.nn.rms_norm}
LAYERS = {
    **NORMS,
    "Gelu": kr.nn.gelu,
    "Attention": lambda x: kr.nn.attention(x, x, x, causal=True),
}


def between(perm, function):
    return lambda x: kr.permute_dims(function(kr.permute_dims(x, perm)), np.argsort(perm).tolist())


@pytest.mark.parametrize("name", [*NORMS, "Gelu"])
def test_transposes_that_spare_the_last_axis_cancel_through_it(name):
    assert kernels(optimized(between((2, 0, 1, 3), LAYERS[name]), X)) == name


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("parameter", [(3, 5), (5,)])
def test_transposes_within_a_row_cancel_through_a_norm(name, parameter):
    norm = partial(NORMS[name], scale=normal(*parameter), axis=(2, 3))
    graph = optimized(between((0, 1, 3, 2), norm), normal(2, 4, 5, 3))
    assert name in kernels(graph)
    assert "Transpose" not in kernels(graph)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(("axis", "shape"), [(-1, (4,)), ((2, 3), (3, 4)), ((1, 2, 3), (5, 3, 4))])
def test_a_norm_leaves_an_image_channels_last(name, axis, shape):
    norm = partial(NORMS[name], scale=normal(*shape), axis=axis)
    assert "Transpose" not in kernels(optimized(between((0, 3, 1, 2), norm), X))


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_keeps_its_name_where_its_pieces_would_save_no_transpose(name):
    def f(x):
        y = NORMS[name](x.mT)
        return y @ normal(4, 2) + y.max()

    assert name in kernels(optimized(f, X))


def test_a_user_s_kernel_for_a_norm_runs_between_transposes(npu):
    npu.implement("LayerNorm", lambda x, epsilon: np.ones_like(x), override=True)
    by_group = lambda y: kr.nn.layer_norm(y.reshape(2, 2, -1)).reshape(y.shape)  # noqa: E731
    for norm in (kr.nn.layer_norm, by_group):
        assert (kr.jit(between((0, 2, 3, 1), norm))(X).numpy() == 1).all()


@pytest.mark.parametrize("name", LAYERS)
def test_it_is_widened_for_a_backend_that_compiles_only_its_pieces(npu, name):
    def can_compile(node):
        values = (*node.operands(), *node.outputs)
        return not node.traits.layer and all(x.dtype != kr.float16 for x in values)

    npu.can_compile = can_compile
    graph = kr.graph.optimize(kr.graph.trace(LAYERS[name], np.float16(X)), ["widen_halves"])
    assert [node.output.dtype for node in graph.nodes if node.op == name] == [kr.float32]


@pytest.mark.parametrize("name", LAYERS)
def test_a_jump_after_it_keeps_the_product_before_it_exact(name):
    whole = np.arange(25, dtype=np.float32).reshape(5, 5)
    for last, has_scale in ((kr.floor, True), (kr.exp, False)):
        trace = kr.graph.trace(lambda x, last=last: last(LAYERS[name](x @ whole * 3)), X)
        assert ("Multiply" in kernels(kr.graph.optimize(trace))) == has_scale


def random_chain(seed, x):
    rng = np.random.default_rng(seed)
    for _ in range(4):
        x = kr.permute_dims(x, rng.permutation(4).tolist())
        first = int(rng.integers(4))
        axes = tuple(range(first, 4))
        scale = normal(*x.shape[first:]).astype(x.dtype) if rng.random() < 0.7 else None
        steps = (
            partial(kr.nn.layer_norm, scale=scale, offset=scale, axis=axes),
            partial(kr.nn.rms_norm, scale=scale, axis=axes),
            lambda y, axis=first: y + kr.argmax(y, axis=axis, keepdims=True),
            lambda y: y * kr.argmin(y),
            kr.nn.gelu,
        )
        x = steps[rng.integers(len(steps))](x)
    return x


def test_random_chains_of_layers_and_transposes_keep_their_results():
    for seed in range(60):
        graph = optimized(partial(random_chain, seed), np.float64(X))
        assert kernels(graph).count("Transpose") <= 4
