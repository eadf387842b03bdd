"""Keeping an export's weights as small as they were in the model's file.

A constant of an optimized graph may be far larger than what it was folded from:

    filter = Multiply(Cast(float16 weights), scales)      twice the weights' size

So an export can hold the float16 weights and the scales, and a graph that expands them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kernelry.engine.data.conversion import borrow
from kernelry.engine.data.dtypes import Array, float16, float32, float64, int32, uint8, uint16
from kernelry.engine.data.spec import each_input, map_inputs
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.data.weights import Overflow, Weight
from kernelry.engine.execution.dispatch import as_tuple, dispatch
from kernelry.exporting.compilable import NeedsPython, legal
from kernelry.formats.shrinking import learned_weights, shrunk
from kernelry.graph.constants import Folded, narrowest
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.nested.nodes import all_graphs, with_bodies
from kernelry.graph.rewriting import Rewriter, rewrite
from kernelry.graph.tracing import Trace
from kernelry.ops.arrangement import stack
from kernelry.ops.creation import astype
from kernelry.ops.elementwise import where
from kernelry.ops.indexing import take
from kernelry.ops.manipulation import reshape

# A smaller constant saves less than the steps that expand it cost.
_FEWEST = 32
_DEEPEST = 32


class _Stored(NamedTuple):
    array: Tensor
    decode: Callable[[Tensor], Tensor] | None = None


def _stored(storage: Storage) -> _Stored:
    """The smallest form that holds it exactly."""
    array, decode = storage.peek(), None
    if array.size >= _FEWEST:
        array, decode = _narrowed(array, getattr(storage, "grid", None))
    return _Stored(borrow("export", np.asarray(array, order="C")), decode)


def _narrowed(array: Array, grid: Any) -> tuple[Array, Callable[[Tensor], Tensor] | None]:
    if grid is not None:
        kind, scale, least = grid
        levels = np.rint((array - np.float64(least)) / scale).astype(kind)
        if np.array_equal((levels * scale + least).astype(float32), array):
            return levels, lambda x: astype(astype(x, float64) * scale + least, float32)
    if array.dtype == float32 and np.isfinite(array).all():
        with np.errstate(over="ignore"):
            if ((halves := array.astype(float16)) == array).all():
                return halves, lambda x: astype(x, float32)
        if narrowest(array.reshape(-1)) == "bfloat16":
            return (array.view(np.uint32) >> 16).astype(uint16), _from_bfloat16
    if array.dtype.kind in "iu" and array.itemsize == 1 and array.shape[-1] % 2 == 0:
        low, dtype = int(array.min()), array.dtype
        if int(array.max()) - low < 16:
            nibbles = (array - dtype.type(low)).astype(uint8)

            def unpacked(x: Tensor) -> Tensor:
                pairs = stack([x & 15, x >> 4], axis=-1)
                y: Tensor = astype(reshape(pairs, (*x.shape[:-1], 2 * x.shape[-1])), dtype) + low
                return y

            return nibbles[..., ::2] | nibbles[..., 1::2] << 4, unpacked
    return array, None


def _from_bfloat16(x: Tensor) -> Tensor:
    exponents = np.clip(np.arange(512) & 255, 1, 254)
    units = np.ldexp(np.repeat([1.0, -1.0], 256), exponents - 134).astype(float32)
    bits = astype(x, int32)
    digits = where((bits & 0x7F80) == 0, bits & 127, bits & 127 | 128)
    y: Tensor = astype(digits, float32) * take(units, bits >> 7)
    return y


class Constants:
    """A pass that gives all graphs the same Value for a constant, and rounds it if asked to."""

    def __init__(self, quantize: str | None) -> None:
        self._quantize, self._overflow = quantize, Overflow()
        self._values: dict[tuple[Storage, bool], Value] = {}
        self._tables: dict[Value, _Stored] = {}

    def __call__(self, graph: Graph) -> Graph:
        graphs = all_graphs(graph) if self._quantize else ()
        learned = {x._storage for each in graphs for x in learned_weights(each, self._quantize)}

        def shared(x: Value) -> Value:
            if x._storage is None:
                return x
            if (key := (x._storage, x._storage in learned)) not in self._values:
                self._values[key] = self._rounded(x) if key[1] else x
            return self._values[key]

        def converted(graph: Graph) -> Graph:
            nodes = [
                Node(n.op, map_inputs(shared, n.inputs), n.attrs, n.outputs) for n in graph.nodes
            ]
            return with_bodies(rewrite(graph.replace(nodes), self._narrow_gather), converted)

        return converted(graph)

    def _rounded(self, x: Value) -> Value:
        assert x._storage is not None
        if x.dtype != float32 or (small := shrunk(x._storage.peek(), self._quantize)) is None:
            return x
        levels, line = small
        array = (levels if line is None else levels * line[0] + line[1]).astype(float32)
        array.setflags(write=False)
        grid = line and (levels.dtype, *line)
        return Value(x.spec, Weight(array, self._overflow, "" if line else "float16", grid))

    def _narrow_gather(self, node: Node, new: Rewriter) -> Tensor | None:
        """A table of embeddings need never be expanded whole."""
        table = node.inputs["x"] if node.op == "GatherV2" and node.traits.built_in else None
        if table is None or table.dtype != float32 or table._storage is None:
            return None
        if table not in self._tables:
            self._tables[table] = _stored(table._storage)
        narrow, decode = self._tables[table]
        if decode is None or table.size < 1024 or node.inputs["indices"].is_constant:
            return None
        return decode(new.repeat(node, x=narrow))


class Expansions:
    def __init__(self) -> None:
        self._stored: dict[Storage, _Stored] = {}

    def __call__(self, value: Value, then: Callable[[Tensor], Tensor]) -> Graph | None:
        assert value._storage is not None
        # The second is for a constant that was folded with an op that needs Python.
        for sources in (self._sources(value._storage, _DEEPEST, {}), {value._storage}):
            trace = Trace()
            with trace.recording():
                y = trace.value_of(then(self._made(value._storage, sources, {})))
            try:
                return legal(Graph([], trace.nodes, [y]))
            except NeedsPython:
                continue
        return None

    def _sources(
        self, storage: Storage, depth: int, known: dict[Storage, set[Storage]]
    ) -> set[Storage]:
        """Where to cut its recipe, so that the least is stored."""
        if storage not in known:
            known[storage] = {storage}
            if isinstance(storage, Folded) and depth and storage.spec.size >= _FEWEST:
                parts = (self._sources(x, depth - 1, known) for x in each_input(storage.inputs))
                below = set[Storage]().union(*parts)
                # A few bytes more are worth it if that lets two constants share their source.
                if sum(map(self._bytes, below)) <= storage.spec.nbytes + _FEWEST:
                    known[storage] = below
        return known[storage]

    def _form(self, storage: Storage) -> _Stored:
        if storage not in self._stored:
            self._stored[storage] = _stored(storage)
        return self._stored[storage]

    def _bytes(self, storage: Storage) -> int:
        spec = (
            storage.spec if isinstance(storage, Folded) else self._form(storage).array._storage.spec
        )
        return int(spec.nbytes)

    def _made(self, storage: Storage, sources: set[Storage], made: dict[Storage, Tensor]) -> Tensor:
        if storage not in made:
            if storage in sources or not isinstance(storage, Folded):
                array, decode = self._form(storage)
                made[storage] = decode(array) if decode else array
            else:
                inputs = map_inputs(lambda x: self._made(x, sources, made), storage.inputs)
                made[storage] = as_tuple(dispatch(storage.op, inputs, storage.attrs))[storage.index]
        return made[storage]
