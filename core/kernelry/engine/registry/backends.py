"""Which backends exist, starting their devices, and which one is current.

    "gpu", "gpu:0"    factory()           reported as "gpu"
    "gpu:1"           factory(index=1)

Each device is an instance of its own, and all share the kernels of one `Entry`.
"""

import inspect
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from kernelry.engine.errors import BackendError, choices
from kernelry.engine.execution.device import Device
from kernelry.engine.execution.scope import changed, current_scope, revision
from kernelry.engine.flags import check_environment
from kernelry.engine.registry import plugins
from kernelry.engine.registry.backend import Backend


@dataclass
class Entry:
    """All that is registered under a backend's name."""

    factory: Callable[..., Backend] | None = None  # None: its entry point's
    kernels: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    devices: dict[int, Device] = field(default_factory=dict)  # those that have started
    starting: threading.RLock = field(default_factory=threading.RLock)

    def announce_change(self) -> None:
        # Nothing depends on a backend that has not started. Its package may be imported in the
        # middle of a first call, whose plan would otherwise be outdated at once.
        if self.devices:
            revision.advance()


_entries: dict[str, Entry] = {}
_INDEX = re.compile("0|[1-9][0-9]{0,8}")
_REQUESTED = os.environ.get("KERNELRY_BACKEND") or "cpu"
# What "NAME:0" means depends on the backends that are yet to be registered.
_default = None if _REQUESTED.endswith(":0") else _REQUESTED


def register_backend(name: str, factory: Callable[[], Backend]) -> None:
    """Make `name` a backend. `factory` is called on first use.

    If it has a parameter `index`, "name:1" calls it with `index=1` for a further device.
    Registering a name again starts it afresh, with no kernels.
    """
    if not isinstance(name, str) or not name or not callable(factory):
        raise BackendError(
            f"register_backend: got {name!r} and {factory!r}. Pass a name, then a Backend "
            "subclass or a function that returns an instance of one."
        )
    installed = name in plugins.installed()
    if installed and not (plugins.is_setting_up(name) or plugins.comes_from_package(name, factory)):
        raise BackendError(
            f"register_backend: {name!r} belongs to an installed package. Choose another name, "
            "or replace single kernels with register_kernel(..., override=True)."
        )
    if hidden := _entries.get(name.rpartition(":")[0]):
        hidden.announce_change()  # until now, the name may have meant one of its devices
    earlier = _entries.setdefault(name, Entry())
    if installed:
        earlier.factory = factory
    else:
        _entries[name] = Entry(factory)
    earlier.announce_change()


def list_backends() -> list[str]:
    """The names of all backends, working or not."""
    return sorted({*plugins.installed(), *_entries})


def entries() -> list[Entry]:
    return list(_entries.values())


def registered_backends() -> set[str]:
    """The names given to `register_backend`, as opposed to those known by an entry point alone."""
    return {name for name, entry in _entries.items() if entry.factory is not None}


def _is_registered(name: str) -> bool:
    return name in _entries or name in plugins.installed()


def split_name(name: str) -> tuple[str, int]:
    """The backend and the index that `name` selects. A registered name is never taken apart."""
    if isinstance(name, str):
        if _is_registered(name):
            return name, 0
        backend, _, index = name.rpartition(":")
        if _is_registered(backend):
            if _INDEX.fullmatch(index):
                return backend, int(index)
            raise BackendError(
                f"Backend {name!r}: {index!r} is not the index of a device. "
                f"Write {backend!r}, or as in '{backend}:1'."
            )
    hint = "" if plugins.installed() else " Install kernelry with pip to get its own backends."
    raise BackendError(f"Unknown backend {name!r}. {choices(name, list_backends())}{hint}")


def names_a_backend(name: Any) -> bool:
    """Whether it is a backend's name, with or without an index. Nothing is started."""
    return isinstance(name, str) and any(map(_is_registered, (name, name.rpartition(":")[0])))


def _joined(backend: str, index: int) -> str:
    return f"{backend}:{index}" if index else backend


def entry_of(name: str) -> Entry:
    backend, _ = split_name(name)
    plugins.import_plugin(backend)
    return _entries.setdefault(backend, Entry())


def device_of(name: str) -> Device:
    """The started device of this name."""
    entry = _entries.get(name) if isinstance(name, str) else None
    if entry is not None and 0 in entry.devices:
        return entry.devices[0]
    backend, index = split_name(name)
    entry = _entries.get(backend)
    if entry is None or index not in entry.devices:
        entry = entry_of(backend)
        check_environment()
        with entry.starting:
            if index not in entry.devices:
                entry.devices[index] = _start_other(backend, index) if index else _start(backend, 0)
    return entry.devices[index]


