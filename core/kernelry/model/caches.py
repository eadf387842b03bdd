"""Appending to a session's state in place.

    present = Concat(past, new)         room' = UpdateCache(room, new, start=len(past), donated)
                                        present = Slice(room', len(past) + len(new))

`room` is a power of two long, and the state is its first entries. A run writes only behind those,
so one that fails has changed nothing. Where the place to write is data, as in GroupQueryAttention,
the plan appends all the same, and its results are dropped if that was not the place.
"""

from collections.abc import Sequence
from typing import NamedTuple, overload

import numpy as np
from typing_extensions import override

from kernelry.engine.data.dims import Dim, Length
from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import Spec
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.device import Device
from kernelry.engine.registry.backends import current_device
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.plans.free_plan import Runnable
from kernelry.graph.plans.plan import Plan
from kernelry.graph.rewriting import Rewriter, live_nodes
from kernelry.graph.support import can_compile
from kernelry.ops.indexing import Pick, sliced
from kernelry.ops.layers.cache import UPDATE_CACHE, update_cache, with_length
from kernelry.ops.manipulation import concat, pad

_LEAST_ROOM = 64
_ALIGNMENT = 64


class NotAppended(Exception):
    """The model writes among the entries that its state already has."""


class Prefix(Storage):
    """The first entries of `room`. Only a plan with the same `claim` may append to it."""

    __slots__ = ("claim", "room")

    def __init__(self, spec: Spec, room: Tensor, claim: object) -> None:
        self.spec, self.host, self.copies, self.aliases = spec, None, {}, None
        self.room, self.claim = room, claim

    @override
    def fetch(self) -> Array:
        # A download is not kept, since the room changes.
        whole = self.room._storage.fetch() if (host := self.room._storage.host) is None else host
        array = whole[tuple(map(slice, self.spec.shape))].copy()
        array.setflags(write=False)
        return array

    peek = fetch


class _Append(NamedTuple):
    """The places of a state among the inputs and the outputs, and its room before and after."""

    given: int
    made: int
    room: Value
    updated: Value


def plan_with_caches(states: Sequence[tuple[int, int]], graph: Graph) -> Runnable:
    """`states` are the places of inputs, each with that of its next value among the outputs."""
    new = Rewriter()
    appends = dict[Node, tuple[int, int, Value]]()
    starts = dict[tuple[Value, Length], None]()
    inputs, outputs = [*graph.inputs], [*graph.outputs]
    for given, made in states:
        past, node = graph.inputs[given], graph.producer(graph.outputs[made])
        if node and _appends_to(past, node):
            axis = node.attrs["axis"]
            inputs[given] = Value(
                Spec(with_length(past.shape, axis, _room_for(node.output.shape[axis])), past.dtype)
            )
            appends[node] = given, made, past
    done: list[_Append] = []
    with new.recording():
        for given, _, past in appends.values():
            new._renamed[past] = new.value_of(_first(new.tensor_of(inputs[given]), past))
        for node in graph.nodes:
            if node not in appends:
                new._keep(node)
                continue
            (given, made, past), axis = appends[node], node.attrs["axis"]
            parts = [new[x] for x in node.inputs.get("tensors", ())[1:] or [node.inputs["update"]]]
            update = parts[0] if len(parts) == 1 else concat(parts, axis=axis)
            room = update_cache(
                new.tensor_of(inputs[given]),
                update,
                axis=axis,
                start=past.shape[axis],
                donated=True,
            )
            if not can_compile(new.nodes[-1], current_device()):
                done.clear()
                break
            new._replace(node, _first(room, node.output))
            done.append(_Append(given, made, inputs[given], new.value_of(room)))
            if "starts" in node.inputs:
                starts[node.inputs["starts"], past.shape[axis] - node.attrs["start"]] = None
    if not done:
        return Plan(graph)
    places = [value for value, _ in starts]
    outputs = [*map(new.renamed, (*outputs, *places))]
    for append in done:
        outputs[append.made] = append.updated
    plan = Plan(Graph(inputs, live_nodes(new.nodes, outputs), outputs))
    check = Graph(graph.inputs, live_nodes(graph.nodes, places), places)
    return _AppendingPlan(plan, graph, done, check, [length for _, length in starts])


