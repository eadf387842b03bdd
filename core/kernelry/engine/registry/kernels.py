"""Kernels: how one backend computes one op."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from kernelry.engine.data.dtypes import ALL, DType, as_dtype
from kernelry.engine.data.spec import Attrs, Inputs, Spec, each_input
from kernelry.engine.errors import ArgumentError, KernelNotFoundError, choices
from kernelry.engine.registry import plugins
from kernelry.engine.registry.backends import entries, entry_of, split_name
from kernelry.engine.registry.names import built_in_name
from kernelry.engine.registry.ops import Op, Samples, on_redeclaration, op_named
from kernelry.engine.registry.traits import Traits


@dataclass(slots=True)
class Call:
    """The one argument of a kernel, and of its `supports`, whose inputs have no data."""

    name: str
    inputs: Inputs
    attrs: Attrs
    outputs: tuple[Spec[int], ...]
    backend: Any

    @property
    def traits(self) -> Traits:
        """What its op has declared of itself, such as which inputs are weights."""
        return op_named(self.name).traits

    @property
    def all_inputs(self) -> tuple[Any, ...]:
        """In the op's order, with None for each that is absent."""
        return tuple(self.inputs.get(name.rstrip("?*")) for name in op_named(self.name).inputs)


Function = TypeVar("Function", bound=Callable[[Call], Any])


@dataclass(frozen=True)
class Registration:
    """A kernel's function, with what `register_kernel` was told of it."""

    function: Callable[[Call], Any]
    dtypes: frozenset[DType]
    supports: Callable[[Call], bool] | None
    # A user put it here, so neither the small route nor a compiled plan may go around it.
    overrides: bool
    samples: Samples | None = None
    replaceable: bool = False
    # Its op has been declared again since, so the next registration takes its place.
    is_stale: bool = False
    # If there are any, only these inputs are judged, and `dtypes` is their union.
    by_input: tuple[tuple[str, frozenset[DType]], ...] = ()

    def refused_dtype(self, inputs: Inputs, outputs: tuple[Spec, ...]) -> DType | None:
        if self.by_input:
            named = (
                (taken, {name: inputs[name]}) for name, taken in self.by_input if name in inputs
            )
            found = (
                x.dtype for taken, own in named for x in each_input(own) if x.dtype not in taken
            )
            return next(found, None)
        given = [spec.dtype for spec in [*each_input(inputs)] or outputs]
        # Beside floating-point data, integers and booleans are indices and conditions.
        data = [dtype for dtype in given if dtype.kind in "fc"] or given
        return next((dtype for dtype in data if dtype not in self.dtypes), None)

    def refusal(self, call: Call) -> str | None:
        """Why this kernel does not take the call, if it does not."""
        if (dtype := self.refused_dtype(call.inputs, call.outputs)) is not None:
            return f"does not take {dtype}"
        if self.supports is not None and not self.supports(call):
            return "does not support these shapes or attributes"
        return None


def register_kernel(
    name: str,
    backend: str,
    dtypes: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
    supports: Callable[[Call], bool] | None = None,
    override: bool = False,
    samples: Samples | None = None,
    replaceable: bool = False,
) -> Callable[[Function], Function]:
    """Decorate `function(call)`, which returns a handle or a tuple of them, as a kernel.

    It gets the calls whose dtype is in `dtypes` and that `supports(call)` accepts. `dtypes`
    may be a dict by input name, which leaves the other inputs free. With
    `override` it goes before earlier registrations, which keep the calls that it declines.
    `samples(rng)` yields more `(inputs, attrs)` to check it on, if it declines the op's own.
    A `replaceable` kernel collides with no other, and goes behind those that are not.
    It serves all of the backend's devices, even if `backend` has an index.
    """
    # A program that declares a built-in name for itself is older than `replaceable`.
    name = op_named((replaceable and built_in_name(name)) or name).name
    if samples is not None and not callable(samples):
        raise ArgumentError(
            f"register_kernel: samples of {name} is a {type(samples).__name__}. "
            "Pass a function of a random generator, as in lambda rng: [(inputs, attrs)]."
        )
    backend, _ = split_name(backend)
    entry = entry_of(backend)
    installed = backend in plugins.installed()
    foreign = installed and not plugins.is_setting_up(backend)
    by_input = _dtypes_by_input(op_named(name), dtypes)
    taken = frozenset[DType]().union(*by_input.values()) if by_input else _dtype_set(name, dtypes)

    def overlaps(other: Registration) -> bool:
        shared = (taken & by_input[key] for key, taken in other.by_input if key in by_input)
        return bool(other.dtypes & taken) and all(shared)

    def register(function: Function) -> Function:
        known = entry.kernels.get(name, ())
        earlier = [k for k in known if override or not (k.is_stale and overlaps(k))]
        rivals = [] if override or replaceable else [*filter(overlaps, earlier)]
        if not all(kernel.replaceable for kernel in rivals):
            raise ArgumentError(
                f"register_kernel: {name} is already registered on {backend!r}. "
                "Pass override=True to go before it, or call kr.unregister_kernel first."
            )
        # Where no package owns the backend, a user's kernel is known only by what it replaces.
        overrides = override or foreign or (bool(rivals) and not installed)
        kernel = Registration(
            function,
            taken,
            supports,
            overrides,
            samples,
            replaceable and not override,
            by_input=tuple(by_input.items()),
        )
        entry.kernels[name] = tuple(sorted((kernel, *earlier), key=lambda k: k.replaceable))
        entry.announce_change()
        return function

    return register


