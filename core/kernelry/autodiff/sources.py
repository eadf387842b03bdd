"""The arguments by which a function is differentiated."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from kernelry.autodiff.tape import distinct, storages_of
from kernelry.engine.data.conversion import PYTHON_NUMBERS, as_tensor
from kernelry.engine.data.dtypes import float64
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.data.weak import Weak, as_python, exact_of, weakened
from kernelry.engine.errors import ArgumentError, DTypeError
from kernelry.graph.trees import Tree, flatten, is_array, is_container, unflatten


class Sources:
    """Each leaf gets a storage of its own, as one tensor may be passed twice or closed over."""

    def __init__(self, op: str, by_position: Mapping[int, Any], kinds: str = "f") -> None:
        parts = {position: flatten(x, _is_leaf) for position, x in by_position.items()}
        given = [(position, x) for position, (leaves, _) in parts.items() for x in leaves]
        self.tree = Tree(tuple, None, tuple([tree for _, tree in parts.values()]))
        self.tensors = [_as_source(op, position, leaf, kinds) for position, leaf in given]
        self.weak = [type(leaf) in (float, Weak) for _, leaf in given]
        self.storages = storages_of(self.tensors)

    def holding(self, tensors: Sequence[Tensor] | None = None) -> Any:
        """A tuple of the arguments, or of their like.

        For the arguments, call it under the tape, which must see a Python float turn into float32.
        """
        own = [x.copy() for x in self.tensors] if tensors is None else tensors
        return unflatten(self.tree, weakened(own, self.weak))


def require_function(op: str, f: Any) -> None:
    if not callable(f):
        example = {"vjp": "(f, x)", "jvp": "(f, (x,), (dx,))"}.get(op, "(f)(x)")
        raise DTypeError(
            f"{op}: f is a {type(f).__name__}. Pass a function, as in kr.{op}{example}."
        )


def chosen(op: str, numbers: tuple[Any, ...], args: Sequence[Any]) -> dict[int, Any]:
    """The arguments that `argnums` names, by position."""
    for number in numbers:
        if not -len(args) <= number < len(args):
            raise ArgumentError(
                f"{op}: argnums names argument {number}, but the call has {len(args)} positional "
                "arguments. Pass the arguments to differentiate by position."
            )
    found = {number % len(args): args[number] for number in numbers}
    if len(found) < len(numbers):
        raise ArgumentError(f"{op}: argnums {numbers} repeats an argument. Name each once.")
    return found


def replaced(args: Sequence[Any], positions: Mapping[int, Any], own: Sequence[Any]) -> list[Any]:
    """`args`, with `own` at these positions."""
    return [*(dict(enumerate(args)) | dict(zip(positions, own, strict=True))).values()]


def _is_leaf(item: Any) -> bool:
    return item is not None and not is_container(item)


def _as_source(op: str, position: int, leaf: Any, kinds: str) -> Tensor:
    if type(leaf) is float:
        return as_tensor(op, leaf, float64)
    x = as_tensor(op, leaf) if is_array(leaf) or type(leaf) in PYTHON_NUMBERS else None
    if x is None or x.dtype.kind not in kinds:
        found = x._storage.spec if x is not None and is_array(leaf) else repr(leaf)
        kind = "an integer, " if x is not None and x.dtype.kind in "iu" else ""
        real, fix = ("", "close over it") if "c" in kinds else ("real ", "leave it out of argnums")
        raise DTypeError(
            f"{op}: argument {position} holds {kind}{found}, and only {real}floating-point "
            f"values have gradients. Convert it to a float, or {fix}."
        )
    with as_python() if type(x) is Weak else nullcontext():
        return distinct(exact_of(x))
