"""From a function to its gradient."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from kernelry.autodiff.tape import Tape, dense, distinct, storages_of
from kernelry.engine.data.conversion import PYTHON_NUMBERS, as_tensor
from kernelry.engine.data.dtypes import float64
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.data.weak import Weak, as_python, exact_of, weakened
from kernelry.engine.errors import ArgumentError, DTypeError, ShapeError
from kernelry.engine.execution.scope import intercept
from kernelry.graph.trees import Tree, flatten, is_array, is_container, unflatten
from kernelry.ops.arguments import integers


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The gradient of `f`, which returns a scalar, with respect to argument `argnums`.

    The argument may be nested lists, tuples, dicts and dataclasses, and its gradient is nested
    alike. Several `argnums` give a tuple. If `has_aux`, `f` returns `(loss, aux)`, and this
    `(gradient, aux)`.
    """
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `grad`, but returns `(what f returns, gradient)` from one forward pass."""
    if not callable(f):
        raise DTypeError(f"grad: f is a {type(f).__name__}. Pass a function, as in kr.grad(f)(x).")
    numbers = integers("grad", "argnums", argnums)

    @functools.wraps(f, updated=())
    def value_and_gradient(*args: Any, **kwargs: Any) -> Any:
        positions = _positions(numbers, len(args))
        parts = [flatten(args[position], _is_leaf) for position in positions]
        tree = Tree(tuple, None, tuple([part for _, part in parts]))
        given = [(i, x) for i, (leaves, _) in zip(positions, parts, strict=True) for x in leaves]
        tensors = [_as_source(position, leaf) for position, leaf in given]
        weak, sources = [type(leaf) in (float, Weak) for _, leaf in given], storages_of(tensors)
        tape = Tape(sources)
        with intercept(tape):
            # In here, so that the tape sees a Python float turn into float32.
            own = unflatten(tree, weakened(tensors, weak))
            arguments = dict(enumerate(args)) | dict(zip(positions, own, strict=True))
            result = f(*arguments.values(), **kwargs)
        loss = _loss_of(result, has_aux)
        value, root = loss.copy(), exact_of(loss)
        found = tape.walk_back([(root._storage, as_tensor("grad", 1, root.dtype))], sources)
        gradients = unflatten(tree, weakened(dense(found, sources), weak))
        return (
            (value, result[1]) if has_aux else value,
            gradients if isinstance(argnums, Sequence) else gradients[0],
        )

    return value_and_gradient


def _positions(numbers: tuple[Any, ...], count: int) -> list[int]:
    for number in numbers:
        if not -count <= number < count:
            raise ArgumentError(
                f"grad: argnums names argument {number}, but the call has {count} positional "
                "arguments. Pass the arguments to differentiate by position."
            )
    positions = [number % count for number in numbers]
    if len(set(positions)) < len(positions):
        raise ArgumentError(f"grad: argnums {numbers} repeats an argument. Name each once.")
    return positions


def _is_leaf(item: Any) -> bool:
    return item is not None and not is_container(item)


def _as_source(position: int, leaf: Any) -> Tensor:
    """Each leaf gets a storage of its own, as one tensor may be passed twice or closed over."""
    if type(leaf) is float:
        return as_tensor("grad", leaf, float64)
    x = as_tensor("grad", leaf) if is_array(leaf) or type(leaf) in PYTHON_NUMBERS else None
    if x is None or x.dtype.kind != "f":
        found = x._storage.spec if x is not None and is_array(leaf) else repr(leaf)
        kind = "an integer, " if x is not None and x.dtype.kind in "iu" else ""
        raise DTypeError(
            f"grad: argument {position} holds {kind}{found}, and only real floating-point "
            "values have gradients. Convert it to a float, or leave it out of argnums."
        )
    with as_python() if type(x) is Weak else nullcontext():
        return distinct(exact_of(x))


def _loss_of(result: Any, has_aux: bool) -> Tensor:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise DTypeError(
            f"grad: has_aux is set, but f returned a {type(result).__name__} that is not a pair. "
            "Return (loss, aux)."
        )
    given = result[0] if has_aux else result
    if not is_array(given) and type(given) not in PYTHON_NUMBERS:
        raise DTypeError(
            f"grad: the loss is a {type(given).__name__}, not a scalar. Return one number, or "
            "(loss, aux) with has_aux=True."
        )
    loss = Weak.of(given) if type(given) is float else as_tensor("grad", given)
    if loss.shape:
        raise ShapeError(
            f"grad: the loss has shape {loss.shape}, but must be a scalar, of shape (). "
            "Reduce it with kr.sum or kr.mean."
        )
    if loss.dtype.kind != "f":
        raise DTypeError(
            f"grad: the loss has dtype {loss.dtype}, which has no gradient. "
            "Return a real floating-point scalar."
        )
    return loss
