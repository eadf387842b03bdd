"""Mutations that know no format."""

import math

import numpy as np

INTS = (0, 1, -1, 2, 3, -2, 5, -7, 64, 65, 2**31 - 1, -(2**31), 2**32, 2**40, 2**63 - 1, -(2**63))
FLOATS = (0.0, -0.0, 0.5, -1.0, 3.0, 1e-30, 1e10, 3e38, -3e38, math.inf, -math.inf, math.nan)
TEXTS = ("", " ", "x" * 300, "\0", "é\n\"'", "a:1", "a:-1", "a:²", ":", "^", "same", "...->")


def damaged_bytes(rng, data):
    """`data` with a few bytes changed, dropped or repeated, or cut off."""
    start = rng.randrange(len(data) + 1)
    end = start + rng.choice((1, 1, 1, 2, 4, 16))
    flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in data[start:end])
    middle = rng.choice((flipped, flipped, rng.randbytes(end - start), b"", data[start:end] * 2))
    return data[:start] + middle + (data[end:] if rng.random() < 0.9 else b"")


def other_list(rng, items, new_item):
    """`items` with one replaced, dropped or added, or all alike, reversed or gone."""
    at, item = rng.randrange(len(items) + 1), new_item()
    before, after = items[:at], items[at + 1 :]
    replaced = [*before, item, *after]
    rest = ([*before, *after], [*items, item], [item] * len(items), items[::-1], [], items * 17)
    return replaced if rng.random() < 0.5 else rng.choice(rest)


def other_array(rng, array, dtypes):
    """`array` with other values, another shape, or another of `dtypes`."""
    with np.errstate(all="ignore"):
        kind = rng.randrange(4)
        if kind == 0:
            return array.real.astype(rng.choice(dtypes))
        if kind == 1:
            shape = other_list(rng, list(array.shape), lambda: rng.randrange(4))[:6]
            return np.resize(array, shape) if math.prod(shape) < 10_000 else array.reshape(-1)
        values = FLOATS if array.dtype.kind in "fc" else INTS
        array, value = array.copy(), np.array(rng.choice(values)).astype(array.dtype)
        array.flat[rng.randrange(array.size) if array.size and kind == 2 else slice(None)] = value
        return array


def feeds_for(model, original, extra):
    """The original inputs, fitted to what the mutant declares. Free lengths grow by `extra`."""
    feeds = {}
    for info in model.inputs:
        given = original.get(info.name, np.ones(2, np.float32))
        shape = given.shape if info.shape is None else info.shape
        shape = [
            (*given.shape, 2)[min(i, given.ndim)] + extra if n is None else n
            for i, n in enumerate(shape)
        ]
        if len(shape) <= 32 and math.prod(filter(None, shape)) <= 100_000:
            given = np.resize(given, shape)
        with np.errstate(all="ignore"):
            feeds[info.name] = given.real.astype(info.dtype or given.dtype)
    return feeds
