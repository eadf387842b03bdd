"""Bounds on a gradient, from finite differences of a definition in float64.

At a kink the gradient may lie anywhere between the slopes of the two sides. A side with a jump or a
pole has no slope. Where neither side has one, or float32 cannot hold it, the bounds are NaN.
"""

import numpy as np

# Stands for an infinity, at which no difference can be taken.
_FAR = 1e150
_LARGEST = float(np.finfo(np.float32).max)


def reals(results):
    """All the floats among the results, in one row. A complex number gives two."""
    parts = [np.asarray(y) for y in (results if isinstance(results, tuple) else [results])]
    rows = [y.real.ravel() for y in parts if y.dtype.kind in "fc"]
    return np.concatenate([[], *rows, *(y.imag.ravel() for y in parts if y.dtype.kind == "c")])


def gradient_bounds(function, arrays, ordinary, which, weights, elementwise):
    """Of `sum(weights * reals(function(*arrays)))` by `arrays[which]`.

    `ordinary` are finite arrays of the same shapes, which tell what depends on what.
    """

    def moved(given, change):
        return reals(function(*given[:which], given[which] + change, *given[which + 1 :]))

    near = [np.clip(a, -_FAR, _FAR) if a.dtype.kind == "f" else a for a in arrays]
    x, y, usual = near[which], moved(near, 0), moved(ordinary, 0)
    steps = np.where(x == 0, 1e-7, abs(x) * 1e-7)
    undefined = np.isnan(moved(arrays, 0)) | ~np.isfinite(y)

    def bounds(mask, step):
        """For each result, the least and the greatest slope."""
        noise, sides = 2e-14 * abs(y) / step, []
        for sign in (1, -1):
            wide, narrow = (
                (moved(near, np.where(mask, sign * k * steps, 0)) - y) / (sign * k * step)
                for k in (1, 0.25)
            )
            sides.append(
                np.where(abs(wide - narrow) <= 0.01 * abs(wide) + noise + 1e-6, wide, np.nan)
            )
        low, high = np.fmin(*sides), np.fmax(*sides)
        lost = undefined | ~(np.maximum(-low, high) < _LARGEST / 8)
        slack = np.where(lost, np.nan, 1e-4 * np.maximum(-low, high) + noise + 1e-6)
        return weights * np.array([low - slack, high + slack])

    if elementwise:
        return bounds(True, np.resize(steps, y.shape)).reshape(2, -1, x.size).sum(1)
    found = np.zeros((2, x.size))
    for i, mask in enumerate(np.eye(x.size, dtype=bool).reshape(x.size, *x.shape)):
        each = bounds(mask, steps.flat[i])
        reached = (moved(ordinary, mask * 99) != usual) | (moved(ordinary, mask * -99) != usual)
        found[:, i] = each[:, reached | ~np.isnan(each[0])].sum(1)
    return found


def analytic_bounds(slope, weights):
    slope = np.where(abs(slope) < _LARGEST, slope, np.nan) * weights
    return slope + np.outer([-1, 1], 1e-4 * abs(slope) + 1e-6)
