"""Models with control flow and lists, each with what it computes in NumPy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from support.tfjs.control_flow import Builder

FLOATS, ARRAY = {"element_dtype": "DT_FLOAT"}, {"dtype": "DT_FLOAT"}
FRAMES = ("frames",)
X = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
W = np.random.default_rng(1).normal(size=(3, 3)).astype(np.float32)


class Case(NamedTuple):
    build: Callable
    definition: Callable
    # The kernels with bodies that it becomes, outermost first.
    kernels: list[str]
    # The forms in which TF.js gives what TensorFlow defines. It fails on these functions' lists,
    # and takes a constant from a branch that is not taken.
    in_tfjs: tuple[str, ...]

    def parts(self, form):
        g = Builder(form)
        return g.parts(self.build(g, g.input("x", [-1, 3])))


CASES = {}


def case(definition, kernels="", in_tfjs=("frames", "functions")):
    def register(build):
        CASES[build.__name__] = Case(build, definition, kernels.split(), in_tfjs)
        return build

    return register


def row(g, x, i):
    begin, end = g.Pack(i), g.Pack(g.AddV2(i, 1))
    return g.StridedSlice(x, begin, end, [1], shrink_axis_mask=1)


def length(g, x):
    return row(g, g.Shape(x), 0)


def total(g, x):
    return g.Sum(g.Reshape(x, [-1]), 0)


def counted(g, n, step, *first, start=0):
    """The last state, after `step(i, *state)` for each `i` up to `n`."""

    def advance(i, *state):
        return [g.AddV2(i, 1), *step(i, *state)]

    return g.loop(lambda i, *_: g.Less(i, n), advance, start, *first)[1:]


def mapped(g, function, x):
    """As TensorFlow 1 writes `map_fn`."""
    n = length(g, x)
    (source, flow), (target, empty) = (g.TensorArrayV3(n, outputs=2, **ARRAY) for _ in "ab")
    flow = g.TensorArrayScatterV3(source, g.Range(0, n, 1), x, flow)

    def step(i, written):
        item = g.TensorArrayReadV3(source, i, flow, **ARRAY)
        return [g.TensorArrayWriteV3(target, i, function(item), written)]

    (filled,) = counted(g, n, step, empty)
    everything = g.Range(0, g.TensorArraySizeV3(target, filled), 1)
    return g.TensorArrayGatherV3(target, everything, filled, **ARRAY)


def _states(x):
    states = [np.zeros(3)]
    for item in x:
        states.append(np.tanh(states[-1] @ W + item))
    return np.array(states[1:]).reshape(-1, 3)


@case(_states, "Scan", in_tfjs=FRAMES)
def recurrent(g, x):
    """As Keras writes one."""
    xs, n = g.TensorListFromTensor(x, [3], **FLOATS), length(g, x)

    def step(i, h, ys):
        product = g.Reshape(g.MatMul(g.Reshape(h, [1, 3]), W), [3])
        h = g.Tanh(g.AddV2(product, g.TensorListGetItem(xs, i, [3], **FLOATS)))
        return [h, g.TensorListSetItem(ys, i, h, **FLOATS)]

    _, ys = counted(g, n, step, [0.0] * 3, g.TensorListReserve([-1], n, **FLOATS))
    return g.TensorListStack(ys, [3], **FLOATS)


@case(lambda x: x * x, "Scan", in_tfjs=FRAMES)
def squares(g, x):
    return mapped(g, g.Square, x)


@case(lambda x: x.cumsum(0), "Scan", in_tfjs=FRAMES)
def reads_what_it_wrote(g, x):
    def step(i, ys):
        earlier = g.TensorListGetItem(ys, g.Sub(i, 1), [3], **FLOATS)
        item = g.Reshape(g.Slice(x, g.Pack(i, 0), [1, 3]), [3])
        return [g.TensorListSetItem(ys, i, g.AddV2(earlier, item), **FLOATS)]

    ys = g.TensorListReserve(-1, n := length(g, x), **FLOATS)
    (ys,) = counted(g, n, step, g.TensorListSetItem(ys, 0, row(g, x, 0), **FLOATS), start=1)
    return g.TensorListStack(ys, [3], **FLOATS)


@case(lambda x: x[::-1], "Scan", in_tfjs=FRAMES)
def counts_down(g, x):
    def step(i, j, ys):
        return [g.Sub(i, 1), g.AddV2(j, 1), g.TensorListSetItem(ys, i, row(g, x, j), **FLOATS)]

    blank = g.TensorListReserve(-1, n := length(g, x), **FLOATS)
    *_, ys = g.loop(lambda i, *_: g.LessEqual(0, i), step, g.Sub(n, 1), 0, blank)
    return g.TensorListStack(ys, [3], **FLOATS)


@case(lambda x: x[:, 0] + x[:, 2] + 4, "Scan")
def strides(g, x):
    def step(i, y):
        masks = {"ellipsis_mask": 1, "shrink_axis_mask": 2}
        column = g.StridedSlice(x, g.Pack(0, i), g.Pack(0, g.AddV2(i, 1)), [1, 1], **masks)
        return [g.AddV2(2, i), g.AddV2(y, column)]

    i, y = g.loop(lambda i, _: g.Less(i, 3), step, 0, g.ZerosLike(g.Sum(x, 1)))
    return g.AddV2(y, g.Cast(i, DstT="DT_FLOAT"))


def _halved(v):
    while abs(v).sum() > 1:
        v = v / 2
    return v


def halved(g, x):
    return g.loop(lambda v: g.Greater(total(g, g.Abs(v)), 1.0), lambda v: [g.Mul(v, 0.5)], x)[0]


case(_halved, "While")(halved)


@case(
    lambda x: np.array([_halved(v) if v[0] > 0 else -v for v in x]),
    "Scan Cond While",
    in_tfjs=FRAMES,
)
def nested(g, x):
    def each(v):
        positive = g.Greater(row(g, v, 0), 0.0)
        return g.cond(positive, lambda: [halved(g, v)], lambda: [g.Neg(v)])[0]

    return mapped(g, each, x)


@case(lambda x: x * 2 ** (3 * len(x)), "Scan Scan")
def loop_in_a_loop(g, x):
    def inner(_, y):
        return counted(g, 3, lambda _, v: [g.AddV2(v, v)], y)

    return counted(g, length(g, x), inner, x)[0]


@case(
    lambda x: x + 7 if x.sum() <= 0 else x * (3 if x[0, 0] > 0 else 2), "Cond Cond", ("functions",)
)
def branches(g, x):
    first = g.Greater(row(g, row(g, x, 0), 0), 0.0)

    def inner():
        return [g.Mul(x, *g.cond(first, lambda: [3.0], lambda: [2.0])), 0.0]

    return g.AddV2(*g.cond(g.Greater(total(g, x), 0.0), inner, lambda: [x, 7.0]))


@case(lambda x: -x * x if x.sum() > 0 else abs(x + 1), "Cond Cond")
def one_predicate_twice(g, x):
    positive = g.Greater(total(g, x), 0.0)
    (y,) = g.cond(positive, lambda: [g.Square(x)], lambda: [g.AddV2(x, 1.0)])
    return g.cond(positive, lambda: [g.Neg(y)], lambda: [g.Abs(y)])[0]


@case(lambda x: x[:4] if len(x) > 4 else x)
def branch_on_a_shape(g, x):
    return g.cond(g.Greater(length(g, x), 4), lambda: [g.Slice(x, [0, 0], [4, 3])], lambda: [x])[0]


@case(lambda x: x[0] if x.sum() > 0 else x)
def branches_of_two_shapes(g, x):
    return g.cond(g.Greater(total(g, x), 0.0), lambda: [row(g, x, 0)], lambda: [x])[0]


@case(lambda x: np.tile(x, (8, 1)))
def changes_its_shape(g, x):
    return counted(g, 3, lambda _, y: [g.ConcatV2(y, y, 0, N=2)], x)[0]


@case(lambda x: np.array([np.pad(v[v > 0], (0, (v <= 0).sum())) for v in x]), in_tfjs=FRAMES)
def shapes_from_values(g, x):
    def each(v):
        kept = g.GatherV2(v, g.Reshape(g.Where(g.Greater(v, 0.0)), [-1]), 0)
        return g.Pad(kept, g.Pack(g.Pack(0, g.Sub(3, length(g, kept)))))

    return mapped(g, each, x)


@case(lambda x: x[:, ::-1] * 2, "Scan", in_tfjs=FRAMES)
def pushes(g, x):
    def step(i, ys):
        return [g.TensorListPushBack(ys, g.Mul(g.ReverseV2(row(g, x, i), [0]), 2.0), **FLOATS)]

    (ys,) = counted(g, length(g, x), step, g.EmptyTensorList([3], -1, **FLOATS))
    return g.TensorListStack(ys, [3], **FLOATS)


@case(lambda x: np.argsort(-x)[:, :2] + np.sort(x)[:, :0:-1], in_tfjs=())
def calls(g, x):
    def ranked(v):
        return g.TopKV2(v, 2, outputs=2)[::-1]

    indices, values = g.called(lambda v: g.called(ranked, v), x)
    return g.AddV2(g.Cast(indices, DstT="DT_FLOAT"), values)


@case(lambda x: np.concatenate([x[0], x[0, 1:]]), in_tfjs=())
def ragged_array(g, x):
    handle, flow = g.TensorArrayV3(2, outputs=2, dynamic_size=True, **ARRAY)
    flow = g.TensorArraySplitV3(handle, first := row(g, x, 0), [1, 2], flow)
    flow = g.TensorArrayWriteV3(handle, 2, g.Slice(first, [1], [2]), flow)
    g.TensorArrayCloseV3(handle)
    return g.TensorArrayConcatV3(handle, flow, **ARRAY)


@case(lambda x: np.stack([x[0, ::-1], x[0, [1, 1, 0]]]))
def scattered_lists(g, x):
    first = g.TensorListScatter(v := row(g, x, 0), [2, 1, 0], -1, **FLOATS)
    second = g.TensorListScatterV2(v, [1, 2, 0], -1, 3, **FLOATS)
    picked = g.TensorListGather(second, [2, 2, 1], -1, **FLOATS)
    return g.Pack(g.TensorListStack(first, -1, **FLOATS), picked)


@case(lambda x: np.concatenate([x[0, :2], x.ravel()]) * len(x), in_tfjs=())
def resized_lists(g, x):
    parts = g.TensorListResize(g.TensorListSplit(row(g, x, 0), [-1], [1, 1, 1], **FLOATS), 2)
    rows = g.TensorListFromTensor(x, [3], **FLOATS)
    ends = g.TensorListConcat(parts, **FLOATS), g.TensorListConcatV2(rows, [3], [3], **FLOATS)
    return g.Mul(g.ConcatV2(*ends, 0), g.Cast(g.TensorListLength(rows), DstT="DT_FLOAT"))


@case(lambda x: np.concatenate([x[:-1] + x[-1], np.zeros((2, 3))]), in_tfjs=())
def pops_and_leaves_gaps(g, x):
    rest, last = g.TensorListPopBack(g.TensorListFromTensor(x, [3]), [3], outputs=2, **FLOATS)
    gaps = g.TensorListStack(g.TensorListReserve([3], 2, **FLOATS), -1)
    return g.ConcatV2(g.AddV2(g.TensorListStack(rest, [3]), last), gaps, 0)


def ops_with_cases():
    nodes = (n for each in CASES.values() for n in each.parts("frames")[0])
    return {n["op"] for n in nodes}
