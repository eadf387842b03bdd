"""The transforms of Winograd's convolution with 3 taps.

They evaluate polynomials at 0, at pairs of opposite points, and at infinity. Opposite points
share their even and odd halves, which halves the work.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kernelry_cpu.program.views import Array
from kernelry_cpu.simd.vectors import Vec


class Transform(NamedTuple):
    # The squares of the points that come in pairs.
    squares: tuple[float, ...]

    @property
    def inputs(self) -> int:
        return 2 * len(self.squares) + 2

    @property
    def outputs(self) -> int:
        return self.inputs - 2

    def _vanishing(self, but: float | None = None) -> list[float]:
        """The polynomial in x² that is zero at every pair but one, lowest power first."""
        roots = [square for square in self.squares if square != but]
        return [float(c) for c in np.atleast_1d(np.poly(roots))[::-1]]

    def of_filter(self) -> Array:
        """[inputs, 3]"""
        rows = [[1 / self._vanishing()[0], 0.0, 0.0]]
        for square in self.squares:
            scale = 2 * square * math.prod(square - s for s in self.squares if s != square)
            rows += [[(sign * square**0.5) ** k / scale for k in range(3)] for sign in (1, -1)]
        return np.array([*rows, [0.0, 0.0, 1.0]])

    def of_input(self, d: Sequence[Vec]) -> list[Vec]:
        result = [_combination(self._vanishing(), d[0::2])]
        for square in self.squares:
            even, odd = (_combination(self._vanishing(square), d[i:-1:2]) for i in (2, 1))
            result += [_combination([sign * square**0.5, 1], [odd, even]) for sign in (1, -1)]
        return [*result, _combination(self._vanishing(), d[1::2])]

    def of_product(self, m: Sequence[Vec]) -> list[Vec]:
        pairs = list(zip(m[1:-1:2], m[2:-1:2], strict=True))
        halves = [a + b for a, b in pairs], [a - b for a, b in pairs]
        result = []
        for power in range(self.outputs):
            ends = [m[0]] if power == 0 else [m[-1]] if power == self.outputs - 1 else []
            factors = [square ** (power / 2) for square in self.squares] + [1.0] * len(ends)
            result.append(_combination(factors, halves[power % 2] + ends))
        return result


def _combination(factors: Sequence[float], terms: Sequence[Vec]) -> Vec:
    total = terms[-1] if factors[-1] == 1 else terms[-1] * factors[-1]
    for factor, term in zip(factors[:-1], terms[:-1], strict=True):
        if abs(factor) == 1:
            total = total + term if factor > 0 else total - term
        else:
            total = term.multiply_add(factor, total)
    return total


# For 2 and for 4 outputs. Points near 1 lose several times less than the usual 1 and 2.
TRANSFORMS = (Transform((1.0,)), Transform((0.5, 2.0)))


class WholeTransform(NamedTuple):
    """F(2, 3), with the filter doubled so that it stays whole. On two axes, results are 4-fold."""

    inputs: int = 4
    outputs: int = 2

    def of_filter(self) -> Array:
        return np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]])

    def of_input(self, x: Sequence[Vec]) -> list[Vec]:
        return [x[0] - x[2], x[1] + x[2], x[2] - x[1], x[1] - x[3]]

    def of_product(self, y: Sequence[Vec]) -> list[Vec]:
        return [y[0] + y[1] + y[2], y[1] - y[2] - y[3]]
