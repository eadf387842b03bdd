"""Whether an op does what its traits say, on one of its samples.

Most laws make another call whose result follows from the sample's, as a pass would:

    commutative     op(b, a)         should be  y
    elementwise     op(a[i], b[i])   should be  y[i], for places i that are drawn at random
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import Attrs, Inputs, Spec, each_input, map_inputs
from kernelry.engine.errors import KernelNotFoundError
from kernelry.engine.execution.dispatch import as_tuple, run_kernel
from kernelry.engine.execution.routing import Request
from kernelry.engine.registry.ops import op_named
from kernelry.graph.analysis import layouts
from kernelry.graph.analysis.axes import axis_map
from kernelry.graph.analysis.scaling import FOLDABLE_DTYPES
from kernelry.graph.ir import Node, Value
from kernelry.ops.arguments import with_rank
from kernelry.testing.blame import described
from kernelry.testing.comparison import disagreement

# Larger numbers could overflow when scaled, or swallow a shift.
_LARGEST = 1e3


def broken_trait(name: str, inputs: Inputs, attrs: Attrs, tolerance: float) -> str | None:
    """What this call, on the current backend, shows to be untrue of the op's declaration."""
    op = op_named(name)
    traits = op.traits
    declared = [traits.kind, *traits.properties, op.scaling, traits.commutative and "commutative"]
    laws = [(trait, law) for trait in declared for law, backs in _LAWS.items() if trait in backs]
    for trait, law in laws:
        try:
            claims = list(law(_Sample(name, inputs, attrs), str(trait)))
        except KernelNotFoundError:
            continue  # a kernel need not take every call
        except Exception as error:
            return (
                f"it is declared {trait}, but fails on a call that this allows: {described(error)}"
            )
        for claim in claims:
            if wrong := disagreement(claim.got, claim.wanted, tolerance * claim.rounds):
                return (
                    f"it is declared {trait}, but {claim.when}, {wrong} The optimizer would give "
                    "wrong numbers: correct the op, or drop that trait."
                )
    return None


class _Claim(NamedTuple):
    when: str
    got: Array
    wanted: Array
    rounds: bool = True


class _Sample:
    def __init__(self, name: str, inputs: Inputs, attrs: Attrs) -> None:
        self.name, self.inputs, self.attrs = name, inputs, attrs
        self.rng = np.random.default_rng(0)
        self.x: Array = next(each_input(inputs), np.zeros(0))
        self.results = self.run(inputs)
        self.y = self.results[0]
        values = map_inputs(lambda x: Value(_spec(x)), inputs)
        self.node = Node(name, values, attrs, tuple(Value(_spec(y)) for y in self.results))

    def run(self, inputs: Inputs, attrs: Attrs | None = None) -> list[Array]:
        given = map_inputs(np.array, inputs)
        return [y.numpy() for y in as_tuple(run_kernel(self.name, given, attrs or self.attrs))]

    def takes(self, inputs: Inputs) -> bool:
        try:
            return bool(Request(self.name, map_inputs(_spec, inputs), self.attrs))
        except Exception:  # a user's shape rule may refuse with any error
            return False

    def with_first(self, x: Array) -> Inputs:
        return {**self.inputs, next(iter(self.inputs)): x}


def _spec(x: Array) -> Spec:
    return Spec(x.shape, x.dtype)


def _swapped(sample: _Sample, trait: str) -> Iterator[_Claim]:
    inputs = dict(zip(sample.inputs, reversed(list(sample.inputs.values())), strict=True))
    for got, y in (
        zip(sample.run(inputs), sample.results, strict=True) if sample.takes(inputs) else ()
    ):
        if _spec(got) == _spec(y):
            yield _Claim("with its inputs swapped", got, y)


def _at_other_places(sample: _Sample, trait: str) -> Iterator[_Claim]:
    y = sample.y
    places = sample.rng.integers(0, y.size, y.shape)
    inputs = map_inputs(lambda x: np.broadcast_to(x, y.shape).ravel()[places], sample.inputs)
    if sample.takes(inputs):
        yield _Claim("on elements drawn at random", sample.run(inputs)[0], y.ravel()[places])


def _broadcast(sample: _Sample, trait: str) -> Iterator[_Claim]:
    for name, x in sample.inputs.items():
        if isinstance(x, np.ndarray) and x.size > 1:
            short, full = (
                {**sample.inputs, name: x[..., :1].repeat(n, -1)} for n in (1, x.shape[-1])
            )
            if sample.takes(short) and (got := sample.run(short)[0]).shape == sample.y.shape:
                yield _Claim(f"with {name} broadcast", got, sample.run(full)[0])


