"""Running a Python function as an optimized plan."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from kernelry.engine.conversion import as_tensor
from kernelry.engine.errors import ArgumentError
from kernelry.engine.lazy import lazy
from kernelry.engine.scope import current_scope
from kernelry.graph.arguments import is_array, split_arguments
from kernelry.graph.collector import collector_paused
from kernelry.graph.optimizer import optimize
from kernelry.graph.plan_cache import PlanCache
from kernelry.graph.python_floats import Runner, plan_with_floats
from kernelry.graph.tracing import trace_specs
from kernelry.graph.trees import Tree, flatten, unflatten
from kernelry.ops.promotion import WeakFloat, fresh

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def jit(f: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`f`, traced and optimized once for each combination of shapes, dtypes and static values.

    Arrays and Python floats are traced, also inside lists, tuples and dicts. Anything else is
    static, and must be hashable. Arrays that `f` closes over are read when it is traced.
    """
    return Jitted(f)


def _own(array: Any) -> Any:
    """An argument that the function can assign to without changing its caller's."""
    return array if isinstance(array, WeakFloat) else fresh(as_tensor("jit", array))


class Jitted:
    def __init__(self, f: Callable[..., Any]) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f = f
        self._plans = PlanCache[tuple[Runner, Tree]]()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_scope().interceptors:
            # Inside another trace, which takes these ops in with its own.
            arrays, tree = flatten((args, kwargs), is_array)
            args, kwargs = unflatten(tree, map(_own, arrays))
            return self._f(*args, **kwargs)
        tensors, weak, tree = split_arguments("jit", (args, kwargs))
        specs = tuple([tensor._storage.spec for tensor in tensors])
        try:
            hash(tree)
        except TypeError as error:
            raise ArgumentError(
                f"jit: a static argument is not hashable ({error}). Pass arrays, numbers, "
                "strings and None, in lists, tuples and dicts."
            ) from None

        def build() -> tuple[Runner, Tree]:
            graph = trace_specs(lambda args, kwargs: self._f(*args, **kwargs), specs, weak, tree)
            with collector_paused():
                return plan_with_floats(optimize(graph), weak), graph._trees[1]

        plan, result_tree = self._plans.get((tree, specs, weak), build)
        return unflatten(result_tree, plan(tensors))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        module, name = self.__module__, getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(module)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is not self:
            return jit, (self._f,)
        if module == "__main__" and isinstance(self._f, types.FunctionType):
            return jit, (self._undecorated,)
        return name

    @lazy
    def _undecorated(self) -> Callable[..., Any]:
        """A script's function, whose own name this object has taken, under one that finds it.

        Pickle stores that name. Cloudpickle stores the code, for workers that lack the script.
        """
        f: Any = self._f
        twin = types.FunctionType(f.__code__, f.__globals__, None, f.__defaults__, f.__closure__)
        twin.__kwdefaults__, twin.__module__ = f.__kwdefaults__, f.__module__
        twin.__qualname__ = f"{f.__qualname__}._undecorated"
        return twin

    def _dispose(self) -> None:
        self._plans.clear()