def _dtype_set(name: str, dtypes: Any) -> frozenset[DType]:
    listed = ALL if dtypes is None else dtypes if isinstance(dtypes, Iterable) else [dtypes]
    return frozenset(as_dtype(name, x) for x in ([listed] if isinstance(listed, str) else listed))


def has_levels(name: str) -> bool:
    """A quantized product's dtype is that of its levels, and not of its multiplier."""
    traits = op_named(name).traits
    return traits.kind == "product" and "quantizes" in traits.properties


def _dtypes_by_input(op: Op, dtypes: Any) -> dict[str, frozenset[DType]]:
    names = [name.rstrip("?*") for name in op.inputs]
    if not isinstance(dtypes, Mapping) or not all(isinstance(key, str) for key in dtypes):
        return dict.fromkeys(names[:2], _dtype_set(op.name, dtypes)) if has_levels(op.name) else {}
    for key in dtypes.keys() - names:
        raise ArgumentError(
            f"register_kernel: {op.name} has no input {key!r}. {choices(key, names)}"
        )
    return {key: _dtype_set(op.name, given) for key, given in dtypes.items()}


def _outdate_kernels(earlier: Op, op: Op) -> None:
    """A notebook's cell may declare an op again with its kernels, or without them."""
    fits = (earlier.inputs, earlier.attrs.keys()) == (op.inputs, op.attrs.keys())
    for entry in entries():
        if kernels := entry.kernels.pop(op.name, None):
            entry.kernels[op.name] = tuple(replace(k, is_stale=True) for k in kernels if fits)


on_redeclaration.append(_outdate_kernels)


def unregister_kernel(name: str, backend: str) -> None:
    """Undo the latest registration of `name` on `backend`."""
    kernels = entry_of(backend).kernels
    if not kernels.get(name):
        raise KernelNotFoundError(
            f"unregister_kernel: {backend!r} has no kernel {name!r}. "
            f"{choices(name, list_kernels(backend))}"
        )
    latest, *rest = kernels[name]
    # What the backend has added behind its own kernel since a release goes with that kernel.
    goes_too = not (latest.overrides or latest.replaceable) and all(k.replaceable for k in rest)
    kernels[name] = () if goes_too else tuple(rest)
    entry_of(backend).announce_change()


@contextmanager
def newest_set_aside(name: str, backend: str, count: int) -> Iterator[None]:
    """Lets the conformance suite reach a registration that later ones hide from its samples."""
    entry = entry_of(backend)
    aside, entry.kernels[name] = entry.kernels[name][:count], entry.kernels[name][count:]
    entry.announce_change()
    try:
        yield
    finally:
        entry.kernels[name] = (*aside, *entry.kernels[name])
        entry.announce_change()


def list_kernels(backend: str) -> list[str]:
    """The names of the kernels registered on `backend`."""
    return sorted({str(name) for name, kernels in entry_of(backend).kernels.items() if kernels})


def kernels_for(name: str, backend: str) -> tuple[Registration, ...]:
    """In the order in which they are tried: newest first, but replaceable ones last."""
    return entry_of(backend).kernels.get(name, ())
