"""The settings of the running thread or task, and the revision of those shared by all."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from kernelry.engine.data.spec import Attrs, Inputs

# Stands in for a kernel call. Ops that it calls reach only the interceptors pushed before it.
# If it has a set `watched`, those storages are being differentiated.
Interceptor: TypeAlias = Callable[[str, Inputs, Attrs], Any]


@dataclass(slots=True)
class Scope:
    """Never changed once made: `changed` installs a copy."""

    backend: str | None = None
    flags: tuple[tuple[str, Any], ...] = ()
    interceptors: tuple[Interceptor, ...] = ()
    recorders: tuple[Callable[[Any], None], ...] = ()
    # The calls being decomposed, which their own pieces must not decompose again.
    decomposing: frozenset[Hashable] = frozenset()
    # The route and reason by which the call being decomposed left its backend, if it did.
    first_hop: tuple[str, str] | None = None
    # All of the above that a route depends on.
    key: Hashable = field(init=False)
    # This scope without its innermost interceptor, once that has been needed.
    outer: "Scope | None" = field(default=None, init=False)

    def __post_init__(self) -> None:
        parts = (self.backend, self.flags, self.decomposing, self.first_hop, bool(self.recorders))
        self.key = parts if any(parts) else None


_scope = ContextVar("kernelry_scope", default=Scope())  # noqa: B039 - a Scope never changes
current_scope = _scope.get


@contextmanager
def changed(**fields: Any) -> Iterator[None]:
    # The change itself is inside the `try`, so that Ctrl-C cannot leave it in force.
    token = _scope.set(_scope.get())
    try:
        _scope.set(replace(_scope.get(), **fields))
        yield
    finally:
        _scope.reset(token)


def intercept(interceptor: Interceptor) -> AbstractContextManager[None]:
    """Send kernel calls to `interceptor` first."""
    return changed(interceptors=(*current_scope().interceptors, interceptor))


def call_interceptor(name: str, inputs: Inputs, attrs: Attrs) -> Any:
    """Hand a call to the innermost one, in the scope without it. Tracing does so for every op."""
    scope = _scope.get()
    if scope.outer is None:
        scope.outer = replace(scope, interceptors=scope.interceptors[:-1])
    token = _scope.set(scope.outer)
    try:
        return scope.interceptors[-1](name, inputs, attrs)
    finally:
        _scope.reset(token)


class Revision:
    """Advances when a change to the registry or to a flag can outdate routes and plans."""

    def __init__(self) -> None:
        self.advance()

    def advance(self) -> None:
        self.token = object()
        self.forget_routes()

    def forget_routes(self) -> None:
        # A new dict, so that a route still being resolved lands in the discarded one.
        self.routes: dict[Hashable, Any] = {}


revision = Revision()
