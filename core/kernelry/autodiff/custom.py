"""Gradients that the caller chooses: a function of their own, or none."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, TypeAlias

from kernelry.autodiff.alignment import aligned
from kernelry.autodiff.custom_kernel import not_closed, with_rule
from kernelry.autodiff.tape import (
    Entry,
    Tape,
    active_tapes,
    dense,
    distinct,
    is_differentiating,
    storages_of,
)
from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.data.weak import Weak, exact_of, on_exact, weakened
from kernelry.engine.errors import ArgumentError, DTypeError
from kernelry.engine.execution.scope import changed, current_scope
from kernelry.engine.registry.backends import get_backend
from kernelry.graph.trees import Tree, flatten, is_array, unflatten
from kernelry.ops.stop_gradient import held_constant

# A function's results, their nesting, and the function from their gradients to its arguments'.
_Forward: TypeAlias = tuple[list[Tensor], Tree, Callable[[Sequence[Tensor]], list[Any]]]


def stop_gradient(x: Any, /) -> Any:
    """`x`, as a constant to every `grad` around it. It may be nested lists, tuples and dicts."""
    leaves, tree = flatten(x, is_array)
    tensors = (as_tensor("stop_gradient", leaf) for leaf in leaves)
    return unflatten(tree, [on_exact(held_constant, tensor) for tensor in tensors])


def custom_grad(f: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates `f(*args)`, which returns `(value, backward)`; the result returns `value`.

    `backward(dy)` returns a gradient for each positional argument, nested like that argument, or
    None where there is none. With one argument it need not be in a tuple.
    """
    name = f"custom_grad({getattr(f, '__name__', type(f).__name__)})"

    @wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = flatten(args, is_array)
        tensors = [as_tensor(name, leaf) for leaf in leaves]
        kwargs = {key: _snapshot(value) for key, value in kwargs.items()}

        def forward(own: Sequence[Tensor]) -> _Forward:
            value, backward = _checked(name, f(*unflatten(tree, own), **kwargs))
            results, result_tree = flatten(value, is_array)
            results = [as_tensor(name, y) for y in results]
            weak = [type(y) is Weak for y in results]
            return (
                results,
                result_tree,
                partial(_pull_back, name, backward, tree, result_tree, weak),
            )

        if not is_differentiating():
            own = [x.copy() for x in tensors]
            return _checked(name, f(*unflatten(tree, own), **kwargs))[0]
        tapes = active_tapes()
        with changed(interceptors=current_scope().interceptors[: -len(tapes) or None]):
            is_hidden = is_differentiating()
        return (
            _as_kernel(name, forward, tensors) if is_hidden else _on(tapes, name, forward, tensors)
        )

    return call


def _on(
    tapes: Sequence[Tape], name: str, forward: Callable[..., _Forward], tensors: Sequence[Tensor]
) -> Any:
    """Runs the function, and puts its rule on the tapes."""
    stack = current_scope().interceptors
    # Outer tapes follow the forward pass, since they differentiate `backward`, which may use
    # its intermediate values. The innermost has no need to.
    with changed(interceptors=stack[:-1]):
        own = [on_exact(distinct, x) for x in tensors]
    passed = storages_of([*own, *map(exact_of, own)])
    with ExitStack() as context:
        notes = [context.enter_context(tape.noting()) for tape in tapes]
        results, result_tree, pull_back = forward(own)
    for tape, noted in zip(tapes, notes, strict=True):
        _require_closed(name, tape, noted, passed, storages_of(results))
    outputs = [exact_of(on_exact(distinct, y)) for y in results]
    given, made = storages_of(map(exact_of, tensors)), storages_of(outputs)
    entry = Entry(name, given, made, lambda dys: pull_back(dense(dys, made)), get_backend())
    for depth, tape in enumerate(tapes, 1):
        with changed(interceptors=stack[:-depth]):
            tape.record(entry)
    return unflatten(result_tree, weakened(outputs, [type(y) is Weak for y in results]))


def _as_kernel(name: str, forward: Callable[..., _Forward], tensors: Sequence[Tensor]) -> Any:
    """Traces the function and its rule, for a tape that a loop or a batch hides."""
    result_tree, weak = Tree(None), list[bool]()

    def flat(*given: Tensor) -> tuple[list[Tensor], Callable[..., Sequence[Any]]]:
        nonlocal result_tree, weak
        results, result_tree, pull_back = forward(
            weakened(given, (type(x) is Weak for x in tensors))
        )
        weak = [type(y) is Weak for y in results]
        return [*map(exact_of, results)], pull_back

    outputs = with_rule(name, flat, [*map(exact_of, tensors)])
    return unflatten(result_tree, weakened(outputs, weak))


def _snapshot(value: Any) -> Any:
    """`value` with arrays that a later update in place, by the caller, does not reach."""
    leaves, tree = flatten(value, is_array)
    own = [x.copy() for x in leaves]
    return unflatten(tree, own) if own else value


def _checked(name: str, result: Any) -> tuple[Any, Callable[[Any], Any]]:
    if not (isinstance(result, tuple) and len(result) == 2 and callable(result[1])):
        raise DTypeError(
            f"{name}: the function returned a {type(result).__name__}. "
            "Return (value, backward), where backward is a function of the value's gradient."
        )
    return result


def _require_closed(
    name: str, tape: Tape, noted: list[Entry], passed: Sequence[Storage], results: Sequence[Storage]
) -> None:
    """Refuse results that depend on a watched tensor for which `backward` cannot answer."""
    covered = set(passed)
    for entry in noted:
        if all(x in covered or x not in tape.watched for x in entry.inputs):
            covered.update(entry.outputs)
    if any(y in tape.watched and y not in covered for y in results):
        raise not_closed(name)


def _pull_back(
    name: str,
    backward: Callable[[Any], Any],
    arguments: Tree,
    result: Tree,
    weak: Sequence[bool],
    dys: Sequence[Tensor],
) -> list[Any]:
    shares, trees = backward(unflatten(result, weakened(dys, weak))), arguments.children or ()
    if len(trees) == 1 and not _is_wrapped(shares, trees[0]):
        shares = (shares,)
    if not isinstance(shares, tuple | list) or len(shares) != len(trees):
        count = len(shares) if isinstance(shares, tuple | list) else 1
        raise ArgumentError(
            f"{name}: backward returned {count} gradients for {len(trees)} arguments. "
            "Return one for each, with None where there is none."
        )

    def misfit(tree: Tree, given: Any) -> ArgumentError:
        return ArgumentError(
            f"{name}: an argument holds a {tree.kind.__name__} of {len(tree.children or ())}, but "
            "its gradient does not. Nest each gradient like its argument."
        )

    return aligned(arguments, shares, misfit)


def _is_wrapped(shares: Any, argument: Tree) -> bool:
    """Whether `shares` is a lone argument's gradient inside a sequence of one."""
    if not isinstance(shares, tuple | list) or len(shares) != 1:
        return False
    if argument.children is None or len(argument.children) != 1 or argument.static is not None:
        return True
    return _is_wrapped(shares[0], argument.children[0])
