"""What each kernel means, from the manual: in NumPy, Python's own integers, or a plain loop.

A definition takes a call's inputs and attributes by name, with its floats in float64.
"""

import itertools
import math
import operator

import numpy as np

from support import oracles, quantized_definitions, tree_definitions


def _each(function):
    return np.vectorize(function, otypes=[float])


def _integers(rule, floats=None):
    """`rule` on Python's integers, wrapped to the operands' width."""

    def definition(a, b):
        if a.dtype.kind in "fc":
            return floats(a, b)
        bits, pairs = 8 * a.itemsize, np.broadcast(a, b)
        results = [rule(int(p), int(q), bits) % 2**bits for p, q in pairs]
        return np.array(results, np.uint64).astype(a.dtype).reshape(pairs.shape)

    return definition


def _power(a, b, bits):
    return pow(a, b, 2**bits) if b >= 0 else a ** (b % 2) if abs(a) == 1 else 0


def _floor_divide(a, b):
    # The Array API divides first where an operand is infinite, and NumPy does not.
    return np.where(np.isinf(a) | np.isinf(b), np.floor(a / b), a // b)


def _reduction(function):
    return lambda x, axes, keep_dims: function(x, axis=axes, keepdims=keep_dims)


def _position(function):
    def definition(x, axes, keep_dims):
        kept = [n for axis, n in enumerate(x.shape) if axis not in axes]
        last = np.moveaxis(x, axes, range(len(kept), x.ndim))
        found = function(last.reshape(*kept, math.prod(last.shape[len(kept) :])), axis=-1)
        return np.expand_dims(found, axes) if keep_dims else found

    return definition


def _with_epilogue(product):
    def definition(activation, leakyrelu_alpha, bias=0, prelu_weights=None, **rest):
        return oracles.activate(product(**rest) + bias, activation, prelu_weights, leakyrelu_alpha)

    return definition


def _batch_norm(x, mean, variance, epsilon, offset=0, scale=1):
    return (x - mean) * scale / np.sqrt(variance + epsilon) + offset


def _softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


def _gelu(x, approximate):
    if approximate:
        return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * (1 + _each(math.erf)(x / math.sqrt(2))) / 2


def _layer_norm(x, epsilon, scale=1, offset=0):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(
        x.var(-1, keepdims=True) + epsilon
    ) * scale + offset


def _rms_norm(x, epsilon, scale=1):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * scale


def _slice(x, begin, size, strides):
    ranges = zip(begin, size, strides, strict=True)
    return x[np.ix_(*(first + step * np.arange(count) for first, count, step in ranges))]


def _scatter(x, indices, updates, axis, add):
    y, before = x.copy(), (slice(None),) * axis
    for at in np.ndindex(indices.shape):
        entry = (*before, indices[at])
        y[entry] = updates[(*before, *at)] + y[entry] if add else updates[(*before, *at)]
    return y


def _top_k(x, k, largest):
    indices = np.zeros((*x.shape[:-1], k), np.int64)
    for at in np.ndindex(x.shape[:-1]):
        keys = [(True, 0) if math.isnan(v) else (False, v) for v in x[at].tolist()]
        indices[at] = sorted(range(len(keys)), key=keys.__getitem__, reverse=largest)[:k]
    return np.take_along_axis(x, indices, -1), indices


def _update_cache(cache, update, axis, start, length, donated, starts=None):
    shape = [length if a == axis and length >= 0 else n for a, n in enumerate(cache.shape)]
    y = np.zeros(shape, cache.dtype)
    for at in np.ndindex(y.shape):
        offset = at[axis] - start - (0 if starts is None else starts[at[0]])
        if 0 <= offset < update.shape[axis]:
            y[at] = update[(*at[:axis], offset, *at[axis + 1 :])]
        elif (offset < 0 or length < 0) and at[axis] < cache.shape[axis]:
            y[at] = cache[at]
    return y


def _results(body, arrays):
    """A graph's outputs, by the definitions of its nodes."""
    known = dict(zip(body.inputs, arrays, strict=True))
    for node in body.nodes:
        inputs = {name: known.get(x, x.constant) for name, x in node.inputs.items()}
        known[node.output] = DEFINITIONS[node.op](**inputs, **node.attrs)
    return tuple(known[y] for y in body.outputs)


def _result(body, arrays):
    return _results(body, arrays)[0] if len(body.outputs) == 1 else _results(body, arrays)


def _scan(carries, xs, captures, body, length, reverse):
    count = len(carries)
    ys = [np.zeros((length, *y.shape)) for y in body.outputs[count:]]
    for i in range(length)[:: -1 if reverse else 1]:
        results = _results(body, [*carries, *(x[i] for x in xs), *captures])
        carries = results[:count]
        for y, row in zip(ys, results[count:], strict=True):
            y[i] = row
    return *carries, *ys


def _while(carries, captures, condition, body):
    while _result(condition, [*carries, *captures]):
        carries = _results(body, [*carries, *captures])
    return tuple(carries)


def _overlap(a, b):
    ends = [(sorted(a[axis::2]), sorted(b[axis::2])) for axis in (0, 1)]
    shared = math.prod(max(min(p[1], q[1]) - max(p[0], q[0]), 0) for p, q in ends)
    union = sum(abs((x[2] - x[0]) * (x[3] - x[1])) for x in (a, b)) - shared
    return shared / union if union > 0 else 0


def _suppress(boxes, scores, iou_threshold, limit, inclusive, sigma, score_threshold=None):
    def counts(score):
        return not math.isnan(score) if score_threshold is None else score > score_threshold

    rows = []
    for image, label in np.ndindex(scores.shape[:2]):
        left, corners = dict(enumerate(scores[image, label].tolist())), boxes[image].tolist()
        for _ in range(limit):
            if left := {box: score for box, score in left.items() if counts(score)}:
                best = max(left, key=left.get)
                rows.append((image, label, best, left.pop(best)))
                overlaps = {box: _overlap(corners[box], corners[best]) for box in left}
                left = {
                    box: left[box] * (math.exp(-(iou**2) / (2 * sigma)) if sigma else 1)
                    for box, iou in overlaps.items()
                    if iou < iou_threshold or (iou == iou_threshold and not inclusive)
                }
    table = np.zeros((math.prod(scores.shape[:2]) * limit, 4))
    table[: len(rows)] = np.reshape(rows, (-1, 4))
    return table[:, :3].astype(np.int64), table[:, 3], np.int64(len(rows))


def _max_pool_grad(x, dy, window, strides, padding, dilations):
    dx = np.zeros(x.shape)
    for image, *pixel, channel in np.ndindex(dy.shape):
        starts = np.multiply(pixel, strides) - [padding[0][0], padding[1][0]]
        cells = (starts + np.multiply(cell, dilations) for cell in np.ndindex(window))
        inside = [(image, *at, channel) for at in cells if all((at >= 0) & (at < x.shape[1:3]))]
        dx[max(inside, key=x.__getitem__)] += dy[image, *pixel, channel]
    return dx


def _resample(x, indices, weights, axis):
    return np.moveaxis((np.moveaxis(x, axis, -1)[..., indices] * weights).sum(-2), -1, axis)


def _fourier(x, axis, inverse, norm):
    n = x.shape[axis]
    waves = np.exp((2j if inverse else -2j) * np.pi * np.outer(range(n), range(n)) / n)
    divisor = {"ortho": n**0.5, "backward": n if inverse else 1, "forward": 1 if inverse else n}
    return np.moveaxis(np.moveaxis(x, axis, -1) @ waves, -1, axis) / divisor[norm]


def _determinant(x):
    rows, total = range(x.shape[-1]), np.zeros(x.shape[:-2], x.dtype)
    for columns in itertools.permutations(rows):
        swaps = sum(p > q for p, q in itertools.combinations(columns, 2))
        total += (-1) ** swaps * x[..., rows, columns].prod(-1)
    return total


_UNARY = {
    **{
        name: getattr(np, name.lower())
        for name in (
            *("Abs", "Sign", "SignBit", "Square", "Sqrt", "Exp", "Expm1", "IsFinite", "IsInf"),
            *("Log", "Log1p", "Log2", "Log10", "Ceil", "Floor", "Round", "Trunc"),
            *("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Conj", "Real", "Imag"),
            *("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"),
        )
    },
    "Neg": operator.neg,
    "BitwiseNot": operator.invert,
    "StopGradient": np.copy,
    "Erf": _each(math.erf),
    "Relu": lambda x: np.where(x < 0, 0, x),
    "Relu6": lambda x: np.where(x < 0, 0, np.where(x > 6, 6, x)),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Det": _determinant,
    "SlogDet": lambda x: (np.sign(det := _determinant(x)), np.log(abs(det))),
}
_BINARY = {
    **{
        name: getattr(np, name.lower())
        for name in ("Maximum", "Minimum", "Atan2", "Hypot", "CopySign", "LogAddExp", "NextAfter")
    },
    "Add": operator.add,
    "Sub": operator.sub,
    "Multiply": operator.mul,
    "RealDiv": operator.truediv,
    "Equal": operator.eq,
    "NotEqual": operator.ne,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "SquaredDifference": lambda a, b: (a - b) * (a - b),
    "Prelu": lambda a, b: np.where(a < 0, a * b, a),
    "Pow": _integers(_power, np.power),
    "FloorDiv": _integers(lambda a, b, bits: a // b if b else 0, _floor_divide),
    "Mod": _integers(lambda a, b, bits: a % b if b else 0, np.remainder),
    "LeftShift": _integers(lambda a, b, bits: a << (b if 0 <= b < bits else bits)),
    "RightShift": _integers(lambda a, b, bits: a >> (b if 0 <= b < bits else bits)),
}
DEFINITIONS = {
    **{name: lambda x, f=f: f(x) for name, f in _UNARY.items()},
    **{name: lambda a, b, f=f: f(a, b) for name, f in _BINARY.items()},
    **{
        name: _reduction(getattr(np, name.lower()))
        for name in ("Sum", "Prod", "Mean", "Max", "Min", "All", "Any")
    },
    "ArgMax": _position(np.argmax),
    "ArgMin": _position(np.argmin),
    "Cast": lambda x, dtype: x.astype(dtype),
    "ClipByValue": lambda x, min, max: np.minimum(np.maximum(x, min), max),
    "LeakyRelu": lambda x, alpha: np.where(x < 0, alpha * x, x),
    "Select": lambda condition, a, b: np.where(condition, a, b),
    "SelectGreater": lambda a, b, then, otherwise: np.where(a > b, then, otherwise),
    "Cumsum": lambda x, axis: np.cumsum(x, axis),
    "Cumprod": lambda x, axis: np.cumprod(x, axis),
    "Sort": lambda x, axis: np.sort(x, axis),
    "ArgSort": lambda x, axis: np.argsort(x, axis, stable=True),
    "SearchSorted": lambda x, queries, side: np.searchsorted(x, queries, side),
    "TopK": _top_k,
    "NonMaxSuppression": _suppress,
    "Reshape": lambda x, shape: x.reshape(shape),
    "Transpose": lambda x, perm: x.transpose(perm),
    "BroadcastTo": lambda x, shape: np.broadcast_to(x, shape),
    "Concat": lambda tensors, axis: np.concatenate(tensors, axis),
    "PadV2": lambda x, paddings, constant_value: (
        np.pad(x, paddings, constant_values=constant_value) if x.ndim else x
    ),
    "Slice": _slice,
    "GatherV2": lambda x, indices, axis: np.take(x, indices, axis),
    "Scatter": _scatter,
    "UpdateCache": _update_cache,
    "Scan": _scan,
    "While": _while,
    "Cond": lambda predicate, captures, if_true, if_false: _result(
        if_true if predicate else if_false, captures
    ),
    "CustomGrad": lambda arguments, captures, forward, **_: _result(
        forward, [*arguments, *captures]
    ),
    "Resample": _resample,
    "FFT": _fourier,
    "FusedBatchNorm": _batch_norm,
    "Softmax": _softmax,
    **tree_definitions.DEFINITIONS,
    **quantized_definitions.DEFINITIONS,
    "Gelu": _gelu,
    "LayerNorm": _layer_norm,
    "RMSNorm": _rms_norm,
    "Attention": oracles.attention,
    "BatchMatMul": oracles.matmul,
    "Conv2D": oracles.conv2d,
    "DepthwiseConv2dNative": oracles.depthwise_conv2d,
    "_FusedMatMul": _with_epilogue(oracles.matmul),
    "FusedConv2D": _with_epilogue(oracles.conv2d),
    "FusedDepthwiseConv2D": _with_epilogue(oracles.depthwise_conv2d),
    "MaxPool": lambda **call: oracles.pool(np.max, **call),
    "MaxPoolGrad": _max_pool_grad,
    "AvgPool": lambda **call: oracles.pool(np.mean, **call),
}
