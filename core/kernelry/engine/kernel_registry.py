"""Kernels: how one backend computes one op."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from kernelry.engine import plugins
from kernelry.engine.backends import entry_of
from kernelry.engine.dtypes import ALL, DType, as_dtype
from kernelry.engine.errors import ArgumentError, KernelNotFoundError, choices
from kernelry.engine.op_registry import op_named
from kernelry.engine.spec import Attrs, Inputs, Spec, each_input


@dataclass(slots=True)
class Call:
    """The one argument of a kernel, and of its `supports`, whose inputs have no data."""

    name: str
    inputs: Inputs
    attrs: Attrs
    outputs: tuple[Spec, ...]
    backend: Any


Function = TypeVar("Function", bound=Callable[[Call], Any])


@dataclass(frozen=True)
class Kernel:
    function: Callable[[Call], Any]
    dtypes: frozenset[DType]
    supports: Callable[[Call], bool] | None
    # A user put it here, so neither the small route nor a compiled plan may go around it.
    overrides: bool

    def refusal(self, call: Call) -> str | None:
        """Why this kernel does not take the call, if it does not."""
        given = [spec.dtype for spec in [*each_input(call.inputs)] or call.outputs]
        # Beside floating-point data, integers and booleans are indices and conditions.
        for dtype in [dtype for dtype in given if dtype.kind in "fc"] or given:
            if dtype not in self.dtypes:
                return f"does not take {dtype}"
        if self.supports is not None and not self.supports(call):
            return "does not support these shapes or attributes"
        return None


def register_kernel(
    name: str,
    backend: str,
    dtypes: Iterable[Any] | None = None,
    supports: Callable[[Call], bool] | None = None,
    override: bool = False,
) -> Callable[[Function], Function]:
    """Decorate `function(call)`, which returns a handle or a tuple of them, as a kernel.

    It gets the calls whose dtype is in `dtypes` and that `supports(call)` accepts. With
    `override` it goes before earlier registrations, which keep the calls that it declines.
    """
    op_named(name)
    entry = entry_of(backend)
    overrides = override or plugins.caller_is_foreign(backend)
    if isinstance(dtypes, str):
        dtypes = [dtypes]
    taken = frozenset(ALL if dtypes is None else (as_dtype(name, dtype) for dtype in dtypes))

    def register(function: Function) -> Function:
        earlier = entry.kernels.get(name, ())
        if not override and any(kernel.dtypes & taken for kernel in earlier):
            raise ArgumentError(
                f"register_kernel: {name} is already registered on {backend!r}. "
                "Pass override=True to go before it, or call kr.unregister_kernel first."
            )
        entry.kernels[name] = (Kernel(function, taken, supports, overrides), *earlier)
        entry.announce_change()
        return function

    return register


def unregister_kernel(name: str, backend: str) -> None:
    """Undo the latest registration of `name` on `backend`."""
    kernels = entry_of(backend).kernels
    if not kernels.get(name):
        raise KernelNotFoundError(
            f"unregister_kernel: {backend!r} has no kernel {name!r}. "
            f"{choices(name, list_kernels(backend))}"
        )
    kernels[name] = kernels[name][1:]
    entry_of(backend).announce_change()


def list_kernels(backend: str) -> list[str]:
    """The names of the kernels registered on `backend`."""
    return sorted(name for name, kernels in entry_of(backend).kernels.items() if kernels)


def kernels_for(name: str, backend: str) -> tuple[Kernel, ...]:
    """Newest first."""
    return entry_of(backend).kernels.get(name, ())
