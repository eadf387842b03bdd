"""A record of the calls that depend on some tensors, and the walk back along it.

The tape knows a value by its storage, which never changes, and not by its Tensor, which can be
assigned to or disposed. It passes each call on, so an outer tape or trace sees the forward and the
backward pass as ordinary ops: that is all that higher orders and `jit` need.
"""

from collections.abc import (
    Callable,
    Container,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    MutableSet,
    Sequence,
)
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import takewhile
from typing import Any, ClassVar, NamedTuple, TypeAlias

from kernelry.autodiff import dependence
from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.spec import Attrs, Inputs, each_input, map_inputs
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, KernelNotFoundError, ShapeError
from kernelry.engine.execution.dispatch import as_tuple, dispatch
from kernelry.engine.execution.routing import MAX_NESTING, Request
from kernelry.engine.execution.scope import changed, current_scope, intercept
from kernelry.engine.registry.backends import get_backend
from kernelry.engine.registry.ops import Decomposition, op_named
from kernelry.graph.nested.bodies import Flat
from kernelry.ops.creation import zeros
from kernelry.ops.promotion import cast, fresh
from kernelry.ops.stop_gradient import STOP_GRADIENT

# Gradients or tangents by the places of their values. One that is left out is zero.
Sparse: TypeAlias = dict[int, Tensor]
# From the gradients of a call's outputs to that of each input: an array, None for zero, or a
# function that computes the array and is called only if it is needed.
Pullback: TypeAlias = Callable[[Sparse], Sequence[Any]]
# The outputs of a call, and the function from their gradients to those of its operands.
Followed: TypeAlias = tuple[Sequence[Tensor], Callable[[Sparse], Sparse]]
# Makes a call that holds graphs, given its `dependence` and the places of the watched operands.
NestedRule: TypeAlias = Callable[[Inputs, Attrs, list[int], list[int]], Followed]


class Entry(NamedTuple):
    name: str
    inputs: tuple[Storage, ...]
    outputs: tuple[Storage, ...]
    pullback: Pullback
    backend: str
    # Whether a user wrote the pullback, so that it may do anything with a gradient.
    is_custom: bool = True

    def shares(self, dys: Sparse, wanted: Container[Storage]) -> Iterator[tuple[int, Tensor]]:
        """The places and the gradients of the `wanted` inputs."""
        for i, (x, share) in enumerate(zip(self.inputs, self.pullback(dys), strict=True)):
            if share is None or x not in wanted:
                continue
            dx = as_tensor(self.name, share() if callable(share) else share, x.spec.dtype)
            if dx.shape != x.spec.shape:
                raise ShapeError(
                    f"{self.name}: the gradient for input {i} has shape {dx.shape}, but "
                    f"that input has shape {x.spec.shape}. Sum over the axes that were broadcast."
                )
            yield i, cast(dx, x.spec.dtype)


class Tape:
    """An interceptor that records the calls which depend on `sources`."""

    # Filled by the modules that have those rules, which need tapes themselves.
    nested: ClassVar[dict[str, NestedRule]] = {}

    def __init__(self, sources: Iterable[Storage], inside: tuple[Hashable, ...] = ()) -> None:
        """`inside` are the calls whose decompositions it records."""
        self._inside = inside
        self.entries: list[Entry] = []
        self.watched: MutableSet[Storage] = set(sources)

    def __call__(self, name: str, inputs: Inputs, attrs: Attrs) -> Any:
        given = storages_of(each_input(inputs))
        if self.watched.isdisjoint(given):
            return dispatch(name, inputs, attrs)
        if name in self.nested:
            outputs = self._follow_nested(name, map_inputs(fresh, inputs), attrs)
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        result, outputs = dispatch(name, inputs, attrs), []
        # A decomposition may hand back a storage that already stands for another value.
        for y in as_tuple(result):
            known = y._storage in self.watched or y._storage in (*given, *storages_of(outputs))
            outputs.append(distinct(y) if known else y)
        if name != STOP_GRADIENT:
            made, op = storages_of(outputs), op_named(name)
            stored = map_inputs(lambda x: x._storage, inputs)
            pullback = partial(_apply_rule, name, stored, made, attrs)
            if op.grad is None and op.decompositions:
                watched = [i for i, x in enumerate(given) if x in self.watched]
                pullback = partial(_through_pieces, name, stored, watched, attrs, self._inside)
            self.record(Entry(name, given, made, pullback, get_backend(), not op.traits.built_in))
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]

    def _follow_nested(self, name: str, inputs: Inputs, attrs: Attrs) -> list[Tensor]:
        given = storages_of(each_input(inputs))
        watched = [i for i, x in enumerate(given) if x in self.watched]
        masks = dependence.of_call(name, inputs, attrs, gradient=True)
        if not (varying := dependence.reached(masks, watched)):
            return [*map(distinct, as_tuple(dispatch(name, inputs, attrs)))]
        results, pull = self.nested[name](inputs, attrs, masks, watched)
        outputs = [*map(distinct, results)]

        def pullback(dys: Sparse) -> list[Tensor | None]:
            return [*map(pull({varying[i]: dy for i, dy in dys.items()}).get, range(len(given)))]

        made = storages_of(outputs[i] for i in varying)
        self.record(Entry(attrs.get("name", name), given, made, pullback, get_backend()))
        return outputs

    def record(self, entry: Entry) -> None:
        inexact = [storage for storage in entry.outputs if storage.spec.dtype.kind in "fc"]
        if inexact and not self.watched.isdisjoint(entry.inputs):
            self.watched |= set(inexact)
            self.entries.append(entry)

    @contextmanager
    def noting(self) -> Iterator[list[Entry]]:
        """Once it has ended, the list holds the calls that were recorded meanwhile."""
        mark, noted = len(self.entries), list[Entry]()
        yield noted
        noted += self.entries[mark:]

    def walk_back(
        self,
        seeds: Iterable[tuple[Storage, Tensor]],
        sources: Sequence[Storage],
        keep: bool = False,
    ) -> Sparse:
        """The gradients of `sources`, given those of results. Unless `keep`, it frees the tape."""
        totals: dict[Storage, Storage] = {}
        for y, dy in seeds:
            _add_to(totals, y, dy)
        entries = self.entries.copy() if keep else self.entries
        while entries:
            entry = entries.pop()
            if not totals.keys().isdisjoint(entry.outputs):
                moved = entry.backend != get_backend()
                with changed(backend=entry.backend) if moved else nullcontext():
                    for i, dx in entry.shares(_taken(totals, entry.outputs), self.watched):
                        _add_to(totals, entry.inputs[i], dx)
            if not keep:
                self.watched -= set(entry.outputs)
        return _taken(totals, sources)