def devices_of(backend: str) -> dict[str, str | None]:
    """What the backend calls each device, by the name that selects it. The first is started."""
    listed = _listed(device_of(backend))
    if len(listed) > 1 and not _takes_index(backend):
        listed = ()  # there is no telling which of them its factory takes
    named = {_joined(backend, index): text for index, text in enumerate(listed or [None])}
    return {name: text for name, text in named.items() if split_name(name)[0] == backend}


def _listed(device: Device) -> Sequence[str]:
    # A subclass that is older than `list_devices` may have anything under that name.
    with suppress(Exception):
        listed = device.call(device.backend.list_devices)
        is_sequence = isinstance(listed, Sequence) and not isinstance(listed, str)
        if is_sequence and all(isinstance(text, str) for text in listed):
            return listed
    return ()


def class_of(name: str) -> type[Backend] | None:
    """The backend's class, where that is known without starting it."""
    backend, index = split_name(name)
    with _starting(backend, index):
        factory = _factory(backend)
    return factory if isinstance(factory, type) and issubclass(factory, Backend) else None


def _factory(backend: str) -> Callable[..., Backend]:
    return entry_of(backend).factory or plugins.installed()[backend].load()


@contextmanager
def _starting(backend: str, index: int) -> Iterator[None]:
    """Around a backend's own code, which even loading its entry point may run."""
    try:
        with plugins.setting_up(backend):
            yield
    except Exception as error:
        raise BackendError(f"Backend {_joined(backend, index)!r} cannot start: {error}") from error


def _takes_index(backend: str) -> bool:
    with _starting(backend, 0), suppress(ValueError):  # a built-in may have no signature
        return "index" in inspect.signature(_factory(backend)).parameters
    return False


def _start(backend: str, index: int) -> Device:
    name = _joined(backend, index)
    with _starting(backend, index):
        instance = _factory(backend)(index=index) if index else _factory(backend)()
    if not isinstance(instance, Backend):
        raise BackendError(
            f"Backend {name!r} cannot start: its factory returned {instance!r}. "
            "Return an instance of a kr.Backend subclass."
        )
    return Device(name, instance, backend)


def _start_other(backend: str, index: int) -> Device:
    """Device 0 may be busy or broken, so it is started only to explain a failure."""
    if not _takes_index(backend):
        raise BackendError(
            f"There is no device '{backend}:{index}': {backend!r} has one device, since its "
            f"factory has no parameter `index`. Use {backend!r}."
        )
    try:
        device = _start(backend, index)
    except BackendError:
        listed: Sequence[str] = ()
        with suppress(BackendError):
            listed = _listed(device_of(backend))
        _check_index(backend, index, listed)
        raise
    _check_index(backend, index, _listed(device))
    return device


def _check_index(backend: str, index: int, listed: Sequence[str]) -> None:
    """Where no devices are listed, the factory alone judges the index."""
    if listed and index >= len(listed):
        valid = ", ".join(f"{_joined(backend, i)} ({text})" for i, text in enumerate(listed))
        raise BackendError(f"There is no device '{backend}:{index}'. Valid choices: {valid}.")


def _first_working(names: str | Sequence[str]) -> str:
    if not isinstance(names, list | tuple):
        return device_of(names).name  # type: ignore[arg-type]
    failures = []
    for name in names:
        try:
            return device_of(name).name
        except BackendError as error:
            failures.append(f" {error}")
    raise BackendError(f"None of the backends {list(names)} works.{''.join(failures)}")


def set_backend(name: str | Sequence[str]) -> None:
    """Choose the process's default backend or device ("gpu:1"); from a list, the first to work."""
    global _default
    _default = _first_working(name)
    revision.forget_routes()  # plans stay: they know their backend


@contextmanager
def use_backend(name: str | Sequence[str]) -> Iterator[None]:
    """Choose the backend inside a `with` block, for this thread or task only."""
    with changed(backend=_first_working(name)):
        yield


def get_backend() -> str:
    """The name of the current backend, with its device's index unless that is 0."""
    return current_scope().backend or _default or _requested_first_device()


def _requested_first_device() -> str:
    return split_name(_REQUESTED)[0] if names_a_backend(_REQUESTED) else _REQUESTED


def current_device() -> Device:
    return device_of(get_backend())


def _reset_locks() -> None:
    for entry in _entries.values():
        entry.starting = threading.RLock()
        for device in entry.devices.values():
            device.reset_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)
