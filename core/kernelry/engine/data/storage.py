"""A tensor's data, which never changes while anything can see it, and every copy of it."""

from collections.abc import Callable, Hashable
from typing import Any
from weakref import ref

from typing_extensions import override

from kernelry.engine.data.dims import Numbers
from kernelry.engine.data.dtypes import Array, DType
from kernelry.engine.data.spec import Shape, Spec
from kernelry.engine.errors import KernelryError
from kernelry.engine.execution.device import Buffer, Device

# Weak references with a built-in callback: the cheapest way to know what is alive.
live: "set[ref[Storage]]" = set()
_forget = live.discard
_PLAIN = object()


class Storage:
    """Freed, with its copies, when the last tensor or graph that refers to it lets go."""

    __slots__ = ("__weakref__", "aliases", "copies", "host", "spec")

    def __init__(self, spec: Spec, host: Array | None) -> None:
        # Numbers, except in the storages that stand in for data during a trace.
        self.spec: Spec[Any] = spec
        self.host = host
        self.copies: dict[tuple[Device, Hashable], Buffer] = {}
        self.aliases: dict[Shape, Alias] | None = None
        live.add(ref(self, _forget))

    @staticmethod
    def of_handle(spec: Spec[int], device: Device, handle: Any) -> "Storage":
        storage = Storage(spec, None)
        storage.copies[device, _PLAIN] = device.adopt(handle, spec.nbytes)
        return storage

    def read(self) -> Array:
        """The host copy, which is made and kept if there is none."""
        if (host := self.host) is None:
            host = self.host = self.fetch()
        return host

    def items(self) -> list[Any]:
        """The elements as Python numbers, for code that can take Dims in their place."""
        return self.read().ravel().tolist()

    def release(self) -> None:
        """Let go of the host copy, if there is another way to get it."""

    def peek(self) -> Array:
        """The data, for a reader that makes its own copy. Subclasses need not keep it."""
        return self.read()

    def fetch(self) -> Array:
        # With no host copy, the first buffer is the one that the kernel wrote.
        original = next(iter(self.copies.values()))
        return original.device.download(original.handle, self.spec)

    @property
    def only_on_device(self) -> bool:
        return self.host is None and type(self) is Storage

    def is_on(self, device: Device) -> bool:
        return (device, _PLAIN) in self.copies

    def alias(self, shape: Shape) -> "Storage":
        """The host copy under another shape, remembered so that its own copies are made once."""
        if (aliases := self.aliases) is None:
            aliases = self.aliases = {}
        if shape not in aliases:
            aliases[shape] = Alias(Spec(shape, self.spec.dtype), self.read().reshape(shape))
        return aliases[shape]

    def stage(self, device: Device) -> None:
        """Download what `device` lacks before entering it, so no thread holds two locks."""
        if self.only_on_device and not self.is_on(device):
            self.read()

    def handle_on(self, device: Device) -> Any:
        if device.host_memory:
            return self.read()
        return self.cached(device, _PLAIN, lambda: device.upload(self.peek()))

    def cached(self, device: Device, key: Hashable, make: Callable[[], Any]) -> Any:
        buffer = self.copies.get((device, key))
        if buffer is None:
            self.stage(device)
            buffer = device.call(self._make_copy, device, key, make)
        return buffer.handle

    def _make_copy(self, device: Device, key: Hashable, make: Callable[[], Any]) -> Buffer:
        with device.lock:
            if (device, key) not in self.copies:
                self.copies[device, key] = device.adopt(make(), self.spec.nbytes)
                self.release()
            return self.copies[device, key]


class Alias(Storage):
    """Counts as a copy of its source, not as a tensor."""

    __slots__ = ()


class Lent(Storage):
    """A caller's NumPy array, for the length of one op."""

    __slots__ = ()

    @override
    def alias(self, shape: Shape) -> Storage:
        return Lent(Spec(shape, self.spec.dtype), self.read().reshape(shape))


class Absent(Storage):
    """Stands where there is no data: in a disposed tensor, or one that is being traced."""

    __slots__ = ("error", "message")

    def __init__(self, spec: Spec, error: type[KernelryError], message: str) -> None:
        self.spec, self.host, self.copies, self.aliases = spec, None, {}, None
        self.error, self.message = error, message

    @override
    def fetch(self) -> Array:
        raise self.error(f"This {self.spec} tensor {self.message}")

    @override
    def stage(self, device: Device) -> None:
        self.fetch()


class Operand:
    """An input as its kernel sees it."""

    __slots__ = ("_device", "_storage")

    def __init__(self, storage: Storage, device: Device) -> None:
        if storage.host is None:
            storage.stage(device)
        self._storage = storage
        self._device = device

    @property
    def data(self) -> Any:
        """The backend's handle, uploaded on first access."""
        return self._storage.handle_on(self._device)

    @property
    def shape(self) -> Numbers:
        """The length of each axis."""
        return self._storage.spec.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements, as a NumPy dtype."""
        return self._storage.spec.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._storage.spec.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._storage.spec.size

    @property
    def is_temporary(self) -> bool:
        """Whether no later call can see this tensor, so that `cached` would gain nothing."""
        return type(self._storage) is Lent

    def numpy(self) -> Array:
        """The data as a read-only array, with no upload."""
        return self._storage.peek()

    def cached(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """The handle that `make` returns: made once for each key, freed with the tensor."""
        return self._storage.cached(self._device, key, make)
