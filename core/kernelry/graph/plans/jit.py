"""Running a Python function as an optimized plan."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
from typing_extensions import override

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.weak import Weak
from kernelry.engine.execution.scope import current_scope
from kernelry.engine.lazy import lazy
from kernelry.graph.arguments import OPENED, RESULTS, UNOPENED, Arguments
from kernelry.graph.attributes import has_identity
from kernelry.graph.plans.cache import PlanCache
from kernelry.graph.plans.free_axes import FreeAxes, GivenAxes
from kernelry.graph.plans.variants import UNCOMPILED, JitCall, NeedsOriginals, Variants
from kernelry.graph.statics import hashable
from kernelry.graph.trees import Flat, Leaves, holds, is_array, is_record, unflatten

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def jit(
    f: Callable[Parameters, Result], *, free_axes: GivenAxes | None = None
) -> Callable[Parameters, Result]:
    """`f`, traced and optimized once for each combination of shapes, dtypes and static values.

    Arrays and Python floats are traced, also inside lists, tuples and dicts, as are the arrays of a
    dataclass. Anything else is static. Objects are watched, so a change to one takes effect. Arrays
    that `f` closes over are read when it is traced.

    One trace serves all lengths along `free_axes`: an axis or a tuple of them, for every array, or
    a dict of those by the arguments' positions or names.
    """
    return Jitted(f, free_axes)


def _own(leaf: Any) -> Any:
    """An argument that the function can assign to without changing its caller's."""
    return as_tensor("jit", leaf).copy() if is_array(leaf) else leaf


def _as_traced(leaf: Any) -> Any:
    return Weak.of(leaf) if type(leaf) is float else _own(leaf)


def _is_only_one(seen: dict[type, Any], item: Any) -> bool:
    """Whether it is a dataclass of NumPy arrays, known by identity, and no other has come yet.

    Watched as an object, it keeps its arrays NumPy's, and its plan needs no more.
    """
    if not (is_record(item) and has_identity(item)):
        return False
    if seen.setdefault(type(item), item) is not item:
        seen[type(item)] = None
        return False
    return holds(item, lambda x: isinstance(x, np.ndarray))


def _call(rules: Leaves, given: Any) -> JitCall:
    try:
        flat = Flat(rules, given)
        arguments = Arguments.of("jit", flat.leaves, flat.tree)
    except Exception as error:  # another library's array may hold text, or refuse to be read
        if rules is UNOPENED:
            raise
        raise NeedsOriginals from error
    if not flat.opened:
        return JitCall(arguments, flat.tree, flat.statics, flat.opened)
    by_identity = [id(x) for x in flat.opened if has_identity(x)]
    if len(set(by_identity)) < len(by_identity):  # its two copies would be two objects
        raise NeedsOriginals
    first: dict[int, int] = {}
    ties = [first.setdefault(id(x), i) if is_array(x) else i for i, x in enumerate(flat.leaves)]
    arguments = arguments._replace(ties=tuple(ties))
    return JitCall(arguments, hashable(flat.tree), flat.statics, flat.opened)


class Jitted:
    def __init__(self, f: Callable[..., Any], free_axes: GivenAxes | None = None) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._free = f, None if free_axes is None else FreeAxes(f, free_axes)
        self._plans = PlanCache[Variants]()
        self._new_variants = functools.partial(Variants, f)
        self._rules = OPENED._replace(keeps=functools.partial(_is_only_one, {}))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_scope().interceptors:
            # Inside another trace, which takes these ops in with its own.
            return self._inline(args, kwargs, _own)
        try:
            return self._run(self._rules, args, kwargs)
        except NeedsOriginals:
            pass
        result = self._run(UNOPENED, args, kwargs)
        self._rules = UNOPENED
        return result

    def _run(self, rules: Leaves, args: Any, kwargs: Any) -> Any:
        call = _call(rules, (args, kwargs))
        # The key has only the number, since an object's hash may change.
        try:
            number = hash(call.key)
        except TypeError:
            call = call._replace(key=hashable(call.key))
            number = hash(call.key)
        if self._free is None:
            specs = tuple([tensor._storage.spec for tensor in call.arguments.tensors])
        else:
            lengths = self._free.of_call(rules, args, kwargs, call.arguments.tensors)
            call, specs = call._replace(lengths=lengths), lengths.specs
        key = number, specs, call.arguments.kinds, call.arguments.ties
        variants = self._plans.get(key, self._new_variants)
        result = variants.run(call, self._plans.lock)
        if result is not UNCOMPILED:
            return result
        leaves, tree = RESULTS.flatten(self._inline(args, kwargs, _as_traced))
        return unflatten(tree, map(_own, leaves))

    def _inline(self, args: Any, kwargs: Any, convert: Callable[[Any], Any]) -> Any:
        """Objects are passed as they are, so that what the function does to them lasts."""
        leaves, tree = UNOPENED.flatten((args, kwargs))
        args, kwargs = unflatten(tree, map(convert, leaves))
        return self._f(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @override
    def __reduce__(self) -> str | tuple[Any, ...]:
        module, name = self.__module__, getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(module)
        for part in name.split("."):
            found = getattr(found, part, None)
        make = functools.partial(jit, free_axes=self._free.given) if self._free else jit
        if found is not self:
            return make, (self._f,)
        if module == "__main__" and isinstance(self._f, types.FunctionType):
            return make, (self._undecorated,)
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
