"""Values, nodes and graphs. None of them changes once made, so graphs can share parts."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from typing_extensions import override

from kernelry.engine.data.dims import Length, current, has_dims, map_dims
from kernelry.engine.data.dtypes import Array, DType
from kernelry.engine.data.spec import Attrs, Inputs, Shape, Spec, each_input, map_inputs
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tables import Table
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.data.weak import Weak
from kernelry.engine.errors import ArgumentError, DTypeError, ShapeError
from kernelry.engine.execution.dispatch import as_tuple, dispatch
from kernelry.engine.lazy import lazy
from kernelry.engine.registry.backends import current_device, get_backend
from kernelry.engine.registry.ops import op_named
from kernelry.engine.registry.traits import Traits
from kernelry.graph import constants, printing
from kernelry.graph.arguments import ARGUMENTS, FORM_1_ARGUMENTS, Arguments
from kernelry.graph.fingerprint import fingerprint
from kernelry.graph.trees import Tree, sequence_of, unflatten


class Value:
    """A graph's input, a constant, or a node's output."""

    # Plain attributes, since passes and lowering read them all the time.
    __slots__ = {
        "_storage": None,
        "_table": None,
        "dtype": "The type of its elements.",
        "is_constant": "Cheaper than `constant`, which may have to compute a folded weight.",
        "shape": "Its length along each axis.",
        "spec": "Its shape and dtype.",
    }

    def __init__(self, spec: Spec, storage: Storage | None = None) -> None:
        self.spec = spec
        self.shape: Shape = spec.shape
        self.dtype: DType = spec.dtype
        self.is_constant = storage is not None
        self._storage = storage
        # If it follows from free lengths. No node makes it, and `compile` gets it as an input.
        self._table: Table | None = None

    @staticmethod
    def _of(storage: Storage) -> "Value":
        if not isinstance(storage, Table):
            return Value(storage.spec, storage)
        if storage.value is None:
            storage.value = Value(storage.spec)
            storage.value._table = storage
        return storage.value  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Length:
        """The number of elements."""
        return self.spec.size

    @property
    def constant(self) -> Array | None:
        """The read-only data of a constant, else None."""
        return None if self._storage is None else self._storage.peek()

    @property
    def encoding(self) -> str:
        """For a weight, the narrower type that holds it exactly: "float16", "bfloat16" or ""."""
        return "" if self._storage is None else constants.exact_type(self._storage)

    @property
    def peak(self) -> float:
        """A bound on the magnitudes in a real constant, found once. Infinity for other values."""
        return math.inf if self._storage is None else constants.peak(self._storage)

    @property
    def data(self) -> Any:
        """A constant's handle on the current backend, uploaded once."""
        return self._constant_storage().handle_on(current_device())

    def cached(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """A handle made from a constant once for each key, and shared by all plans that use it."""
        return self._constant_storage().cached(current_device(), key, make)

    def _constant_storage(self) -> Storage:
        if self._storage is None:
            raise ArgumentError(f"{self!r} has no data. Check is_constant first.")
        return self._storage

    @override
    def __repr__(self) -> str:
        return f"Value({'constant ' * self.is_constant}{self.spec})"


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One kernel call. `inputs` maps a name to a Value, or to a tuple of them if variadic."""

    op: str
    inputs: Inputs
    attrs: Attrs
    outputs: tuple[Value, ...]
    _operands: tuple[Value, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_operands", tuple(each_input(self.inputs)))

    @property
    def output(self) -> Value:
        """The first output, which is usually the only one."""
        return self.outputs[0]

    @property
    def traits(self) -> Traits:
        """What its op has declared of itself."""
        return op_named(self.op).traits

    @property
    def link(self) -> Any:
        """None, unless the node calls a user's kernel: then what `Backend.link_kernel` gave."""
        return None

    @property
    def _name(self) -> str:
        return self.op

    def operands(self) -> Iterator[Value]:
        """Every input value, in order."""
        return iter(self._operands)


@dataclass(frozen=True, eq=False, slots=True)
class LinkedNode(Node):
    """Its op is "linked Gelu", say, and it has no traits, so no compiler takes it for a Gelu."""

    _original: str
    _link: Any

    @staticmethod
    def of(node: Node, link: Any) -> "LinkedNode":
        return LinkedNode(f"linked {node.op}", node.inputs, node.attrs, node.outputs, node.op, link)

    @property
    @override
    def traits(self) -> Traits:
        return Traits()

    @property
    @override
    def link(self) -> Any:
        return self._link

    @property
    @override
    def _name(self) -> str:
        return self._original


class Graph:
    """Nodes in an order in which they can run. Call it with the arguments it was traced for."""

    def __init__(
        self,
        inputs: Sequence[Value],
        nodes: Sequence[Node],
        outputs: Sequence[Value],
        trees: tuple[Tree, Tree] | None = None,
    ) -> None:
        self.inputs = tuple(inputs)
        self.nodes = tuple(nodes)
        self.outputs = tuple(outputs)
        # How the arguments and the result are nested.
        self._trees = trees or (sequence_of(len(self.inputs)), sequence_of(len(self.outputs)))
        # The graph that this one is a part of, if it is one.
        self._whole: Graph | None = None

    def replace(self, nodes: Sequence[Node], outputs: Sequence[Value] | None = None) -> "Graph":
        """A graph that is called in the same way, with other nodes."""
        return Graph(self.inputs, nodes, self.outputs if outputs is None else outputs, self._trees)

    def producer(self, value: Value) -> Node | None:
        """The node that makes `value`; None for an input or a constant."""
        return self._producers.get(value)

    def consumers(self, value: Value) -> Sequence[Node | None]:
        """One entry for each use of `value`: a node, or None where it is a graph output."""
        return self._consumers.get(value, ())

    def sole_consumer(self, value: Value) -> Node | None:
        """The node that uses `value`, if that is its only use."""
        uses = self.consumers(value)
        return uses[0] if len(uses) == 1 else None

    def may_round(self, node: Node) -> bool:
        """Whether `node` is a product with trained weights, which any algorithm may compute.

        With a mask or whole numbers it has exact results, which Winograd's, for one, would blur.
        """
        from kernelry.graph.analysis.jumps import is_trained

        return is_trained(node, (self._whole or self)._before_jumps)

    @lazy
    def _before_jumps(self) -> set[Value]:
        from kernelry.graph.analysis.jumps import before_jumps

        return before_jumps(self)

    @lazy
    def _producers(self) -> Mapping[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @lazy
    def _consumers(self) -> Mapping[Value, list[Node | None]]:
        uses: dict[Value, list[Node | None]] = {}
        for node in self.nodes:
            for value in node.operands():
                uses.setdefault(value, []).append(node)
        for value in self.outputs:
            uses.setdefault(value, []).append(None)
        return uses

    def __call__(self, *arguments: Any) -> Any:
        """Run the nodes one by one on the current backend."""
        leaves, tree = ARGUMENTS.flatten(arguments)
        if tree != self._trees[0]:
            leaves, tree = FORM_1_ARGUMENTS.flatten(arguments)
        if tree != self._trees[0]:
            expected = unflatten(self._trees[0], (value.spec for value in self.inputs))
            raise ArgumentError(
                f"graph: the arguments do not match those it was traced for, {expected}. "
                "Pass the same structure and static values, or trace again."
            )
        tensors = Arguments.of("graph", leaves, tree).tensors
        for i, (tensor, value) in enumerate(zip(tensors, self.inputs, strict=True)):
            if type(leaves[i]) is Weak and leaves[i]._storage.spec == value.spec:
                tensors[i] = leaves[i]  # as the float32 tensor that it also is
            elif tensor._storage.spec != value.spec:
                raise (ShapeError if tensor.shape != value.shape else DTypeError)(
                    f"graph: input {i} is {tensor._storage.spec}, but the graph was traced for "
                    f"{value.spec}. Trace again, or use kr.jit, which does so by itself."
                )
        return unflatten(self._trees[1], Schedule(self, self.nodes).run(tensors))

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        from kernelry.graph import pickling

        return pickling.reduce(self)

    def __deepcopy__(self, memo: object = None) -> "Graph":
        return self.replace(self.nodes)

    __copy__ = __deepcopy__

    @override
    def __str__(self) -> str:
        return printing.to_text(self)

    @override
    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes>"

    def fingerprint(self) -> str:
        """Equal for graphs of equal structure and weights, in any process: a key for a cache."""
        return fingerprint(self)

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language."""
        return printing.to_dot(self)


@dataclass(frozen=True)
class Compiled:
    """Several nodes as one function over tensors."""

    graph: Graph
    function: Callable[[Sequence[Tensor]], list[Tensor]]
    # For each output, whether nothing else can refer to its memory. Empty if that is not known.
    unshared: Sequence[bool] = ()

    @property
    def outputs(self) -> Sequence[Value]:
        return self.graph.outputs

    def operands(self) -> Iterator[Value]:
        return iter(self.graph.inputs)


class Schedule:
    """Runs a graph's steps in order, and drops each tensor after its last use."""

    def __init__(self, graph: Graph, steps: Sequence[Node | Compiled]) -> None:
        self._inputs, self._outputs = graph.inputs, graph.outputs
        self._steps: list[tuple[Node | Compiled, set[Value]]] = []
        needed = set(graph.outputs)
        for step in reversed(steps):
            touched = {v for v in (*step.operands(), *step.outputs) if not v.is_constant}
            self._steps.append((step, touched - needed))
            needed |= touched
        self._steps.reverse()
        self._tables = [(v, v._table) for v in needed if v._table and v not in graph.inputs]
        self._has_dims = {
            s for s in steps if not isinstance(s, Compiled) and has_dims((*s.attrs.values(),))
        }

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        tensors = dict(zip(self._inputs, inputs, strict=True))
        backend = get_backend()
        for value, table in self._tables:
            tensors[value] = Tensor(table.converted(), backend)

        def tensor_of(value: Value) -> Tensor:
            return tensors[value] if value._storage is None else Tensor(value._storage, backend)

        for step, finished in self._steps:
            tensors.update(zip(step.outputs, self._run_step(step, tensor_of), strict=True))
            for value in finished:
                del tensors[value]
        # New Tensors, so that disposing of a result spares an input that it merely repeats.
        return [Tensor(tensor_of(value)._storage, backend) for value in self._outputs]

    def _run_step(
        self, step: Node | Compiled, tensor_of: Callable[[Value], Tensor]
    ) -> Sequence[Tensor]:
        if not isinstance(step, Node):
            return step.function([tensor_of(value) for value in step.graph.inputs])
        attrs = step.attrs
        if step in self._has_dims:
            attrs = {name: map_dims(current, given) for name, given in attrs.items()}
        return as_tuple(dispatch(step._name, map_inputs(tensor_of, step.inputs), attrs))
