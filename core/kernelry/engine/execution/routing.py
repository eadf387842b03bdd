"""Routing: choosing how a call runs, from its shapes, dtypes and attributes alone.

The first route that works is taken. On a backend whose only kernel is BatchMatMul:

    BatchMatMul   native        its own kernel takes the call
    Conv2D        decomposed    a decomposition `needs` only BatchMatMul, which stays on the device
    Attention     decomposed    a layer gives way to its pieces if any of them stays on the device
    Exp           forwarded     a backend along `forward_to` has a kernel
    a user's op   decomposed    no backend has a kernel, but each piece runs somewhere

Before all of these comes the small route, which forwards a call whose arrays are on the host and
under `small_call_limit`, unless a user's override takes it. A decomposition is judged by running
it on tensors with no data, and routing the calls that it makes.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from typing_extensions import override

from kernelry.engine.data.dtypes import float64
from kernelry.engine.data.spec import Attrs, Inputs, Spec, each_input, map_inputs
from kernelry.engine.data.storage import Absent
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import BackendError, KernelNotFoundError, TraceError
from kernelry.engine.execution.device import Device
from kernelry.engine.execution.scope import changed, revision
from kernelry.engine.registry.backends import device_of
from kernelry.engine.registry.kernels import Call, Registration, kernels_for
from kernelry.engine.registry.ops import Decomposition, Op, op_named

# Ends decompositions that recurse forever on ever new shapes.
MAX_NESTING = 24
NO_FLOAT64 = "the device has no float64"


class Request:
    """A checked call without its data."""

    def __init__(
        self, name: str, inputs: Inputs, attrs: Attrs, outputs: tuple[Spec, ...] | None = None
    ) -> None:
        """`outputs` are for a call that has been checked before."""
        self.op = op_named(name)
        self.inputs = inputs
        self.attrs = attrs
        # Numbers, except while a free length is traced.
        self.outputs: tuple[Spec[Any], ...] = (
            self.op.output_specs(inputs, attrs) if outputs is None else outputs
        )

    @property
    def key(self) -> Hashable:
        return self.op.name, frozenset(self.inputs.items()), frozenset(self.attrs.items())

    @staticmethod
    def remembered(name: str, inputs: Inputs, attrs: Attrs) -> "Request":
        """For traced calls: layers repeat, and checks are slow."""
        key = (op_named(name), tuple(inputs.items()), tuple(attrs.items()))
        if key[0].run:
            return Request(name, inputs, attrs)
        return Request(name, inputs, attrs, _outputs(*key, repr(attrs)))

    @staticmethod
    def of_tensors(name: str, inputs: Inputs, attrs: Attrs) -> "Request":
        return Request(name, map_inputs(lambda tensor: tensor._storage.spec, inputs), attrs)

    @override
    def __str__(self) -> str:
        return f"{self.op.name}({', '.join(map(str, each_input(self.inputs)))})"


@lru_cache(maxsize=2048)
def _outputs(op: Op, inputs: tuple[Any, ...], attrs: tuple[Any, ...], _: str) -> tuple[Spec, ...]:
    """The attributes' text is part of the key, since 1, 1.0 and True are equal."""
    return op.output_specs(dict(inputs), dict(attrs))


@dataclass(frozen=True)
class Route:
    """Where a call ends up, and by which first hop."""

    hop: str
    reason: str
    device: Device
    action: Registration | Decomposition


def main_route(request: Request, device: Device, busy: frozenset[Hashable]) -> Route:
    """Native, decomposed, forwarded, or decomposed in any way. `busy` calls stay whole."""
    kernel, reason = _native(request, device)
    if kernel is not None:
        if kernel.replaceable and (parts := through_override(request, device, busy)):
            return Route("decomposed", "a user's kernel takes one of its pieces", device, parts)
        return Route("native", "", device, kernel)
    if request.op.run:
        return Route("decomposed", "its body runs as a plan", device, Decomposition(request.op.run))
    if request.op.traits.layer:
        parts = through_override(request, device, busy) or _most_native(request, device, busy)
    else:
        parts = _decomposition(request, device, busy, _stays)
    if parts is None and (onward := _onward(request, device, busy)):
        return replace(onward, hop="forwarded", reason=reason)
    parts = parts or _decomposition(request, device, busy, _runs_somewhere)
    if parts is None:
        raise KernelNotFoundError(
            f"{request} cannot run: {reason}, no backend that it forwards to has one that fits, "
            f"and no decomposition works. Add one with "
            f"kr.register_kernel({request.op.name!r}, backend={device.backend_name!r})."
        )
    return Route("decomposed", reason, device, parts)


