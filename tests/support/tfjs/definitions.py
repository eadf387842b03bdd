"""TensorFlow's definitions of its longer ops, in NumPy. Channels come last."""

import itertools
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def softmax(x):
    return np.exp(log_softmax(x))


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def elu(x):
    return np.where(x > 0, x, np.expm1(x))


def prelu(x, slope):
    return np.where(x < 0, slope * x, x)


def power_slopes(a, b):
    by_exponent = np.where((a == 0) & (b > 0), 0, a**b * np.log(a))
    return np.where((b == 0) & ~np.isnan(a), 0, b * a ** (b - 1)), by_exponent


def remainder_slopes(a, b):
    return np.where(np.isnan(a % b), np.nan, [np.ones_like(a), -np.floor(a / b)])


def windows(x, window, fill):
    """[batch, *places, channels, cells] of windows of 1 or 2, with SAME padding and no strides."""
    padded = np.full((len(x), *np.add(x.shape[1:-1], window) - 1, x.shape[-1]), fill, float)
    padded[:, *map(slice, x.shape[1:-1])] = x
    cells = sliding_window_view(padded, window, range(1, x.ndim - 1))
    return cells.reshape(*x.shape, math.prod(window))


def convolve(x, filter, multiplier=False):
    """Only real cells count: a filter's infinity never meets the padding."""
    window, taps = filter.shape[:-2], filter.reshape(-1, *filter.shape[-2:])
    inner = (slice(None), *(slice(n - k + 1) for n, k in zip(x.shape[1:-1], window, strict=True)))
    terms = (windows(x, window, 0)[inner][..., None] * taps.swapaxes(0, 1)).sum(-2)
    return terms.reshape(*terms.shape[:-2], taps[0].size) if multiplier else terms.sum(-2)


def spread(x, filter):
    """The transposed convolution with strides of 2 and VALID padding."""
    (rows, columns, channels, _), (count, height, width, _) = filter.shape, x.shape
    y = np.zeros((count, 2 * height - 2 + rows, 2 * width - 2 + columns, channels))
    for i, j in itertools.product(range(rows), range(columns)):
        y[:, i : i + 2 * height : 2, j : j + 2 * width : 2] += (x[..., None, :] * filter[i, j]).sum(
            -1
        )
    return y


def max_pool(x, window):
    return windows(x, window, -np.inf).max(-1)


def avg_pool(x, window):
    return windows(x, window, 0).sum(-1) / windows(np.ones_like(x), window, 0).sum(-1)


def max_pool_positions(x, window):
    places = np.broadcast_to(np.arange(math.prod(x.shape[1:])).reshape(x.shape[1:]), x.shape)
    best = windows(x, window, -np.inf).argmax(-1, keepdims=True)
    return np.take_along_axis(windows(places, window, 0), best, -1)[..., 0].astype(int)


def grey_dilation(x, filter):
    window = filter.shape[:2]
    sums = windows(x, window, 0) + filter.reshape(-1, filter.shape[2]).T
    return np.where(windows(np.ones_like(x), window, 0) > 0, sums, -np.inf).max(-1)


def local_response_norm(x, radius, bias, alpha, beta):
    near = abs(np.subtract.outer(*[range(x.shape[-1])] * 2)) <= radius
    return x / (bias + alpha * np.where(near, x[..., None, :] ** 2, 0).sum(-1)) ** beta


def batch_norm(x, scale, offset, mean, variance):
    return (x - mean) * (scale / np.sqrt(variance + 0.25)) + offset


def at_places(x, rows, columns):
    """Bilinear samples. A place on a pixel reads that pixel alone."""
    for axis, places in ((2, columns), (1, rows)):
        share = (places % 1).reshape(-1, *[1] * (3 - axis))
        low, high = (x.take(side(places).astype(int), axis) for side in (np.floor, np.ceil))
        x = np.where(share == 0, low, low * (1 - share) + high * share)
    return x


def crop(image, box, size):
    """One box that lies inside one image."""
    ends = zip(box[:2], box[2:], size, image.shape[1:3], strict=True)
    return at_places(image, *(np.linspace(a, b, n) * (length - 1) for a, b, n, length in ends))


def running(function, start, x):
    """Along the last axis, exclusive and in reverse."""
    earlier = np.concatenate([np.full_like(x[:, :1], start), x[:, :0:-1]], 1)
    return function(earlier, 1)[:, ::-1]


def top(x, count):
    """NaN is the largest, and the first of equals comes first."""
    order = np.lexsort((np.where(np.isnan(x), 0, -x), ~np.isnan(x)))[:, :count]
    return np.take_along_axis(x, order, 1), order


def unique(x):
    """No NaN equals another."""
    first = np.array([next((j for j in range(i) if x[j] == x[i]), i) for i in range(len(x))], int)
    kept = np.unique(first)
    return x[kept], np.searchsorted(kept, first)


def suppress(scores, least=-np.inf):
    """Of boxes of which the first two coincide, and the others are apart."""
    order = [i for i in np.argsort(-scores, kind="stable") if scores[i] > least]
    loser = [i for i in order if i < 2][1:]
    return np.array([i for i in order if i not in loser], int)


def scattered(x, indices, updates):
    y = x.copy()
    y[indices] = updates
    return y


def counted(x, size, weights):
    return np.where(x[..., None] == np.arange(size), weights[..., None], 0).sum(-2)


def complex_of(real, imaginary):
    return np.stack([real, imaginary], -1).view(complex)[..., 0]
