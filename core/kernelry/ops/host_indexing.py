"""Indexing by NumPy itself, where no kernel call would be missed.

A call costs a hundred times as much as one element, and a kernel must copy the tensor that it
updates. Traces, tapes, profiles, users' kernels and `fallback` all get their calls. So does
whatever NumPy refuses, since the kernels' errors name the fix.
"""

from dataclasses import dataclass
from types import EllipsisType, NoneType
from typing import Any

from numpy import asarray, ndarray

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.drafts import Draft
from kernelry.engine.data.dtypes import ALL, INTEGER, DType, float16
from kernelry.engine.data.spec import Spec
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.routing import forward_chain
from kernelry.engine.execution.scope import current_scope, revision
from kernelry.engine.flags import flags
from kernelry.engine.registry import plugins
from kernelry.engine.registry.backends import current_device
from kernelry.engine.registry.kernels import kernels_for
from kernelry.ops.promotion import cast

_READING = ("Slice", "Reshape", "GatherV2", "Transpose")
_WRITING = (*_READING, "Scatter", "Concat", "BroadcastTo", "Select")
# In elements: the selections that are not worth a device's kernel.
_SMALL = 4096
_PLAIN = frozenset({int, slice, NoneType, EllipsisType, *(dtype.type for dtype in INTEGER)})
_ELEMENT = {dtype: Spec((), dtype) for dtype in ALL}
REFUSALS = (IndexError, ValueError, TypeError, OverflowError)


@dataclass(frozen=True, slots=True)
class Access:
    """What may go around the kernels, with the current backend and flags."""

    backend: str = ""
    reads: bool = False
    writes: bool = False
    on_device: bool = False
    # Reading this many elements is for the device.
    limit: int = 0


_NONE = Access()


def access() -> Access:
    scope = current_scope()
    if scope.interceptors:
        return _NONE
    # Kept among the routes, since the same changes outdate it. No route has such a key.
    routes = revision.routes
    found: Access | None = routes.get(scope.key)
    if found is None:
        found = routes[scope.key] = _find_access()
    return found


def _find_access() -> Access:
    device, scope = current_device(), current_scope()
    chain = [device, *forward_chain(device)]
    installed = plugins.installed()
    is_forwarded = not device.host_memory or device.backend_name not in installed
    if scope.recorders or scope.decomposing or (is_forwarded and flags.fallback != "allow"):
        return _NONE

    def are_built_in(names: tuple[str, ...]) -> bool:
        return all(kernels_for(name, chain[-1].name) for name in names) and not any(
            kernel.overrides or place.backend_name not in installed
            for place in chain
            for name in names
            for kernel in kernels_for(name, place.name)
        )

    reads, writes = are_built_in(_READING), are_built_in(_WRITING)
    limit = _SMALL if flags.small_route else 0
    return Access(device.name, reads, writes, not device.host_memory, limit)


def is_being_filled(x: Tensor) -> bool:
    """Whether it has been assigned to on the host, and no device has needed it since."""
    return type(x._storage) is Draft and not x._storage.copies


def is_plain(index: Any) -> bool:
    """Whether it has no array or mask, so that NumPy takes it as it is."""
    if type(index) is not tuple:
        return type(index) in _PLAIN
    for item in index:  # noqa: SIM110 - `all` takes three times as long
        if type(item) not in _PLAIN:
            return False
    return True


def read(x: Tensor, index: Any, allowed: Access) -> Tensor | None:
    """`x[index]`, or None if that is for the kernels. It is a copy, so `x` stays unshared."""
    storage = x._storage
    if (host := storage.host) is None:
        return None
    try:
        selected = host[index]
    except REFUSALS:
        return None
    if allowed.on_device and selected.size >= allowed.limit and not is_being_filled(x):
        return None
    if type(selected) is ndarray:
        array = selected.copy()
        spec = tuple.__new__(Spec, (array.shape, storage.spec.dtype))  # half the time of Spec()
    else:
        array, spec = asarray(selected), _ELEMENT[storage.spec.dtype]
    array.setflags(False)  # type: ignore[call-arg]  # by keyword it takes twice as long
    return Tensor(Storage(spec, array), allowed.backend)


def numpy_value(value: Any, dtype: DType) -> Any:
    """`value` in a form that NumPy assigns with no warning, and with no cast that could fail."""
    kind = type(value)
    if (kind is float or kind is int) and -1e38 < value < 1e38 and dtype is not float16:
        return value
    if kind is dtype.type:
        return value
    if kind is not ndarray or value.dtype is not dtype:
        value = cast(as_tensor("setitem", value, dtype), dtype)._storage.read()
    # NumPy would refuse shape (1,) for one element.
    return value.reshape(()) if value.ndim and value.size == 1 else value
