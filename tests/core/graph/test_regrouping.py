"""Transposes sink through reshapes, so that images and signals stay channels-last."""

from functools import partial

import numpy as np
import pytest

import kernelry as kr
from support.rewrites import kernels, normal, optimized


def conv(x):
    return kr.nn.conv2d(x, normal(1, 1, x.shape[1], 12), data_format="NCHW")


def regrouped(x, split, perm, shape):
    return kr.reshape(kr.permute_dims(kr.reshape(x, split), perm), shape)


def by_group(y, function, shape=(2, 3, -1)):
    return kr.reshape(function(kr.reshape(y, shape)), y.shape)


def spread(groups):
    axes = tuple(range(2, groups.ndim))
    return groups / (
        kr.max(groups, axis=axes, keepdims=True) - kr.min(groups, axis=axes, keepdims=True)
    )


# What lies between two convolutions, of y [2, 12, 3, 5], and the transposes that it needs.
BETWEEN = {
    "as a signal": (lambda y: kr.reshape(kr.tanh(kr.reshape(y, (2, 12, 15))), (2, 12, 1, 15)), 0),
    "softmax by group": (
        lambda y: kr.reshape(kr.nn.softmax(kr.reshape(y, (2, 3, 4, 15)), axis=2), y.shape),
        0,
    ),
    "group norm": (lambda y: by_group(y, lambda g: kr.nn.layer_norm(g) * normal(3, 1) + 1), 0),
    "groups of rank five": (lambda y: by_group(y, spread, (2, 3, 4, 3, 5)), 0),
    "a scale within each group": (lambda y: by_group(y, lambda g: spread(g) * normal(60)), 2),
    "groups across channels": (lambda y: by_group(y, spread, (2, 5, -1)), 2),
    "channel shuffle": (lambda y: regrouped(y, (2, 2, 6, 3, 5), (0, 2, 1, 3, 4), y.shape), 1),
    "pixel shuffle": (
        lambda y: regrouped(y, (2, 3, 2, 2, 3, 5), (0, 1, 4, 2, 5, 3), (2, 3, 6, 10)),
        1,
    ),
    "group norm of a channel shuffle": (
        lambda y: by_group(regrouped(y, (2, 2, 6, 3, 5), (0, 2, 1, 3, 4), y.shape), spread),
        1,
    ),
    "channels mixed with pixels": (lambda y: kr.reshape(kr.tanh(y), (2, 9, 4, 5)), 2),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_transposes_between_convolutions(name):
    between, needed = BETWEEN[name]
    graph = optimized(lambda x: conv(between(conv(x))), normal(2, 4, 3, 5))
    assert kernels(graph).count("Transpose") == 2 + needed


def random_chain(seed, x):
    rng = np.random.default_rng(seed)
    for _ in range(4):
        x = kr.permute_dims(x, rng.permutation(x.ndim).tolist())
        # The prime factors in their order, so that axes are split and merged but seldom mixed.
        primes = [p for n in x.shape for p in (2, 3, 5, 7) if n % p == 0]
        parts = np.split(primes, np.sort(rng.integers(0, 5, rng.integers(1, 5))))
        x = kr.reshape(x, [int(np.prod(part)) for part in parts])
        x = x * normal(x.shape[-1]) - kr.max(x, axis=0) if rng.random() < 0.5 else x
    return x


def test_random_chains_of_reshapes_and_transposes_keep_their_results():
    for seed in range(100):
        optimized(partial(random_chain, seed), normal(3, 10, 7))
