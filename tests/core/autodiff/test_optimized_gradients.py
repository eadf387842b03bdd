"""Optimizing a graph, before or after differentiating it, leaves its gradient alone."""

import os

import numpy as np
import pytest

import kernelry as kr
from support.oracles import assert_close
from support.random_graphs import random_graph

SEEDS = int(os.environ.get("GRADIENT_SEEDS", "12"))


def gradient_of(graph):
    return kr.grad(lambda x: sum(kr.sum(kr.sqrt(1 + y * y) + y / 2) for y in graph(x)))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_graphs(seed):
    graph, x = random_graph(seed, np.float64)
    with kr.use_backend("reference"):
        want = gradient_of(graph)(x).numpy()
        for version in (gradient_of(kr.graph.optimize(graph)), kr.jit(gradient_of(graph))):
            assert_close(version(x).numpy(), want, 1e-9)