def _appends_to(past: Value, node: Node) -> bool:
    if (
        node.op not in ("Concat", UPDATE_CACHE)
        or next(node.operands()) is not past
        or not node.output.size
    ):
        return False
    if node.op == "Concat":
        return len(node.inputs["tensors"]) > 1
    axis, length = node.attrs["axis"], past.shape[node.attrs["axis"]]
    is_longer = node.output.shape[axis] == length + node.inputs["update"].shape[axis]
    return is_longer and ("starts" in node.inputs or node.attrs["start"] == length)


@overload
def _room_for(length: int) -> int: ...
@overload
def _room_for(length: Length) -> Length: ...
def _room_for(length: Length) -> Length:
    if isinstance(length, Dim):
        return length._symbols.applied(_room_for, "room({})", (length,), _LEAST_ROOM)
    return max(_LEAST_ROOM, 1 << (length - 1).bit_length())


def _first(room: Tensor, like: Value | Tensor) -> Tensor:
    return sliced(room, [Pick(0, length) for length in like.shape])


class _AppendingPlan:
    """The results of `check`, which are also the plan's last, should be the `expected` lengths."""

    def __init__(
        self, plan: Plan, graph: Graph, appends: list[_Append], check: Graph, expected: list[Length]
    ) -> None:
        self._run, self._count = plan.run, len(graph.outputs)
        self.unshared: Sequence[bool] = plan.unshared[: self._count]
        self._check, self._expected = Plan(check).run, Dim.evaluator(expected)
        # Most are alike, and share the work on their shapes.
        groups: dict[tuple[Spec, Spec], list[tuple[int, int]]] = {}
        for given, made, room, _ in appends:
            groups.setdefault((room.spec, graph.outputs[made].spec), []).append((given, made))
        self._groups = [
            (Dim.evaluator(room.shape), Dim.evaluator(shown.shape), room.dtype, places)
            for (room, shown), places in groups.items()
        ]

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        device, rooms, expected = current_device(), [*inputs], self._expected()
        if expected and type(inputs[self._groups[0][3][0][0]]._storage) is not Prefix:
            _require_equal(self._check(inputs), expected)  # the last run may not have appended
        claims = [(device, Spec(shape(), dtype)) for shape, _, dtype, _ in self._groups]
        for claim, (*_, places) in zip(claims, self._groups, strict=True):
            for given, _ in places:
                past = inputs[given]._storage
                fits = type(past) is Prefix and past.claim == (claim, given)
                rooms[given] = past.room if fits else _moved(inputs[given], *claim)  # type: ignore[attr-defined]
        results = self._run(rooms)
        _require_equal(results[self._count :], expected)
        for claim, (_, shape, dtype, places) in zip(claims, self._groups, strict=True):
            spec = Spec(shape(), dtype)
            for given, made in places:
                results[made] = Tensor(Prefix(spec, results[made], (claim, given)), device.name)
        return results[: self._count]


def _require_equal(starts: Sequence[Tensor], expected: Sequence[int]) -> None:
    for tensor, length in zip(starts, expected, strict=True):
        if set(tensor._storage.items()) != {length}:
            raise NotAppended


def _moved(state: Tensor, device: Device, spec: Spec[int]) -> Tensor:
    """A new room. On the host, its spare pages take no memory until they are written."""
    past = state._storage
    held = past.room if isinstance(past, Prefix) else state
    if held._storage.only_on_device and held._storage.is_on(device) and state.size:
        widths = [(0, n - used) for n, used in zip(spec.shape, state.shape, strict=True)]
        # A forwarded result would keep a copy on the host, which appending outdates.
        if (room := pad(_first(held, state), widths))._storage.only_on_device:
            return room
    spare = np.zeros(spec.nbytes + _ALIGNMENT, np.uint8)
    array = np.ndarray(spec.shape, spec.dtype, spare, -spare.ctypes.data % _ALIGNMENT)
    array[tuple(map(slice, past.spec.shape))] = past.peek()
    array.setflags(write=False)
    storage = (
        Storage(spec, array)
        if device.host_memory
        else Storage.of_handle(spec, device, device.upload(array))
    )
    return Tensor(storage, device.name)