def taped(
    f: Flat, tensors: Sequence[Tensor], places: Sequence[int], inside: tuple[Hashable, ...] = ()
) -> Followed:
    """`f(*tensors)`, and a function that gives the gradients of those at `places`, once."""
    # A tensor that is given twice gets a share for each.
    own = [distinct(x) if i in places else x for i, x in enumerate(tensors)]
    sources = storages_of(own[i] for i in places)
    tape = Tape(sources, inside)
    with intercept(tape):
        results = f(*own)
    made = storages_of(results)

    def pull(dys: Sparse) -> Sparse:
        found = tape.walk_back(((made[i], dy) for i, dy in dys.items()), sources)
        return {places[i]: dx for i, dx in found.items()}

    return results, pull


def filled(given: Sparse, places: Iterable[int], like: Sequence[Tensor]) -> list[Tensor]:
    """What `given` has at `places`, or zeros like the tensor at that place."""
    return [given[i] if i in given else zeros(like[i].shape, dtype=like[i].dtype) for i in places]


def dense(given: Sparse, like: Sequence[Storage]) -> list[Tensor]:
    return filled(given, range(len(like)), [*map(_tensor, like)])


def is_differentiating() -> bool:
    """Whether a tape will see a call made now, if only through a loop or a batch."""
    return any(isinstance(each, Tape) for each in current_scope().interceptors)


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


def _add_to(totals: dict[Storage, Storage], x: Storage, dx: Tensor) -> None:
    totals[x] = (_tensor(totals[x]) + dx if x in totals else dx)._storage


def _taken(totals: dict[Storage, Storage], values: Sequence[Storage]) -> Sparse:
    return {i: _tensor(totals.pop(x)) for i, x in enumerate(values) if x in totals}


def _no_rule(name: str) -> KernelNotFoundError:
    return KernelNotFoundError(
        f"grad: {name} has no gradient rule. Pass its inputs through kr.stop_gradient, call it "
        "inside a kr.custom_grad function, or declare it with register_op(..., grad=rule)."
    )


def _through_pieces(
    name: str,
    inputs: Inputs,
    watched: list[int],
    attrs: Attrs,
    inside: tuple[Hashable, ...],
    dys: Sparse,
) -> list[Tensor | None]:
    """For an op with no rule: its decomposition is run on a tape of its own, and walked back."""
    key, failure = Request.of_tensors(name, map_inputs(_tensor, inputs), attrs).key, None
    operands = [*map(_tensor, each_input(inputs))]

    def pieces(parts: Decomposition, *given: Tensor) -> list[Tensor]:
        return [as_tensor(name, y) for y in as_tuple(parts.fn(named_like(inputs, given), attrs))]

    is_circular = key in inside or len(inside) >= MAX_NESTING
    for parts in () if is_circular else op_named(name).decompositions:
        try:
            _, pull = taped(partial(pieces, parts), operands, watched, (*inside, key))
            return [*map(pull(dys).get, range(len(operands)))]
        except KernelNotFoundError as error:
            failure = error
    raise _no_rule(name) from failure


def named_like(inputs: Inputs, operands: Iterable[Any]) -> dict[str, Any]:
    """The reverse of `each_input`."""
    rest = iter(operands)
    return map_inputs(lambda _: next(rest), inputs)


def _apply_rule(
    name: str, inputs: Inputs, outputs: tuple[Storage, ...], attrs: Attrs, dys: Sparse
) -> list[Any]:
    rule = op_named(name).grad
    if rule is None:
        raise _no_rule(name)
    dy = dys[0] if len(outputs) == 1 else tuple(dense(dys, outputs))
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
