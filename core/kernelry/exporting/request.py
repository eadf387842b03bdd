"""What `Backend.export` is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelry.engine.data.dims import Length
from kernelry.engine.data.dtypes import DType
from kernelry.engine.data.tensor import Tensor
from kernelry.graph.ir import Graph, Value


class Port(NamedTuple):
    """An input. In its shape, a free length stands as its name."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...]


class ExportVariant(NamedTuple):
    """The model for those lengths that pass some guards."""

    #: Its inputs are the model's, and then the `scalars`.
    graph: Graph
    #: The int64 scalars that hold lengths.
    scalars: Mapping[Value, Length]
    #: What the backend made of the graph.
    built: Any
    #: Each is `(a, relation, b)`, in the order in which they must be checked.
    guards: list[tuple[Length, str, Length]]


@dataclass(frozen=True)
class ExportRequest:
    """A model that is being exported, with the user's choices."""

    name: str
    inputs: list[Port]
    #: The outputs' names.
    outputs: list[str]
    #: The free lengths' names, in the order that `Dim.last_step` numbers them in.
    lengths: list[str]
    instructions: str | None
    quantize: str | None
    #: `variants(build)` calls `build(graph)` until all lengths are served. The first variant
    #: whose guards hold is the one to run. Their graphs share the Values of their constants.
    variants: Callable[[Callable[[Graph], Any]], list[ExportVariant]]
    #: `expansion(constant, then)` is a graph with no inputs that gives `then(constant)`, and whose
    #: own constants are as small as the weights were in the file. None if it cannot be compiled.
    expansion: Callable[[Value, Callable[[Tensor], Tensor]], Graph | None]
