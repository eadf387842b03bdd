"""Seeded stacks of layers of odd sizes, which mix the convolution kernels and their fusions."""

import numpy as np
import pytest

import kernelry as kr
from kernelry_cpu.kernels import chain
from kernelry_cpu.lowering import chains
from kernelry_cpu.simd.targets import NATIVE_TARGETS
from support import oracles
from support.layer_cases import Case, normal, run_compiled

# How kernelry and the oracle each finish a layer, given another array of its shape.
EPILOGUES = [
    (lambda y, skip: y, lambda y, skip: y),
    (lambda y, skip: kr.nn.relu(y + skip), lambda y, skip: np.maximum(y + skip, 0)),
    (lambda y, skip: kr.tanh(y) * skip, lambda y, skip: np.tanh(y) * skip),
]


def geometry(rng, shape, window):
    strides, dilations = (tuple(map(int, rng.choice([1, 1, 1, 2, 3], 2))) for _ in range(2))
    fits = all((k - 1) * d < n for k, d, n in zip(window, dilations, shape[1:3], strict=True))
    sides = tuple(tuple(map(int, pair)) for pair in rng.integers(0, 4, (2, 2)))
    padding = sides if fits and rng.random() < 0.5 else "same"
    return {"strides": strides, "dilations": dilations, "padding": padding}


def random_layer(rng, shape, kind):
    """The layer in kernelry, and in the oracle."""
    channels, window = shape[3], tuple(map(int, rng.choice([1, 2, 3, 3, 5, 9], 2)))
    if kind == "pool":
        options = {"strides": tuple(map(int, rng.integers(1, 4, 2))), "padding": "same"}
        ours, combine = [(kr.nn.max_pool, np.max), (kr.nn.avg_pool, np.mean)][rng.integers(2)]
        return (
            lambda x: ours(x, window, **options),
            lambda x: oracles.pool(combine, x, window, **options),
        )
    groups, outputs = 1, int(rng.choice([1, 3, 8, 12, 16, 21, 32, 48, 70]))
    if kind == "grouped":
        groups = channels // rng.choice([n for n in (1, 2, 3, 4, 8) if channels % n == 0])
        groups, outputs = int(groups), channels
    window = {"pointwise": (1, 1), "three": (3, 3)}.get(kind, window)
    options = {} if kind == "pointwise" else geometry(rng, shape, window)
    if kind == "three":
        options["strides"], outputs = (1, 1), int(rng.choice([16, 48]))
    w = normal(rng, *window, channels // groups, outputs)
    w, bias = w / (w.size / outputs) ** 0.5, normal(rng, outputs)
    return (
        lambda x: kr.fused.conv2d(x, w, bias, groups=groups, **options),
        lambda x: oracles.conv2d(x, w, groups, **options) + bias,
    )


def random_stack(rng):
    shape = (rng.integers(1, 3), rng.integers(1, 14), rng.integers(1, 45), rng.choice([3, 16, 32]))
    x = normal(rng, *shape)
    y, layers = np.float64(x), []
    products, windows = ["pointwise", "pointwise", "three", "any"], ["pool", "grouped", "grouped"]
    for kinds in (products, windows, products):
        ours, theirs = random_layer(rng, y.shape, rng.choice(kinds))
        y, (our_epilogue, their_epilogue) = theirs(y), EPILOGUES[rng.integers(len(EPILOGUES))]
        skip = normal(rng, *y.shape)
        y = their_epilogue(y, skip)
        layers.append((ours, our_epilogue, skip))

    def function(x, *skips):
        for (layer, epilogue, _), skip in zip(layers, skips, strict=True):
            x = epilogue(layer(x), skip)
        return x

    return Case(function, (x, *(skip for *_, skip in layers)), y)


@pytest.mark.parametrize("seed", range(32))
def test_stacks_match_float64(seed, monkeypatch):
    # Small images then go a line at a time too.
    for limit in ("_LARGE_IMAGE", "_SHORTEST_LINE", "_LINES_A_THREAD"):
        monkeypatch.setattr(chains, limit, 0)
    monkeypatch.setattr(chain, "MOST_REPEATED", 9)
    case, targets = random_stack(np.random.default_rng(seed)), list(NATIVE_TARGETS)
    with kr.flags.override(cpu_target=targets[seed % len(targets)], num_threads=1 + seed % 3):
        oracles.assert_close(run_compiled(case), case.expected)
