"""Finding the data of a program's given buffers, for a plan or for one eager call."""

from collections.abc import Callable
from typing import Any

import kernelry as kr
from kernelry.graph import Graph, Node, Value
from kernelry_cpu.impl.backend import Array
from kernelry_cpu.kernels.views import Buffer

Upload = Callable[[Array], Any]
# The inputs that an eager call packs once and keeps with their tensor.
_WEIGHT_NAMES = ("b", "filter")


def handle_of(buffer: Buffer, source: Any, upload: Upload) -> Any:
    """`source` is the constant Value, or the kernel's operand, that `buffer` stands for."""
    if buffer.layout is None:
        return source.data
    key, convert = buffer.layout

    def make() -> Any:
        array: Any = source.constant if isinstance(source, Value) else source.numpy()
        return upload(convert(array))

    return source.cached(key, make)


def operands_of(call: kr.Call) -> list[Any]:
    return [
        x for given in call.inputs.values() for x in (given if type(given) is tuple else [given])
    ]


def signature_of(call: kr.Call) -> Any:
    """Equal for calls that can share a program."""
    shapes = [x.shape for x in operands_of(call)]
    # repr tells 0.0 from -0.0, and finds NaN equal to itself.
    return call.name, *call.inputs, *shapes, repr(call.attrs)


def graph_of(call: kr.Call) -> tuple[Graph, list[Value]]:
    """The call as a graph of one node, and those of its inputs that are weights."""
    spec = type(call.outputs[0])

    def value(given: Any) -> Any:
        return (
            tuple(map(value, given))
            if type(given) is tuple
            else Value(spec(given.shape, given.dtype))
        )

    inputs = {name: value(given) for name, given in call.inputs.items()}
    node = Node(call.name, inputs, dict(call.attrs), tuple(map(Value, call.outputs)))
    weights = [inputs[name] for name in _WEIGHT_NAMES if name in inputs]
    return Graph(list(node.operands()), [node], node.outputs), weights
