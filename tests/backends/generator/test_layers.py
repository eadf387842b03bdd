"""LayerNorm, RMSNorm, Gelu and Attention as generated kernels, and what fuses with them."""

import math

import numpy as np
import pytest

import kernelry as kr
from kernelry_cpu.program.views import View
from kernelry_cpu.simd.targets import AVX2
from support.layer_cases import Case, lowered, normal
from support.oracles import assert_close
from support.plan_steps import BACKENDS, compiled, run_steps

on_both = pytest.mark.parametrize("backend", BACKENDS, indirect=True)


def gelu(xp, x, approximate=False):
    if xp is kr:
        return kr.nn.gelu(x, approximate)
    if approximate:
        return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2


def rms_norm(xp, x, scale=None):
    if xp is kr:
        return kr.nn.rms_norm(x, scale)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * (1 if scale is None else scale)


def attention(xp, q, k, v, mask=None, causal=False):
    if xp is kr:
        return kr.nn.attention(q, k, v, mask, causal=causal)
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    scores, (queries, keys) = q @ k.mT / math.sqrt(q.shape[3]), (q.shape[2], k.shape[2])
    counts = np.tri(queries, keys, keys - queries if causal else keys, bool)
    if mask is not None:
        counts = counts & (mask if mask.dtype == bool else mask > -np.inf)
        scores = scores if mask.dtype == bool else scores + mask
    scores = np.where(counts, scores, -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return np.where(counts.any(-1, keepdims=True), powers / powers.sum(-1, keepdims=True) @ v, 0)


def qkv(rng, queries, keys, heads=(2, 2), depth=16):
    return normal(rng, 2, heads[0], queries, depth), *normal(rng, 2, 2, heads[1], keys, depth)


@on_both
@pytest.mark.parametrize("function", [kr.nn.layer_norm, kr.nn.rms_norm, kr.nn.gelu, None])
def test_an_eager_call_is_one_kernel(backend, rng, function):
    x = normal(rng, 1, 2, 9, 32)
    with kr.profile() as profile:
        function(x) if function else kr.nn.attention(x, x, x)
    assert [(r.backend, r.route) for r in profile.records] == [(backend, "native")]


@on_both
def test_a_residual_and_a_gate_share_the_step_of_a_norm(backend, rng):
    def function(xp, x, residual, scale):
        return rms_norm(xp, x + residual, scale) * residual

    assert run_steps(function, *normal(rng, 2, 3, 7, 45), normal(rng, 45)) == ["RMSNorm"]


@on_both
def test_a_long_chain_of_norms_is_cut(backend, rng):
    def function(xp, x):
        for _ in range(6):
            x = rms_norm(xp, x + 1)
        return x

    assert 1 < len(run_steps(function, normal(rng, 3, 32))) < 6


@on_both
@pytest.mark.parametrize("length", [3, 16385])
def test_rows_of_an_unusual_length_stay_in_the_plan_as_pieces(backend, rng, length):
    x = normal(rng, 2, length)
    with kr.profile() as profile:
        y = kr.jit(kr.nn.rms_norm)(x)
    assert_close(y.numpy(), rms_norm(np, np.float64(x)))
    assert {r.reason for r in profile.records if r.name != "RMSNorm"} == {"compiled"}


@on_both
@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_is_the_epilogue_of_a_product(backend, rng, approximate):
    x, weights = normal(rng, 2, 7, 16), normal(rng, 16, 37)
    assert run_steps(lambda xp, x: gelu(xp, x @ weights, approximate), x) == ["BatchMatMul"]


@pytest.mark.parametrize(("queries", "keys"), [(53, 53), (33, 70)])
def test_causal_attention_with_shared_keys_and_queries_that_see_none(guarded, rng, queries, keys):
    mask = rng.random((2, 1, queries, keys)) < 0.8
    # Padding on the left, which is all that the first queries may see.
    mask[1, ..., : keys - queries + 3] = False
    q, k, v = qkv(rng, queries, keys, heads=(4, 2), depth=19)
    q[0, 1, 5] = q[1, 0, 1] = np.nan
    assert run_steps(lambda *given: attention(*given, causal=True), q, k, v, mask) == ["Attention"]


@on_both
@pytest.mark.parametrize("shape", [(1, 1, 9, 21), (2, 2, 9, 1)])
def test_a_query_that_a_float_mask_leaves_no_key_ignores_the_values(backend, rng, shape):
    (q, k, v), mask = qkv(rng, 9, 21), normal(rng, *shape)
    mask[..., 4, :], v[0, 0, 3, 2] = -np.inf, np.inf
    assert run_steps(attention, q, k, v, mask) == ["Attention"]


@on_both
def test_heads_are_read_and_written_in_place(backend, rng):
    def function(xp, x):
        heads = xp.permute_dims(xp.reshape(x, (2, 11, 6, 16)), (0, 2, 1, 3))
        y = attention(xp, heads[:, :2], heads[:, 2:4], heads[:, 4:])
        return xp.reshape(xp.permute_dims(y, (0, 2, 1, 3)), (2, 11, 32))

    assert run_steps(function, normal(rng, 2, 11, 96)) == ["Attention"]


@on_both
def test_sums_over_very_many_keys_keep_their_digits(backend, rng):
    q, k = np.zeros((1, 1, 4, 4), np.float32), normal(rng, 1, 1, 100_003, 4)
    (y,), steps = compiled(kr.nn.attention, q, k, np.full_like(k, 0.1))
    assert steps == ["Attention"]
    assert_close(y, np.full(y.shape, 0.1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: kr.nn.attention(x, x, x, causal=True),
        lambda x: kr.nn.softmax(kr.abs(x @ x.mT)) @ x,
    ],
)
def test_scratch_memory_is_linear_in_the_length(function):
    def scratch(length):
        x = np.zeros((1, 1, length, 16), np.float32)
        (step,) = lowered(Case(function, (x,), None), AVX2)[1].steps
        return sum(x.buffer.nbytes for x in step.arguments if isinstance(x, View))

    assert scratch(32768) <= 4 * scratch(8192)


@on_both
def test_a_users_elementwise_op_fuses_like_a_built_in_one(backend, rng, declare_op):
    def by_parts(inputs, attrs):
        return inputs["x"] * kr.tanh(inputs["x"])

    declare_op("Lisht", kind="elementwise", decompositions=[kr.Decomposition(by_parts)])
    x, weights = normal(rng, 7, 16), normal(rng, 16, 32)
    with kr.profile() as profile:
        y = kr.jit(lambda x: kr.run_kernel("Lisht", {"x": x @ weights}, {}) + 1)(x)
    z = np.float64(x) @ weights
    assert_close(y.numpy(), z * np.tanh(z) + 1)
    assert [r.name for r in profile.records if r.route == "native"] == ["BatchMatMul"]


@pytest.mark.parametrize("backend", [*BACKENDS, "gpu"], indirect=True)
def test_a_users_op_is_not_taken_for_the_layer_of_the_same_name(backend, rng, declare_op):
    declare_op("Gelu", decompositions=[kr.Decomposition(lambda inputs, attrs: -inputs["x"])])
    x = normal(rng, 5, 32)
    y = kr.jit(lambda x: kr.nn.gelu(kr.run_kernel("Gelu", {"x": x}, {})))(x)
    assert_close(y.numpy(), gelu(np, -np.float64(x)))
    assert_close(kr.nn.gelu(x).numpy(), gelu(np, np.float64(x)))
