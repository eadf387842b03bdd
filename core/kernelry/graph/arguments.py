"""Which arguments of a traced function are inputs of its graph."""

from typing import Any

import numpy as np

from kernelry.engine.conversion import as_tensor
from kernelry.engine.dtypes import float64
from kernelry.engine.tensor import Tensor
from kernelry.graph.trees import Tree, flatten
from kernelry.ops.promotion import WeakFloat


def is_array(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray | np.generic)


def _is_traced(item: Any) -> bool:
    return type(item) is float or is_array(item)


def split_arguments(op: str, arguments: Any) -> tuple[list[Tensor], tuple[bool, ...], Tree]:
    """The inputs, which of them are Python floats, and the structure with all that is static.

    A Python float is passed at full precision, since it may meet a float64 tensor.
    """
    leaves, tree = flatten(arguments, _is_traced)
    weak = tuple([type(leaf) in (float, WeakFloat) for leaf in leaves])
    tensors = [
        as_tensor(op, getattr(leaf, "exact", leaf), float64 if is_weak else None)
        for leaf, is_weak in zip(leaves, weak, strict=True)
    ]
    return tensors, weak, tree
