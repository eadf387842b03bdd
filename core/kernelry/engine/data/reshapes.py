"""Reshaping on a backend that has no `Reshape` kernel.

Ops reshape their operands and results all the time, and a handle's layout is the backend's
secret. So the reshape waits. Mostly it is undone by the next op, or its result goes to the host
anyway. Only when a kernel on the same device needs the new shape is it a forwarded call.
"""

from collections.abc import Callable, Iterable

from typing_extensions import override

from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import Spec
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.device import Buffer, Device

# Runs the download that it is given, and accounts for it as a forwarded call.
Detour = Callable[[Callable[[], object]], None]


class PendingReshape(Storage):
    """Data that is on a device under another shape."""

    __slots__ = ("buffer", "detour", "stored")

    def __init__(self, spec: Spec[int], buffer: Buffer, stored: Spec[int], detour: Detour) -> None:
        super().__init__(spec, None)
        self.buffer, self.stored, self.detour = buffer, stored, detour
        self.copies[buffer.device, PendingReshape] = buffer

    @property
    @override
    def only_on_device(self) -> bool:
        return self.host is None

    @override
    def fetch(self) -> Array:
        return self.buffer.device.download(self.buffer.handle, self.stored).reshape(self.spec.shape)

    @override
    def stage(self, device: Device) -> None:
        if self.host is None and device is self.buffer.device:
            self.detour(self.read)
        self.read()


def reshaped(source: Storage, spec: Spec[int], device: Device, detour: Detour) -> Storage:
    """`source` under the shape of `spec`, with no transfer to or from `device`."""
    buffer = next(iter(source.copies.values())) if source.only_on_device else None
    if buffer is None or buffer.device is not device:
        return Storage(spec, source.read().reshape(spec.shape))
    stored = source.stored if isinstance(source, PendingReshape) else source.spec
    if stored == spec:
        return Storage.of_handle(spec, device, buffer.handle)
    return PendingReshape(spec, buffer, stored, detour)


def stage_reshapes(tensors: Iterable[Tensor], device: Device) -> None:
    """Called before a kernel is timed, since these transfers have records of their own."""
    for tensor in tensors:
        if isinstance(tensor._storage, PendingReshape) and tensor._storage.buffer.device is device:
            tensor._storage.stage(device)
