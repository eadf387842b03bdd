"""Which arguments of a traced function are inputs of its graph."""

import array
from typing import Any, NamedTuple

import numpy as np

from kernelry.engine.data.conversion import StandIn, as_tensor
from kernelry.engine.data.dtypes import float64
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.data.weak import Weak
from kernelry.graph.attributes import per_class
from kernelry.graph.trees import (
    ARRAYS,
    Leaves,
    Tree,
    extras,
    is_array,
    is_plain_array,
    is_record,
    unflatten,
)


@per_class
def is_foreign(kind: type) -> bool:
    """Whether `kind` is the array of another library, which NumPy can read."""
    readable = hasattr(kind, "__array__") or hasattr(kind, "__array_interface__")
    own = issubclass(kind, ARRAYS)
    return (readable and not own) or issubclass(kind, array.array | bytearray | memoryview)


@per_class
def _is_input(kind: type) -> bool:
    return kind is float or issubclass(kind, ARRAYS) or is_foreign(kind)


def _is_tensor(item: Any) -> bool:
    return isinstance(item, Tensor)


def _is_field_input(item: Any) -> bool:
    """NumPy's scalars are static there, as Python's numbers are."""
    return not isinstance(item, np.generic) and (is_plain_array(item) or is_foreign(type(item)))


def _is_object(item: Any) -> bool:
    return is_record(item) or (isinstance(item, list | tuple | dict) and bool(extras(item)))


# A graph's arguments and results.
ARGUMENTS = Leaves(lambda item: type(item) is float or is_array(item), attributes=_is_tensor)
FORM_1_ARGUMENTS = Leaves(ARGUMENTS.items, keeps=is_record, has_attributes=False)
RESULTS = Leaves(is_array, attributes=_is_tensor)
# Those of a jitted function, and of one that needs the very objects that it is given.
OPENED = Leaves(
    lambda item: _is_input(type(item)),
    fields=_is_field_input,
    attributes=_is_tensor,
)
UNOPENED = Leaves(ARGUMENTS.items, keeps=_is_object)


class Arguments(NamedTuple):
    """The inputs, the type that each was passed as, and the structure with all that is static.

    A Python float is passed at full precision, since it may meet a float64 tensor.
    """

    tensors: list[Tensor]
    kinds: tuple[type, ...]  # Tensor, Weak, or the class of another library's array
    tree: Tree
    # For each input, the first that is the very same array, if the function is to see that.
    ties: tuple[int, ...] = ()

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
        return unflatten(self.tree, [leaves[i] for i in self.ties] or leaves)
