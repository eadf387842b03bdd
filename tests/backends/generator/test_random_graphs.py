"""Compiled plans against NumPy in float64, on random graphs that mix views and epilogues."""

import os

import numpy as np
import pytest

import kernelry as kr
from support import oracles
from support.layer_cases import normal

SEEDS = int(os.environ.get("PLAN_SEEDS", "40"))


def same(name, *args, **kwargs):
    ours = {"transpose": kr.permute_dims}.get(name) or getattr(kr, name)
    return lambda x: ours(x, *args, **kwargs), lambda x: getattr(np, name)(x, *args, **kwargs)


def both(function):
    return function, function


def broadcasting(rng, shape):
    own = [n if rng.random() < 0.6 else 1 for n in shape][rng.integers(len(shape) + 1) :]
    return normal(rng, *own)


def random_op(rng, x):
    """A function of one tensor, and its twin for arrays."""
    shape, axis = x.shape, int(rng.integers(x.ndim))
    c = broadcasting(rng, shape)
    w = normal(rng, shape[-1], int(rng.choice([1, 3, 16, 21])), scale=shape[-1] ** -0.5)
    index = tuple(slice(None, None, int(rng.choice([1, 1, 2, -1]))) for _ in shape)
    merged = (*shape[:axis], -1, *shape[axis + 2 :])
    options = [
        both(lambda x: x * c),
        both(lambda x: c - x),
        both(lambda x: x @ w),
        both(lambda x: x @ w),
        both(lambda x: x[index]),
        (kr.nn.relu, lambda x: np.maximum(x, 0)),
        (lambda x: kr.nn.prelu(x, c), lambda x: np.where(x < 0, x * c, x)),
        same("tanh"),
        same("transpose", tuple(rng.permutation(x.ndim))),
        same("reshape", merged),
        same("expand_dims", axis) if x.ndim < 4 else same("abs"),
        same(str(rng.choice(["mean", "max"])), axis=axis, keepdims=True),
        same("pad", [tuple(rng.integers(2, size=2)) for _ in shape]),
        (lambda x: kr.concat([x, -x], axis=axis), lambda x: np.concatenate([x, -x], axis)),
    ]
    if x.ndim == 4:
        f = normal(rng, 2, 3, shape[3], 2, scale=0.3)
        at = {"strides": (1, int(rng.integers(1, 3))), "padding": "same"}
        options += 2 * [
            (lambda x: kr.nn.conv2d(x, f, **at), lambda x: oracles.conv2d(x, f, **at)),
            (
                lambda x: kr.nn.depthwise_conv2d(x, f, **at),
                lambda x: oracles.depthwise_conv2d(x, f, **at),
            ),
            (
                lambda x: kr.nn.max_pool(x, (2, 2), **at),
                lambda x: oracles.pool(np.max, x, (2, 2), **at),
            ),
        ]
    return options[rng.integers(len(options))]


def broadcasts_to(a, b):
    return a.ndim <= b.ndim and all(
        n in (1, m) for n, m in zip(a.shape[::-1], b.shape[::-1], strict=False)
    )


def random_graph(rng):
    x = normal(rng, *rng.choice([1, 2, 3, 5, 8], rng.integers(1, 4)), rng.choice([1, 4, 17]))
    values, steps = [np.float64(x)], []
    for _ in range(rng.integers(2, 12)):
        i = len(values) - 1 if rng.random() < 0.8 else int(rng.integers(len(values)))
        if rng.random() < 0.3:
            j = rng.choice([j for j, y in enumerate(values) if broadcasts_to(y, values[i])])
            functions, sources = both(lambda a, b: a + b), (i, j)
        else:
            functions, sources = random_op(rng, values[i]), (i,)
        values.append(functions[1](*(values[k] for k in sources)))
        steps.append((functions[0], sources))
    outputs = [len(steps), *rng.integers(len(values), size=rng.integers(3))]

    def f(x):
        tensors = [x]
        for function, sources in steps:
            tensors.append(function(*(tensors[k] for k in sources)))
        return [tensors[k] for k in outputs]

    return f, x, [values[k] for k in outputs]


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("backend", ["cpu", "gpu", "wasm"], indirect=True)
def test_plan_matches_float64(backend, seed):
    f, x, expected = random_graph(np.random.default_rng(seed))
    with kr.profile() as profile:
        results = kr.jit(f)(x)
    assert {(r.backend, r.reason) for r in profile.records} == {(backend, "compiled")}
    for got, want in zip(results, expected, strict=True):
        oracles.assert_close(got.numpy(), want)
