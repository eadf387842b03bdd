"""The ops in float64, one output pixel at a time, sharing no code with any backend."""

import math

import numpy as np

ACTIVATIONS = ("linear", "relu", "relu6", "elu", "prelu", "leakyrelu", "sigmoid")


def assert_close(got, want, tolerance=2e-5):
    """Equal shapes, NaN and infinities in the same places, and errors small beside the results.

    A sum that cancels keeps the errors of its terms, so an element is judged by its own size plus
    that of the usual large element. The median sets that, so that an outlier excuses no other.
    """
    want = np.asarray(want)
    assert got.shape == want.shape
    sizes = np.abs(np.where(np.isfinite(want), want, 0).astype(np.result_type(want, np.float64)))
    usual = np.median(sizes[sizes > 0]) if sizes.any() else 0
    allowed = tolerance * np.minimum(sizes + 8 * usual, sizes.max(initial=0))
    wrong = ~np.isclose(got, want, rtol=0, atol=allowed, equal_nan=True)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} differ, first at {np.argwhere(wrong)[0].tolist()}: "
        f"{np.asarray(got)[wrong][0]} is not within {allowed[wrong][0]:.3g} of {want[wrong][0]}"
    )


def activate(y, activation="linear", prelu_weights=None, leakyrelu_alpha=0.2):
    with np.errstate(all="ignore"):
        if activation == "sigmoid":
            return np.exp(-np.logaddexp(0, -y))
        if activation == "relu6":
            y = np.where(y > 6, 6, y)
        below = {
            "linear": y,
            "elu": np.expm1(y),
            "prelu": y * (0 if prelu_weights is None else prelu_weights),
            "leakyrelu": y * leakyrelu_alpha,
        }
        return np.where(y < 0, below.get(activation, 0), y)


def matmul(a, b, bias=0, transpose_a=False, transpose_b=False, **activation):
    subscripts = f"...{'ki' if transpose_a else 'ik'},...{'jk' if transpose_b else 'kj'}->...ij"
    return activate(np.einsum(subscripts, np.float64(a), np.float64(b)) + bias, **activation)


def _taps(length, window, stride, dilation, padding):
    """For each output position along one axis, its (window cell, input position) pairs."""
    reach = (window - 1) * dilation + 1
    if padding == "same":
        count = math.ceil(length / stride)
        before = max((count - 1) * stride + reach - length, 0) // 2
    else:
        before, after = (0, 0) if padding == "valid" else padding
        count = (before + length + after - reach) // stride + 1
    starts = [i * stride - before for i in range(count)]
    return [
        [(k, at) for k in range(window) if 0 <= (at := start + k * dilation) < length]
        for start in starts
    ]


def _slide(x, window, channels, pixel, strides=(1, 1), dilations=(1, 1), padding="valid"):
    if isinstance(padding, int):
        padding = ((padding, padding),) * 2
    sides = (padding,) * 2 if isinstance(padding, str) else padding
    rows, columns = map(_taps, x.shape[1:3], window, strides, dilations, sides)
    y = np.zeros((len(x), len(rows), len(columns), channels))
    for i, j in np.ndindex(y.shape[1:3]):
        cells = [((p, q), np.float64(x[:, r, c])) for p, r in rows[i] for q, c in columns[j]]
        y[:, i, j] = pixel(cells)
    return y


def conv2d(x, filter, groups=1, **geometry):
    depth, outputs = filter.shape[2:]
    dense = np.zeros((*filter.shape[:2], depth * groups, outputs))
    for out in range(outputs):
        first = out // (outputs // groups) * depth
        dense[:, :, first : first + depth, out] = filter[..., out]

    def pixel(cells):
        return sum(values @ dense[cell] for cell, values in cells)

    return _slide(x, filter.shape[:2], outputs, pixel, **geometry)


def depthwise_conv2d(x, filter, **geometry):
    outputs = filter[0, 0].size

    def pixel(cells):
        return sum((v[:, :, None] * filter[cell]).reshape(len(x), outputs) for cell, v in cells)

    return _slide(x, filter.shape[:2], outputs, pixel, **geometry)


def pool(reduce, x, window, **geometry):
    def pixel(cells):
        return reduce([values for _, values in cells], axis=0)

    return _slide(x, window, x.shape[3], pixel, **geometry)


def attention(
    query, key, value, mask=None, lengths=None, sinks=None, *,
    scale, causal=False, window=0, softcap=0.0, zero_rows="masked",
):  # fmt: skip
    """One query at a time, in float64."""
    query, key, value = (np.asarray(x, np.float64) for x in (query, key, value))
    y = np.zeros((*query.shape[:3], value.shape[3]))
    if mask is not None:
        mask = np.broadcast_to(mask, (*query.shape[:3], key.shape[2]))
    for b, h, i in np.ndindex(query.shape[:3]):
        length = key.shape[2] if lengths is None else int(lengths[b])
        shared, position = h // (query.shape[1] // key.shape[1]), i + length - query.shape[2]
        scores = key[b, shared, :length] @ query[b, h, i] * scale
        scores = softcap * np.tanh(scores / softcap) if softcap else scores
        bias = np.zeros(len(scores)) if mask is None else mask[b, h, i, :length]
        if bias.dtype == bool:
            bias = np.where(bias, 0, -np.inf)
        hidden = np.array(
            [(causal and j > position) or 0 < window <= position - j for j in range(len(scores))],
            bool,
        )
        if not len(scores) or (zero_rows == "masked" and (hidden | (bias == -np.inf)).all()):
            continue
        scores = np.where(hidden, -np.inf, scores + bias)
        scores = np.append(scores, -np.inf if sinks is None else sinks[h])
        with np.errstate(invalid="ignore"):
            powers = np.exp(scores - scores.max())
        if zero_rows != "nan" or not np.isnan(powers).any():
            y[b, h, i] = powers[:-1] / powers.sum() @ value[b, shared, :length]
    return y
