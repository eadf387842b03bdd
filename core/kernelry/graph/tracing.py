"""Recording kernel calls as a graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from operator import attrgetter
from typing import Any

from typing_extensions import override

from kernelry.engine.data.dims import has_dims
from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import Attrs, Inputs, each_input, map_inputs
from kernelry.engine.data.storage import Absent, Storage
from kernelry.engine.data.tables import Table
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import TraceError
from kernelry.engine.execution.routing import Request
from kernelry.engine.execution.scope import current_scope, intercept
from kernelry.engine.registry.backends import get_backend
from kernelry.graph import constants
from kernelry.graph.ir import Node, Value
from kernelry.graph.shape_arithmetic import deferred, on_shapes

_NO_DATA = (
    "is being traced, so it has a shape and a dtype but no data: Python cannot branch on it or "
    "convert it, and it must not be kept after tracing. Use kr.where, kr.cond, kr.while_loop or "
    "kr.dynamic_slice, close over the value, or pass jit a bool, an int or a string, which are "
    "static."
)
_spec_of = attrgetter("_storage.spec")


class DataNeeded(TraceError):
    """Python read a traced tensor whose data depends on the graph's inputs."""


class Owner:
    """Stands for a trace. `provide` may give a symbol that Python reads its `derived` data."""

    provide: "Callable[[Symbol, bool], None] | None" = None


class Symbol(Absent):
    """The storage of a traced tensor. It can be read if it derives from constants alone."""

    __slots__ = ("derived", "owner", "value", "was_read")

    def __init__(self, value: Value, owner: "Owner", derived: Storage | None = None) -> None:
        super().__init__(value.spec, DataNeeded, _NO_DATA)
        self.value, self.owner, self.derived = value, owner, derived
        self.was_read = False

    @override
    def fetch(self) -> Array:
        return self._data(as_lengths=False).read()

    @override
    def items(self) -> list[Any]:
        return self._data(as_lengths=True).items()

    def _data(self, as_lengths: bool) -> Storage:
        if self.derived is None and self.owner.provide:
            self.owner.provide(self, as_lengths)
        if self.derived is None:
            raise DataNeeded(f"This {self.spec} tensor {self.message}")
        self.was_read = True
        return self.derived


def constant_storage(tensor: Tensor) -> Storage | None:
    """The data of `tensor`, unless it depends on the inputs of a trace."""
    storage = tensor._storage
    return getattr(storage, "derived", None) if isinstance(storage, Absent) else storage


class Trace:
    """A graph under construction. Ops called inside `recording()` add nodes to it."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._token = Owner()
        self._backend = get_backend()
        self._constants: dict[Storage, Value] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        with intercept(self._intercept):
            yield

    def tensor_of(self, value: Value, derived: Storage | None = None) -> Tensor:
        """The tensor that stands for `value` in ops."""
        if value._table is not None:
            return Tensor(value._table, self._backend)
        if value._storage is None:
            return Tensor(Symbol(value, self._token, derived), self._backend)
        self._constants.setdefault(value._storage, value)
        return Tensor(value._storage, self._backend)

    def value_of(self, tensor: Tensor) -> Value:
        """The value behind a traced tensor. Any other tensor is a constant."""
        storage = tensor._storage
        if isinstance(storage, Symbol) and storage.owner is self._token:
            return storage.value
        if isinstance(storage, Symbol) and storage.derived is not None:
            storage.was_read = True
            storage = storage.derived
        if isinstance(storage, Absent):
            storage.fetch()  # raises: it was disposed, or belongs to another trace
        if storage not in self._constants:
            self._constants[storage] = Value._of(storage)
        return self._constants[storage]

    def data_of(self, tensor: Tensor) -> Storage | None:
        """What Python may read through the results of calls on `tensor`."""
        return constant_storage(tensor)

    def _intercept(self, name: str, inputs: Inputs, attrs: Attrs) -> Any:
        specs = map_inputs(_spec_of, inputs)
        results = self.call(Request.remembered(name, specs, attrs), inputs)
        return results[0] if len(results) == 1 else tuple(results)

    def call(self, request: Request, inputs: Inputs) -> Sequence[Tensor]:
        """Record one kernel call, and return its outputs."""
        derived: Sequence[Storage] = ()
        storages = map_inputs(self.data_of, inputs)
        if None not in each_input(storages) and not request.op.run:
            has_tables = any(isinstance(x, Table) for x in each_input(storages))
            if has_tables and (result := on_shapes(request, storages)) is not None:
                return [result]
            if has_tables or has_dims((*request.attrs.values(),)):
                derived = deferred(request, storages)
            elif constants.can_evaluate(request):
                derived = constants.fold(request.op.name, storages, request.attrs, request.outputs)
        values = map_inputs(self.value_of, inputs)
        node = Node(request.op.name, values, request.attrs, tuple(map(Value, request.outputs)))
        self.nodes.append(node)
        return [self.tensor_of(*pair) for pair in zip_longest(node.outputs, derived)]


def is_tracing() -> bool:
    """Whether ops called now are recorded, to be run again later."""
    owners = (getattr(each, "__self__", None) for each in current_scope().interceptors)
    return any(isinstance(owner, Trace) for owner in owners)