def small_route(request: Request, device: Device, busy: frozenset[Hashable]) -> Route | None:
    """The shortcut for a call that is not worth the backend's overhead."""
    limit = device.backend.small_call_limit
    sizes = [spec.size for spec in (*each_input(request.inputs), *request.outputs)]
    if max(sizes, default=0) >= limit or _is_overridden(request, device):
        return None
    if request.op.traits.layer and reaches_override(request, device, busy):
        return None
    target = device.backend.forward_to
    onward = _onward(request, device, busy)
    if onward is None or target is None:
        return None
    onward = small_route(request, device_of(target), busy) or onward
    return replace(onward, hop="small", reason=f"every array has under {limit} elements")


@lru_cache(maxsize=512)
def _has_override(name: str, backend: str, token: object) -> bool:
    return any(kernel.overrides for kernel in kernels_for(name, backend))


def _is_overridden(request: Request, device: Device) -> bool:
    if not _has_override(request.op.name, device.name, revision.token):
        return False
    kernel, _ = _native(request, device)
    return kernel is not None and kernel.overrides


def reaches_override(
    request: Request, device: Device, busy: frozenset[Hashable] = frozenset()
) -> bool:
    """Whether a user's kernel takes the call, or a piece that it is decomposed into."""
    kernel, _ = _native(request, device)
    if kernel is not None and not kernel.replaceable:
        return kernel.overrides
    return through_override(request, device, busy) is not None


def may_reach_override(name: str, device: Device) -> bool:
    """A quick test by names alone."""
    return _may_reach_override(name, device.name, revision.token)


@lru_cache(maxsize=512)
def _may_reach_override(name: str, backend: str, token: object) -> bool:
    return any(_has_override(each, backend, token) for each in (name, *needs_of(name)))


def needs_of(name: str) -> list[str]:
    """The kernels that its decompositions need, and that theirs do in turn."""
    names = [name]
    for each in names:
        names += {n for parts in op_named(each).decompositions for n in parts.needs} - {*names}
    return names[1:]


def through_override(
    request: Request, device: Device, busy: frozenset[Hashable]
) -> Decomposition | None:
    """A decomposition that stays on the device, and needs a user's kernel there."""
    if request.key in busy or len(busy) >= MAX_NESTING:
        return None
    busy |= {request.key}
    if request.op.traits.layer:
        return _layer_through_override(request, device, busy)
    if not may_reach_override(request.op.name, device):
        return None
    for parts in request.op.decompositions:
        if any(may_reach_override(name, device) for name in parts.needs):
            pieces = [x for x in _pieces(request, device, parts) if x.op.name in parts.needs]
            stays = all(_stays(piece, device, busy, parts) for piece in pieces)
            if stays and any(reaches_override(piece, device, busy) for piece in pieces):
                return parts
    return None


def _layer_through_override(
    request: Request, device: Device, busy: frozenset[Hashable]
) -> Decomposition | None:
    """A layer's pieces were once calls of their own, so a user's kernel gets them anywhere."""
    chain = (device, *forward_chain(device))
    places = [place for place in chain if may_reach_override(request.op.name, place)]
    for parts in request.op.decompositions if places else ():
        for piece in _pieces(request, device, parts):
            if any(reaches_override(piece, place, busy) for place in places):
                return parts
    return None


def _most_native(
    request: Request, device: Device, busy: frozenset[Hashable]
) -> Decomposition | None:
    """Of a layer's decompositions with a piece on the device, the one with the fewest off it."""
    if request.key in busy or len(busy) >= MAX_NESTING:
        return None
    busy |= {request.key}
    leaving = {}
    for i, parts in enumerate(request.op.decompositions):
        if any(_reaches(name, device, set()) for name in parts.needs):
            pieces = [x for x in _pieces(request, device, parts) if x.op.name in parts.needs]
            stay = [_stays(piece, device, busy, parts) for piece in pieces]
            if any(stay):
                leaving[i] = stay.count(False)
    return request.op.decompositions[min(leaving, key=leaving.__getitem__)] if leaving else None


