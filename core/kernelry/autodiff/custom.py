"""Gradients that the caller chooses: a function of their own, or none."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from kernelry.autodiff.tape import Tape, active_tapes, distinct, storages_of
from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.data.weak import Weak, exact_of, on_exact, weakened
from kernelry.engine.errors import ArgumentError, DTypeError
from kernelry.engine.execution.scope import changed, current_scope
from kernelry.graph.trees import Tree, contents, flatten, is_array, unflatten
from kernelry.ops.stop_gradient import held_constant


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

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = flatten(args, is_array)
        tensors = [as_tensor(name, leaf) for leaf in leaves]
        kwargs = {key: _snapshot(value) for key, value in kwargs.items()}
        tapes = active_tapes()
        if not tapes:
            own = [x.copy() for x in tensors]
            return _checked(name, f(*unflatten(tree, own), **kwargs))[0]
        # Outer tapes follow the forward pass, since they differentiate `backward`, which may use
        # its intermediate values. The innermost has no need to.
        with changed(interceptors=current_scope().interceptors[:-1]):
            own = [on_exact(distinct, x) for x in tensors]
        passed = storages_of([*own, *map(exact_of, own)])
        marks = [len(tape.entries) for tape in tapes]
        value, backward = _checked(name, f(*unflatten(tree, own), **kwargs))
        results, result_tree = flatten(value, is_array)
        results = [as_tensor(name, y) for y in results]
        for tape, mark in zip(tapes, marks, strict=True):
            _require_closed(name, tape, mark, passed, storages_of(results))
        weak = [type(y) is Weak for y in results]
        outputs = [exact_of(on_exact(distinct, y)) for y in results]
        pullback = functools.partial(_pull_back, name, backward, tree, result_tree, weak)
        for tape in tapes:
            tape.record(name, storages_of(map(exact_of, tensors)), storages_of(outputs), pullback)
        return unflatten(result_tree, weakened(outputs, weak))

    return call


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
    name: str, tape: Tape, mark: int, passed: Sequence[Storage], results: Sequence[Storage]
) -> None:
    """Refuse results that depend on a watched tensor for which `backward` cannot answer."""
    covered = set(passed)
    for entry in tape.entries[mark:]:
        if covered.issuperset(tape.watched.intersection(entry.inputs)):
            covered.update(entry.outputs)
    if not covered.issuperset(tape.watched.intersection(results)):
        raise ArgumentError(
            f"{name}: its value depends on a tensor that is being differentiated, but is not among "
            "its positional arguments. Pass that tensor by position, or use kr.stop_gradient."
        )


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
    return _aligned(name, arguments, shares)


def _is_wrapped(shares: Any, argument: Tree) -> bool:
    """Whether `shares` is a lone argument's gradient inside a sequence of one."""
    if not isinstance(shares, tuple | list) or len(shares) != 1:
        return False
    if argument.children is None or len(argument.children) != 1 or argument.static is not None:
        return True
    return _is_wrapped(shares[0], argument.children[0])


def _aligned(name: str, tree: Tree, shares: Any) -> list[Any]:
    """What `shares` holds for each leaf of `tree`. None stands for a whole branch."""
    if tree.children is None:
        return [shares] if tree.kind is None else []
    if shares is None:
        shares = [None] * len(tree.children)
    elif tree.static is not None:
        shares = contents(shares)
        fits = isinstance(shares, dict) and set(shares) == set(tree.static)
        shares = [shares[key] for key in tree.static] if fits else None
    if not isinstance(shares, tuple | list) or len(shares) != len(tree.children):
        raise ArgumentError(
            f"{name}: an argument holds a {tree.kind.__name__} of {len(tree.children)}, but its "
            "gradient does not. Nest each gradient like its argument."
        )
    pairs = zip(tree.children, shares, strict=True)
    return [share for child, given in pairs for share in _aligned(name, child, given)]
