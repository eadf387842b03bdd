"""A record of the calls that depend on some tensors, and the walk back along it.

The tape knows a value by its storage, which never changes, and not by its Tensor, which can be
assigned to or disposed. It passes each call on, so an outer tape or trace sees the forward and the
backward pass as ordinary ops: that is all that higher orders and `jit` need.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple, TypeAlias

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.spec import Attrs, Inputs, each_input, map_inputs
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, KernelNotFoundError, ShapeError
from kernelry.engine.execution.dispatch import as_tuple, dispatch
from kernelry.engine.execution.routing import MAX_NESTING, Request
from kernelry.engine.execution.scope import changed, current_scope, intercept
from kernelry.engine.registry.backends import get_backend
from kernelry.engine.registry.ops import op_named
from kernelry.ops.creation import zeros
from kernelry.ops.promotion import cast
from kernelry.ops.stop_gradient import STOP_GRADIENT

# From the gradient of each output to that of each input: an array, None for zero, or a function
# that computes the array and is called only if it is needed.
Pullback: TypeAlias = Callable[[tuple[Tensor, ...]], Sequence[Any]]


class Entry(NamedTuple):
    name: str
    inputs: tuple[Storage, ...]
    outputs: tuple[Storage, ...]
    pullback: Pullback
    backend: str


class Tape:
    """An interceptor that records the calls which depend on `sources`."""

    def __init__(self, sources: Iterable[Storage], inside: tuple[Hashable, ...] = ()) -> None:
        """`inside` are the calls whose decompositions it records."""
        self._inside = inside
        self.entries: list[Entry] = []
        self.watched = set(sources)

    def __call__(self, name: str, inputs: Inputs, attrs: Attrs) -> Any:
        result = dispatch(name, inputs, attrs)
        given = storages_of(each_input(inputs))
        if self.watched.isdisjoint(given):
            return result
        # A decomposition may hand back a storage that already stands for another value.
        outputs: list[Tensor] = []
        for y in as_tuple(result):
            known = y._storage in self.watched or y._storage in (*given, *storages_of(outputs))
            outputs.append(distinct(y) if known else y)
        if name != STOP_GRADIENT:
            made = storages_of(outputs)
            stored = map_inputs(lambda x: x._storage, inputs)
            pullback = partial(_apply_rule, name, stored, made, attrs)
            if (op := op_named(name)).grad is None and op.decompositions:
                watched = self.watched.intersection(given)
                pullback = partial(_through_pieces, name, stored, watched, attrs, self._inside)
            self.record(name, given, made, pullback)
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]

    def record(
        self,
        name: str,
        inputs: tuple[Storage, ...],
        outputs: tuple[Storage, ...],
        pullback: Pullback,
    ) -> None:
        inexact = [storage for storage in outputs if storage.spec.dtype.kind in "fc"]
        if inexact and not self.watched.isdisjoint(inputs):
            self.watched.update(inexact)
            self.entries.append(Entry(name, inputs, outputs, pullback, get_backend()))

    def gradients(self, loss: Storage, seed: Tensor, sources: Sequence[Storage]) -> list[Tensor]:
        """Walk back from `loss`, whose gradient is `seed`. It frees the tape as it goes."""
        return self.walk_back({loss: seed._storage}, sources)

    def walk_back(self, totals: dict[Storage, Storage], sources: Sequence[Storage]) -> list[Tensor]:
        while self.entries:
            entry = self.entries.pop()
            if any(storage in totals for storage in entry.outputs):
                moved = entry.backend != get_backend()
                with changed(backend=entry.backend) if moved else nullcontext():
                    self._pull_back(entry, totals)
            self.watched.difference_update(entry.outputs)
        return [_take_total(totals, storage) for storage in sources]

    def _pull_back(self, entry: Entry, totals: dict[Storage, Storage]) -> None:
        shares = entry.pullback(tuple([_take_total(totals, y) for y in entry.outputs]))
        for position, (x, share) in enumerate(zip(entry.inputs, shares, strict=True)):
            if share is None or x not in self.watched:
                continue
            dx = as_tensor(entry.name, share() if callable(share) else share, x.spec.dtype)
            if dx.shape != x.spec.shape:
                raise ShapeError(
                    f"{entry.name}: the gradient for input {position} has shape {dx.shape}, but "
                    f"that input has shape {x.spec.shape}. Sum over the axes that were broadcast."
                )
            dx = cast(dx, x.spec.dtype)
            totals[x] = (_tensor(totals[x]) + dx if x in totals else dx)._storage


def active_tapes() -> list[Tape]:
    """The tapes that see a call made now, innermost first. A trace hides those outside it."""
    stack: Any = reversed(current_scope().interceptors)
    return list(takewhile(lambda interceptor: isinstance(interceptor, Tape), stack))


def distinct(x: Tensor) -> Tensor:
    """The same value, without a copy, under a storage that nothing else refers to."""
    return dispatch("Reshape", {"x": x}, {"shape": x.shape})


def storages_of(tensors: Iterable[Tensor]) -> tuple[Storage, ...]:
    return tuple([x._storage for x in tensors])


def _tensor(storage: Storage) -> Tensor:
    return Tensor(storage, get_backend())


def _take_total(totals: dict[Storage, Storage], storage: Storage) -> Tensor:
    if storage in totals:
        return _tensor(totals.pop(storage))
    return zeros(storage.spec.shape, dtype=storage.spec.dtype)


def _no_rule(name: str) -> KernelNotFoundError:
    return KernelNotFoundError(
        f"grad: {name} has no gradient rule. Pass its inputs through kr.stop_gradient, call it "
        "inside a kr.custom_grad function, or declare it with register_op(..., grad=rule)."
    )


def _through_pieces(
    name: str,
    inputs: Inputs,
    watched: set[Storage],
    attrs: Attrs,
    inside: tuple[Hashable, ...],
    dys: tuple[Tensor, ...],
) -> list[Tensor | None]:
    """For an op with no rule: its decomposition is run on a tape of its own, and walked back."""
    key, failure = Request.of_tensors(name, map_inputs(_tensor, inputs), attrs).key, None
    is_circular = key in inside or len(inside) >= MAX_NESTING
    for parts in () if is_circular else op_named(name).decompositions:
        # An operand that is given twice gets a share for each.
        own = map_inputs(lambda x: distinct(_tensor(x)) if x in watched else _tensor(x), inputs)
        pairs = zip(each_input(inputs), storages_of(each_input(own)), strict=True)
        sources = [source if x in watched else None for x, source in pairs]
        tape = Tape(filter(None, sources), (*inside, key))
        try:
            with intercept(tape):
                results = [distinct(as_tensor(name, y)) for y in as_tuple(parts.fn(own, attrs))]
            totals = dict(zip(storages_of(results), storages_of(dys), strict=True))
            shares = iter(tape.walk_back(totals, [*filter(None, sources)]))
        except KernelNotFoundError as error:
            failure = error
        else:
            return [None if source is None else next(shares) for source in sources]
    raise _no_rule(name) from failure


def _apply_rule(
    name: str, inputs: Inputs, outputs: tuple[Storage, ...], attrs: Attrs, dys: tuple[Tensor, ...]
) -> list[Any]:
    rule = op_named(name).grad
    if rule is None:
        raise _no_rule(name)
    dy = dys[0] if len(dys) == 1 else dys
    shares = rule(dy, map_inputs(_tensor, inputs), tuple(map(_tensor, outputs)), attrs)
    declared = [key.rstrip("?*") for key in op_named(name).inputs]
    if not isinstance(shares, Mapping) or not set(shares) <= set(declared):
        found = f"keys {list(shares)}" if isinstance(shares, Mapping) else type(shares).__name__
        raise ArgumentError(
            f"{name}: its gradient rule returned {found}. "
            f"Return a dict with keys from: {', '.join(declared)}."
        )
    flat: list[Any] = []
    for key, given in inputs.items():
        share = shares.get(key)
        if type(given) is not tuple:
            flat.append(share)
        elif share is None or (isinstance(share, list | tuple) and len(share) == len(given)):
            flat += share or [None] * len(given)
        else:
            raise ArgumentError(
                f"{name}: its gradient rule must return a tuple of {len(given)} for {key!r}."
            )
    return flat