def native_kernel(request: Request, device: Device) -> Registration | None:
    return _native(request, device)[0]


def _native(request: Request, device: Device) -> tuple[Registration | None, str]:
    name = request.op.name
    call = Call(name, request.inputs, request.attrs, request.outputs, device.backend)
    specs = (*each_input(request.inputs), *request.outputs)
    too_wide = not device.backend.has_float64 and any(spec.dtype == float64 for spec in specs)
    reasons = []
    for kernel in kernels_for(name, device.name):
        if too_wide and not kernel.overrides:
            reasons.append(NO_FLOAT64)
            continue
        refusal = device.call(kernel.refusal, call)
        if refusal is None:
            return kernel, ""
        reasons.append(f"the {name} kernel of {device.name!r} {refusal}")
    return None, reasons[0] if reasons else f"{device.name!r} has no {name} kernel"


def forward_chain(device: Device) -> list[Device]:
    chain = [device]
    while (name := chain[-1].backend.forward_to) is not None:
        if (onward := device_of(name)) in chain:
            path = " -> ".join([*(earlier.name for earlier in chain), name])
            raise BackendError(f"Backends forward in a circle: {path}. Change one forward_to.")
        chain.append(onward)
    return chain[1:]


def _onward(request: Request, device: Device, busy: frozenset[Hashable]) -> Route | None:
    chain = forward_chain(device)
    if any(_native(request, later)[0] for later in chain):
        return main_route(request, chain[0], busy)
    return None


Test = Callable[[Request, Device, frozenset[Hashable], Decomposition], bool]


def _decomposition(
    request: Request, device: Device, busy: frozenset[Hashable], test: Test
) -> Decomposition | None:
    """The first decomposition whose pieces all pass `test`."""
    if request.key in busy or len(busy) >= MAX_NESTING:
        return None
    busy |= {request.key}
    for parts in request.op.decompositions:
        if test is _stays and not _may_stay(parts, device, set()):
            continue
        if all(test(piece, device, busy, parts) for piece in _pieces(request, device, parts)):
            return parts
    return None


def _stays(piece: Request, device: Device, busy: frozenset[Hashable], of: Decomposition) -> bool:
    if piece.op.name not in of.needs:
        return _runs_somewhere(piece, device, busy, of)
    if _native(piece, device)[0]:
        return True
    return not of.direct and _decomposition(piece, device, busy, _stays) is not None


def _runs_somewhere(
    piece: Request, device: Device, busy: frozenset[Hashable], of: Decomposition
) -> bool:
    if piece.op.run or any(_native(piece, x)[0] for x in (device, *forward_chain(device))):
        return True
    return _decomposition(piece, device, busy, _runs_somewhere) is not None


def _reaches(name: str, device: Device, seen: set[str]) -> bool:
    """A quick test by names alone: could `name` run on `device` without forwarding?"""
    if kernels_for(name, device.name):
        return True
    return name not in seen and any(
        _may_stay(parts, device, seen | {name}) for parts in op_named(name).decompositions
    )


def _may_stay(parts: Decomposition, device: Device, seen: set[str]) -> bool:
    if parts.direct:
        return all(kernels_for(need, device.name) for need in parts.needs)
    return not parts.last_resort and all(_reaches(need, device, seen) for need in parts.needs)


def _pieces(request: Request, device: Device, parts: Decomposition) -> list[Request]:
    """The calls that a decomposition makes, found by running it on tensors with no data.

    Names are not enough: a backend may refuse a fused call yet take it without its activation.
    """
    pieces: dict[Hashable, Request] = {}

    def blank(spec: Spec) -> Tensor:
        return Tensor(Absent(spec, TraceError, "has no data while a route is chosen."), device.name)

    def note(name: str, inputs: Inputs, attrs: Attrs) -> Any:
        piece = Request.of_tensors(name, inputs, attrs)
        pieces[piece.key] = piece
        results = tuple(map(blank, piece.outputs))
        return results[0] if len(results) == 1 else results

    try:
        with changed(interceptors=(note,)):
            parts.fn(map_inputs(blank, request.inputs), request.attrs)
    except TraceError:
        pass  # it reads data, so judge it by the calls that it made before
    return list(pieces.values())
