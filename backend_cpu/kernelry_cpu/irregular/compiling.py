"""How cpu uses numba. A kernel is a NumPy function that allocates, checks, and calls a loop:

    @compiled
    def _count(counts, at):
        for i in at:
            counts[i] += 1

    @takes_over("Bincount", worth=lambda call: call.inputs["x"].size >= 100_000)
    def bincount(x, length):
        check_indices(x, (length,), 0)    # a loop checks nothing
        counts = np.zeros(length, np.int64)
        _count(counts, dense(x, np.int64))
        return counts

numba is imported when a loop first runs, which takes the better part of a second even with the
code on disk. So a kernel takes only the calls that are `worth` it, and `impl` keeps the rest.
"""

import pickle
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable
from functools import cache, cached_property
from typing import Any, TypeVar, cast

import numpy as np

import kernelry as kr
from kernelry_cpu.impl.backend import NUMPY_KERNELS, Array
from kernelry_cpu.native import loader
from kernelry_cpu.runtime.code_cache import cached_object
from kernelry_cpu.simd.compiler import llvm_lock

Function = TypeVar("Function", bound=Callable[..., Any])
# For indices. It spares numba its test for negative ones, which keeps a loop from using vectors,
# and makes those out of range.
unsigned = np.uint64


class _Loop:
    """Uses cpu's cache and not numba's, which fails where nothing is writable, trusts damaged
    files, and misses an edit to a loop that another one calls."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._loaded: dict[Hashable, Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        kinds = _kinds_of(arguments)
        if (code := self._loaded.get(kinds)) is None:
            with llvm_lock:  # a fork waits for it
                code = self._loaded[kinds] = self._loaded.get(kinds) or self._load(arguments)
        return code.entry_point(*arguments)

    @cached_property
    def _dispatcher(self) -> Any:
        if _numba().config.DISABLE_JIT:
            raise loader.NotExecutableError
        return _numba().njit(self._function, nogil=True, error_model="numpy", no_cfunc_wrapper=True)

    @property
    def _numba_type_(self) -> Any:
        """numba asks for it when one loop calls another."""
        return self._dispatcher._numba_type_

    def _load(self, arguments: tuple[Any, ...]) -> Any:
        loader.check_memory()
        numba, dispatcher = _numba(), self._dispatcher
        types, context = tuple(map(numba.typeof, arguments)), dispatcher.targetctx

        def build() -> bytes:
            dispatcher.compile(types)
            return bytes(numba.core.serialize.dumps(dispatcher.overloads[types]._reduce()))

        name = self._function.__module__, self._function.__qualname__
        versions = sys.version, np.__version__, numba.__version__
        settings = context.codegen().magic_tuple(), numba.config.BOUNDSCHECK
        code = cached_object(repr((name, types, versions, settings)), build)
        if types in dispatcher.overloads:
            return dispatcher.overloads[types]
        with numba.core.compiler_lock.global_compiler_lock:
            numba.core.runtime.rtsys.initialize(context)
            return numba.core.compiler.CompileResult._rebuild(context, *pickle.loads(code))


def _numba() -> Any:
    if (numba := _imported()) is None:
        raise loader.NotExecutableError
    return numba


@cache
def _imported() -> Any:
    """numba refuses a NumPy that is newer than it knows."""
    try:
        import numba.core.runtime
    except ImportError as error:
        message = f"numba cannot be imported, so NumPy does its work, more slowly: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    return numba


def _kinds_of(arguments: tuple[Any, ...]) -> Hashable:
    """All that decides their types in numba, found much sooner."""
    kinds: list[Any] = []
    for x in arguments:
        if type(x) is np.ndarray:
            kinds += x.dtype, x.ndim, x.flags.num
        else:
            kinds.append(_kinds_of(x) if type(x) is tuple else type(x))
    return tuple(kinds)


def compiled(function: Function) -> Function:
    """`function` as machine code that runs without the GIL, made for each kind of arguments.

    It takes arrays, numbers and tuples of them, by position, and may call other such functions.
    Its code is kept under its name, so it must be no closure.
    """
    return cast(Function, _Loop(function))


def dense(x: Array, dtype: Any = None) -> Array:
    """`x` in the one layout for which a loop's inputs are compiled: in C order, and read-only."""
    x = np.asarray(x, dtype, "C")
    view = x.view() if x.flags.aligned else x.copy()
    view.setflags(write=False)
    return view


def takes_over(
    name: str,
    worth: Callable[[kr.Call], bool],
    dtypes: Iterable[Any] | None = None,
    samples: Callable[[Any], Iterable[Any]] | None = None,
) -> Callable[[Function], Function]:
    """Register a function like those of `impl` as cpu's kernel for the calls that are `worth` it.

    numba has no float16: leave it out of `dtypes`, or widen it. Give `samples` if the op's own are
    all too small.
    """

    def supports(call: kr.Call) -> bool:
        return worth(call) and loader.is_available()

    def register(function: Function) -> Function:
        def run(**arguments: Any) -> Any:
            try:
                return function(**arguments)
            except loader.NotExecutableError:
                return NUMPY_KERNELS[name](**arguments)

        kernel = kr.ArrayKernel(run, by_name=True)
        kr.register_kernel(name, "cpu", dtypes, supports, samples=samples, replaceable=True)(kernel)
        return function

    return register
