"""Ordinary NumPy-style programs, which `programs.py` times. None is tuned for any library.

Each takes a namespace `xp`, which is NumPy, kernelry or `jax.numpy`, and then its arrays:

    program = PROGRAMS["waves"]
    program.function(np, *program.inputs(size=10))
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Array = Namespace = Any
Inputs = tuple[np.ndarray, ...]

HEAT_STEPS = 10
DIFFUSION = 0.2
RATE = 0.02


def heat(xp: Namespace, u: Array) -> Array:
    """The heat equation on a plate whose edge is held at zero."""
    for _ in range(HEAT_STEPS):
        p = xp.pad(u, 1)
        u = u + DIFFUSION * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u)
    return u


def periodic_heat(xp: Namespace, u: Array) -> Array:
    for _ in range(HEAT_STEPS):
        vertical = xp.roll(u, 1, axis=0) + xp.roll(u, -1, axis=0)
        horizontal = xp.roll(u, 1, axis=1) + xp.roll(u, -1, axis=1)
        u = u + DIFFUSION * (vertical + horizontal - 4 * u)
    return u


def distances(xp: Namespace, a: Array, b: Array) -> Array:
    return xp.sqrt(xp.sum((a[:, None, :] - b[None, :, :]) ** 2, axis=-1))


def waves(xp: Namespace, t: Array, frequencies: Array, a: Array, b: Array) -> Array:
    phases = 2 * math.pi * t[:, None] * frequencies
    return xp.sum(a * xp.cos(phases) + b * xp.sin(phases), axis=1)


def normal_cdf(xp: Namespace, x: Array) -> Array:
    """Abramowitz and Stegun's formula 26.2.17, good to 7.5e-8. NumPy has no `erf`."""
    k = 1 / (1 + 0.2316419 * xp.abs(x))
    series = k * (
        0.319381530 + k * (-0.356563782 + k * (1.781477937 + k * (-1.821255978 + k * 1.330274429)))
    )
    tail = xp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi) * series
    return xp.where(x > 0, 1 - tail, tail)


def black_scholes(
    xp: Namespace, spot: Array, strike: Array, years: Array, volatility: Array
) -> tuple[Array, Array]:
    """The prices of European calls and puts."""
    spread = volatility * xp.sqrt(years)
    d1 = (xp.log(spot / strike) + (RATE + 0.5 * volatility**2) * years) / spread
    n1, n2 = normal_cdf(xp, d1), normal_cdf(xp, d1 - spread)
    discounted = strike * xp.exp(-RATE * years)
    return spot * n1 - discounted * n2, discounted * (1 - n2) - spot * (1 - n1)


def kmeans_step(xp: Namespace, points: Array, centres: Array) -> tuple[Array, Array]:
    """Each point's nearest centre, and the new centres."""
    squares = xp.sum((points[:, None, :] - centres[None, :, :]) ** 2, axis=-1)
    labels = xp.argmin(squares, axis=1)
    members = (labels[:, None] == xp.arange(centres.shape[0])).astype(points.dtype)
    counts = xp.sum(members, axis=0)
    return labels, members.T @ points / xp.maximum(counts, 1)[:, None]


def hash_buckets(xp: Namespace, keys: Array) -> Array:
    """SplitMix64's mixer, and then one of a prime number of buckets."""
    z = keys + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return (z ^ (z >> 31)) % 1_000_003


def product(xp: Namespace, a: Array, b: Array) -> Array:
    return a @ b


def logistic_gradient(xp: Namespace, x: Array, y: Array, w: Array) -> Array:
    predicted = 1 / (1 + xp.exp(-(x @ w)))
    return x.T @ (predicted - y) / x.shape[0]


def running_cost(xp: Namespace, loads: Array, prices: Array) -> Array:
    """Each load in [0, 1) is charged at the price of its band."""
    bands = (loads * prices.shape[0]).astype(xp.int64)
    return (prices[bands] * loads).cumsum()


def _plate(rng: np.random.Generator, side: int) -> Inputs:
    return (rng.random((side, side)),)


def _two_clouds(rng: np.random.Generator, points: int) -> Inputs:
    return rng.standard_normal((points, 16)), rng.standard_normal((points, 16))


def _spectrum(rng: np.random.Generator, times: int) -> Inputs:
    frequencies = rng.uniform(20, 2000, 64)
    return np.linspace(0, 1, times), frequencies, rng.standard_normal(64), rng.standard_normal(64)


def _options(rng: np.random.Generator, count: int) -> Inputs:
    ranges = [(50, 150), (50, 150), (0.25, 5), (0.1, 0.5)]
    return tuple(rng.uniform(low, high, count) for low, high in ranges)


def _points_and_centres(rng: np.random.Generator, points: int) -> Inputs:
    return rng.standard_normal((points, 8)), rng.standard_normal((16, 8))


def _keys(rng: np.random.Generator, count: int) -> Inputs:
    return (rng.integers(2**64, size=count, dtype=np.uint64),)


def _two_matrices(rng: np.random.Generator, side: int) -> Inputs:
    return rng.standard_normal((side, side)), rng.standard_normal((side, side))


def _labelled_rows(rng: np.random.Generator, rows: int) -> Inputs:
    labels = rng.integers(2, size=rows).astype(np.float64)
    return rng.standard_normal((rows, 64)), labels, rng.standard_normal(64) / 8


def _loads_and_prices(rng: np.random.Generator, count: int) -> Inputs:
    return rng.random(count), rng.uniform(1, 2, 4096)


class Program(NamedTuple):
    """`size` is the one that is timed, and `target` the least speed over NumPy's at that size."""

    function: Callable[..., Array]
    make_inputs: Callable[[np.random.Generator, int], Inputs]
    size: int
    target: float

    def inputs(self, size: int | None = None) -> Inputs:
        """Seeded arrays, whose long axes have `size` elements."""
        return self.make_inputs(np.random.default_rng(0), size or self.size)


PROGRAMS = {
    "heat": Program(heat, _plate, 1000, target=3),
    "periodic-heat": Program(periodic_heat, _plate, 1000, target=3),
    "distances": Program(distances, _two_clouds, 1000, target=0.9),
    "waves": Program(waves, _spectrum, 20_000, target=2),
    "black-scholes": Program(black_scholes, _options, 1_000_000, target=2),
    "k-means": Program(kmeans_step, _points_and_centres, 50_000, target=0.9),
    "hash": Program(hash_buckets, _keys, 2_000_000, target=1.5),
    "product": Program(product, _two_matrices, 1000, target=0.9),
    "logistic": Program(logistic_gradient, _labelled_rows, 200_000, target=0.9),
    "lookup": Program(running_cost, _loads_and_prices, 2_000_000, target=0.9),
}
