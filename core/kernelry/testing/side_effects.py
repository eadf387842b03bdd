"""What a kernel must not do beside computing: change its inputs, or keep memory."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.memory import memory
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.device import Device
from kernelry.engine.registry.backend import Backend


def was_changed(tensor: Tensor, original: Array, device: Device) -> bool:
    """Whether the copy on the host or on `device` no longer holds `original`."""
    if tensor.numpy().tobytes() != original.tobytes():
        return True
    if not tensor._storage.is_on(device):
        return False
    # Against a fresh upload, since the device may store less precisely than the host.
    used, fresh = (
        device.download(x._storage.handle_on(device), x._storage.spec)
        for x in (tensor, as_tensor("check_backend", original))
    )
    return used.tobytes() != fresh.tobytes()


def leak_of(run: Callable[[], object], device: Device) -> str | None:
    """What `run` leaves behind once its result is dropped, if anything."""
    backend = device.backend
    calls, addresses = Counter[str](), {"upload": Counter[Any](), "free": Counter[Any]()}

    def counted(name: str) -> Callable[[Any], Any]:
        method = getattr(backend, name)

        def call(argument: Any) -> Any:
            calls[name] += 1
            result = method(argument)
            handle = result if name == "upload" else argument
            if isinstance(handle, int | str):
                addresses[name][handle] += 1
            return result

        return call

    # Without a `free` of its own, a backend leaves its handles to Python.
    watched = ("upload", "free") if type(backend).free is not Backend.free else ()
    own = {name: vars(backend)[name] for name in watched if name in vars(backend)}
    before = memory()
    vars(backend).update({name: counted(name) for name in watched})
    try:
        run()
    finally:
        for name in watched:
            del vars(backend)[name]
        vars(backend).update(own)
    tensors, nbytes = (now - then for now, then in zip(memory(), before, strict=True))
    if tensors > 0 or nbytes > 0:
        return f"each call leaks {tensors} tensors and {nbytes} bytes."
    if calls["upload"] > calls["free"]:
        return f"each call leaks handles: it makes {calls['upload']} and frees {calls['free']}."
    # The counts can balance by chance where results are allocated without `upload`.
    if kept := addresses["upload"] - addresses["free"]:
        return f"each call leaks handles: {kept.total()} that it uploads are never freed."
    return None
