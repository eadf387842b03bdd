"""Which backends exist, starting them, and which one is current."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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

    factory: Callable[[], Backend] | None = None  # None: its entry point's
    kernels: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    device: Device | None = None
    starting: threading.RLock = field(default_factory=threading.RLock)

    def announce_change(self) -> None:
        # Nothing depends on a backend that has not started. Its package may be imported in the
        # middle of a first call, whose plan would otherwise be outdated at once.
        if self.device is not None:
            revision.advance()


_entries: dict[str, Entry] = {}
_default = os.environ.get("KERNELRY_BACKEND") or "cpu"


def register_backend(name: str, factory: Callable[[], Backend]) -> None:
    """Make `name` a backend. `factory` is called on first use.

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


def entry_of(name: str) -> Entry:
    if not isinstance(name, str) or (name not in _entries and name not in plugins.installed()):
        hint = "" if plugins.installed() else " Install kernelry with pip to get its own backends."
        raise BackendError(f"Unknown backend {name!r}. {choices(name, list_backends())}{hint}")
    plugins.import_plugin(name)
    return _entries.setdefault(name, Entry())


def device_of(name: str) -> Device:
    """The started backend of this name."""
    entry = _entries.get(name) if isinstance(name, str) else None
    if entry is not None and entry.device is not None:
        return entry.device
    entry = entry_of(name)
    check_environment()
    with entry.starting:
        if entry.device is None:
            entry.device = Device(name, _start(name, entry))
    return entry.device


def _start(name: str, entry: Entry) -> Backend:
    try:
        with plugins.setting_up(name):
            backend = (entry.factory or plugins.installed()[name].load())()
    except Exception as error:
        raise BackendError(f"Backend {name!r} cannot start: {error}") from error
    if not isinstance(backend, Backend):
        raise BackendError(
            f"Backend {name!r} cannot start: its factory returned {backend!r}. "
            "Return an instance of a kr.Backend subclass."
        )
    return backend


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
    """Choose the process's default backend; from a list, the first that works."""
    global _default
    _default = _first_working(name)
    revision.forget_routes()  # plans stay: they know their backend


@contextmanager
def use_backend(name: str | Sequence[str]) -> Iterator[None]:
    """Choose the backend inside a `with` block, for this thread or task only."""
    with changed(backend=_first_working(name)):
        yield


def get_backend() -> str:
    """The name of the current backend."""
    return current_scope().backend or _default


def current_device() -> Device:
    return device_of(get_backend())


def _reset_locks() -> None:
    for entry in _entries.values():
        entry.starting = threading.RLock()
        if entry.device is not None:
            entry.device.reset_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)
