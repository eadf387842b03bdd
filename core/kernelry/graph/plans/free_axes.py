"""The axes of a jitted function's arguments that one trace serves at any length."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from kernelry.engine.data.dims import Dim, Numbers, Symbols, with_numbers
from kernelry.engine.data.spec import Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, choices
from kernelry.engine.registry.backends import current_device
from kernelry.graph.ir import Graph
from kernelry.graph.optimizer import optimize
from kernelry.graph.plans.cache import PlanCache
from kernelry.graph.plans.free_plan import FreePlan, Runnable, optimized
from kernelry.graph.python_floats import Runner
from kernelry.graph.trees import Leaves, unflatten

Axes: TypeAlias = int | Sequence[int]
GivenAxes: TypeAlias = Axes | Mapping[int | str, Axes]


def _is_dim(item: Any) -> bool:
    return type(item) is Dim


_DIMS = Leaves(_is_dim, _is_dim, _is_dim)


class Lengths(NamedTuple):
    """Of one call: its inputs' specs with None for each free length, and those lengths."""

    specs: tuple[Any, ...]
    numbers: Numbers

    def symbolic(self, symbols: Symbols, are_free: bool) -> list[Spec]:
        """Equal lengths share a symbol, until a call tells them apart."""
        numbers = iter(self.numbers)

        def length(place: int, axis: int) -> Any:
            number = next(numbers)
            return symbols.add(f"input {place}.shape[{axis}]", number, number if are_free else None)

        return [
            Spec(tuple(length(i, a) if n is None else n for a, n in enumerate(shape)), dtype)
            for i, (shape, dtype) in enumerate(self.specs)
        ]


class FreeAxes:
    def __init__(self, f: Callable[..., Any], given: GivenAxes) -> None:
        self.given = given
        self._of_all = () if isinstance(given, Mapping) else _axes(given)
        # Under each argument's position and its name.
        self._by_argument: dict[int | str, tuple[int, ...]] = {}
        for key, axes in given.items() if isinstance(given, Mapping) else ():
            self._by_argument |= dict.fromkeys(_position_and_name(f, key), _axes(axes))

    def of_call(self, rules: Leaves, args: Any, kwargs: Any, tensors: Sequence[Tensor]) -> Lengths:
        each = [self._of_all] * len(tensors)
        if self._by_argument:
            by_leaf = {
                id(leaf): self._by_argument[key]
                for key, argument in (*enumerate(args), *kwargs.items())
                if key in self._by_argument
                for leaf in rules.flatten(argument)[0]
            }
            each = [by_leaf.get(id(leaf), ()) for leaf in rules.flatten((args, kwargs))[0]]
        specs, numbers = [], []
        for x, axes in zip(tensors, each, strict=True):
            shape: list[int | None] = [*x.shape]
            for axis, length in enumerate(x.shape):
                if axis in axes or axis - len(shape) in axes:
                    shape[axis] = None
                    numbers.append(length)
            specs.append((tuple(shape), x.dtype))
        return Lengths(tuple(specs), tuple(numbers))


def _axes(given: Any) -> tuple[int, ...]:
    axes = tuple(given) if isinstance(given, list | tuple | set) else (given,)
    if not all(type(axis) is int for axis in axes):
        raise ArgumentError(
            f"jit: free_axes has {given!r}. Pass an axis, a tuple of them, or a dict of those by "
            "the arguments' positions or names."
        )
    return axes


def _position_and_name(f: Callable[..., Any], key: Any) -> list[int | str]:
    parameters = inspect.signature(f).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    names = [name for name, x in parameters.items() if x.kind <= x.POSITIONAL_OR_KEYWORD]
    for pair in enumerate(names):
        if key in pair:
            return [*pair]
    if type(key) is int and key >= 0 and inspect.Parameter.VAR_POSITIONAL in kinds:
        return [key]
    if key in parameters or (isinstance(key, str) and inspect.Parameter.VAR_KEYWORD in kinds):
        return [key]
    raise ArgumentError(
        f"jit: free_axes names {key!r}, which is no argument. {choices(str(key), parameters)}"
    )


class _Built(NamedTuple):
    run: Runner
    unshared: Sequence[bool] = ()


def free_plan(graph: Graph, symbols: Symbols, build: Callable[[Graph], Runner]) -> FreePlan:
    cache = None if current_device().backend.free_lengths else PlanCache[Runnable]()
    graph = optimized(graph, symbols, optimize)
    return FreePlan(graph, symbols, lambda graph: _Built(build(graph)), cache)


def has_lengths(result: Any) -> bool:
    return bool(_DIMS.flatten(result)[0])


def with_ints(symbols: Symbols, numbers: Numbers, result: Any) -> Any:
    """A function may return lengths beside its tensors."""
    dims, tree = _DIMS.flatten(result)
    return unflatten(tree, map(partial(with_numbers, symbols, numbers, int), dims))
