"""From a function to its gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from kernelry.autodiff.sources import Sources, chosen, replaced, require_function
from kernelry.autodiff.tape import Tape, dense
from kernelry.engine.data.conversion import PYTHON_NUMBERS, as_tensor
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.data.weak import Weak, exact_of
from kernelry.engine.errors import DTypeError, ShapeError
from kernelry.engine.execution.scope import intercept
from kernelry.graph.trees import is_array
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
    require_function("grad", f)
    numbers = integers("grad", "argnums", argnums)

    @functools.wraps(f, updated=())
    def value_and_gradient(*args: Any, **kwargs: Any) -> Any:
        given = chosen("grad", numbers, args)
        sources = Sources("grad", given)
        tape = Tape(sources.storages)
        with intercept(tape):
            result = f(*replaced(args, given, sources.holding()), **kwargs)
        loss = _loss_of(result, has_aux)
        value, root = loss.copy(), exact_of(loss)
        found = tape.walk_back(
            [(root._storage, as_tensor("grad", 1, root.dtype))], sources.storages
        )
        gradients = sources.holding(dense(found, sources.storages))
        return (
            (value, result[1]) if has_aux else value,
            gradients if isinstance(argnums, Sequence) else gradients[0],
        )

    return value_and_gradient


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
