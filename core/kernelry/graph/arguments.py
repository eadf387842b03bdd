"""Which arguments of a traced function are inputs of its graph."""

import array
from typing import Any, NamedTuple

from kernelry.engine.conversion import StandIn, as_tensor
from kernelry.engine.dtypes import float64
from kernelry.engine.tensor import Tensor
from kernelry.engine.weak import Weak
from kernelry.graph.attributes import per_class
from kernelry.graph.trees import ARRAYS, Leaves, Tree, is_array, unflatten


@per_class
def is_foreign(kind: type) -> bool:
    """Whether `kind` is the array of another library, which NumPy can read."""
    readable = hasattr(kind, "__array__") or hasattr(kind, "__array_interface__")
    own = issubclass(kind, ARRAYS)
    return (readable and not own) or issubclass(kind, array.array | bytearray | memoryview)


@per_class
def _is_input(kind: type) -> bool:
    return kind is float or issubclass(kind, ARRAYS) or is_foreign(kind)


def _is_data(item: Any) -> bool:
    return type(item) is not float and _is_input(type(item))


# A graph's arguments and results, and the arguments of a jitted function.
ARGUMENTS = Leaves(lambda item: type(item) is float or is_array(item), attributes=is_array)
RESULTS = Leaves(lambda item: type(item) is StandIn or is_array(item), attributes=is_array)
JITTED = Leaves(lambda item: _is_input(type(item)), _is_data, _is_data)


class Arguments(NamedTuple):
    """The inputs, the type that each was passed as, and the structure with all that is static.

    A Python float is passed at full precision, since it may meet a float64 tensor.
    """

    tensors: list[Tensor]
    kinds: tuple[type, ...]  # Tensor, Weak, or the class of another library's array
    tree: Tree

    @staticmethod
    def of(op: str, leaves: list[Any], tree: Tree) -> "Arguments":
        tensors: list[Tensor] = []
        kinds: list[type] = []
        for leaf in leaves:
            kind = type(leaf)
            if kind is Tensor:
                tensors.append(leaf)
                kinds.append(kind)
            elif kind is float or kind is Weak:
                tensors.append(leaf.exact if kind is Weak else as_tensor(op, leaf, float64))
                kinds.append(Weak)
            else:
                tensors.append(as_tensor(op, leaf))
                kinds.append(kind if is_foreign(kind) else Tensor)
        return Arguments(tensors, tuple(kinds), tree)

    def holding(self, tensors: list[Tensor]) -> Any:
        """The arguments as the function gets them, with `tensors` for the inputs."""
        leaves = [
            x if kind is Tensor else Weak(x) if kind is Weak else StandIn(x, kind)
            for x, kind in zip(tensors, self.kinds, strict=True)
        ]
        return unflatten(self.tree, leaves)