def _transposed(sample: _Sample, trait: str) -> Iterator[_Claim]:
    node = sample.node
    rank = sample.y.ndim if trait == "elementwise" else sample.x.ndim
    if rank < 2 or not layouts.has_layouts(node):
        return
    axes = layouts.identity(rank)
    for perm in dict.fromkeys([axes[::-1], (*axes[1:], 0), (1, 0, *axes[2:])]):

        def before(x: Array, order: tuple[int, ...] = layouts.inverse(perm)) -> Array:
            return x.reshape(with_rank(x.shape, rank)).transpose(order)

        if layouts.works_in(node, perm):
            data = map_inputs(
                before, {name: sample.inputs[name] for name in layouts.laid_out(node)}
            )
            (got,) = sample.run({**sample.inputs, **data}, layouts.attrs_in(node, perm))
            got = got.transpose(layouts.perm_after(node, perm))
            yield _Claim("with its axes in another order", got, sample.y)


def _other_rows(sample: _Sample, trait: str) -> Iterator[_Claim]:
    x, y, length = sample.x, sample.y, sample.y.shape[-1]
    order = sample.rng.permutation(length)
    shuffled = map_inputs(lambda each: each[..., order], sample.inputs)
    yield _Claim("with each row shuffled", sample.run(shuffled)[0], y[..., order])
    first = (slice(1),) * (x.ndim - 1)
    yield _Claim("on one row alone", sample.run(sample.with_first(x[first]))[0], y[first])


def _in_steps(sample: _Sample, trait: str) -> Iterator[_Claim]:
    x, attrs = sample.x, {**sample.attrs, "keep_dims": True}
    single = x[tuple(slice(1 if axis in attrs["axes"] else None) for axis in range(x.ndim))]
    got = sample.run(sample.with_first(single), attrs)[0]
    yield _Claim("over axes of length 1", got, single.astype(got.dtype))
    for axis in attrs["axes"]:
        x = sample.run(sample.with_first(x), {**attrs, "axes": (axis,)})[0]
    yield _Claim("over one axis at a time", x.reshape(sample.y.shape), sample.y)


def _twice(sample: _Sample, trait: str) -> Iterator[_Claim]:
    again = sample.with_first(sample.y)
    if sample.takes(again) and _spec(got := sample.run(again)[0]) == _spec(sample.y):
        yield _Claim("on its own result", got, sample.y)


def _signs(sample: _Sample, trait: str) -> Iterator[_Claim]:
    if sample.y.dtype.kind == "f":
        yield _Claim("by its signs", sample.y, abs(sample.y), rounds=False)


def _copies(sample: _Sample, trait: str) -> Iterator[_Claim]:
    numbers = [np.asarray(x) for x in sample.attrs.values() if isinstance(x, int | float | complex)]
    for y in sample.results:
        sources = (*each_input(sample.inputs), *numbers)
        known = np.concatenate([x.ravel() for x in sources])
        is_copy = np.isin(y, known.real.astype(y.dtype) if y.dtype.kind != "c" else known) | (
            y != y
        )
        nearest = y if is_copy.all() else known[np.nanargmin(abs(known - y[~is_copy].flat[0]))]
        yield _Claim("as copies of its inputs", y, np.where(is_copy, y, nearest), rounds=False)


def _scaled_or_shifted(sample: _Sample, trait: str) -> Iterator[_Claim]:
    x, y, node = sample.x, sample.y, sample.node
    is_tame = all((abs(each) <= _LARGEST).all() for each in (*each_input(sample.inputs), y))
    is_plain = (
        isinstance(next(iter(sample.inputs.values()), None), np.ndarray) and x.dtype == y.dtype
    )
    if not (is_tame and is_plain and y.dtype in FOLDABLE_DTYPES and len(sample.results) == 1):
        return
    axes, is_joint = axis_map(node, next(node.operands())), trait.startswith("jointly")
    kept = set() if is_joint else {axis for source, _ in axes.groups for axis in source}
    sizes = sample.rng.uniform(1.5, 3, [n if i in kept else 1 for i, n in enumerate(x.shape)])
    apply = np.add if trait == "shifts" else np.multiply
    for sign in (1,) if trait.endswith("positive") else (1, -1):
        numbers = np.asarray(sign * sizes, x.dtype)
        inputs = sample.with_first(apply(x, numbers))
        if is_joint:
            inputs = map_inputs(partial(np.multiply, numbers.item()), sample.inputs)
        when = "with its input " + ("shifted" if trait == "shifts" else "scaled")
        yield _Claim(when, sample.run(inputs)[0], apply(y, axes.carry(numbers)))


# Each law, and the traits that promise it.
_LAWS: dict[Callable[[_Sample, str], Iterator[_Claim]], tuple[str, ...]] = {
    _swapped: ("commutative",),
    _at_other_places: ("elementwise",),
    _broadcast: ("elementwise",),
    _transposed: ("elementwise", "reduction", "rowwise", "any_layout"),
    _other_rows: ("rowwise",),
    _in_steps: ("stepwise",),
    _twice: ("idempotent",),
    _signs: ("nonnegative",),
    _copies: ("movement", "picks"),
    _scaled_or_shifted: ("linear", "positive", "jointly_linear", "jointly_positive", "shifts"),
}
