"""Dispatch: running one kernel call, through the interceptors or along its cached route.

    dispatch("Add", {"a": x, "b": y}, {})               # both float32[16], on cpu
    key = ("Add", scope.key, "a", x_spec, "b", y_spec)
    routes[key] = _resolve(request)                     # the first time only
    return routes[key](inputs, attrs)

The first call with a key checks it against the op's shape rule, asks `routing` where it runs,
and keeps a runner: here one that calls NumPy's `add`, by the small route. Later calls cost one
lookup. The cache is emptied when a kernel or a flag changes.

While `jit` traces or `grad` records, an interceptor gets the call first. A trace makes a node of
it. A tape notes it and dispatches it again, to the interceptors below.
"""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.reshapes import reshaped, stage_reshapes
from kernelry.engine.data.spec import Attrs, Inputs, each_input, map_inputs
from kernelry.engine.data.storage import Operand, Storage
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import Declined, KernelNotFoundError, ShapeError
from kernelry.engine.execution.device import Device
from kernelry.engine.execution.profile import Record, Stopwatch, report
from kernelry.engine.execution.results import adopt_results, check_numerics
from kernelry.engine.execution.routing import NO_FLOAT64, Request, Route, main_route, small_route
from kernelry.engine.execution.scope import call_interceptor, changed, current_scope, revision
from kernelry.engine.flags import flags
from kernelry.engine.registry.array_kernel import QUIET, ArrayKernel
from kernelry.engine.registry.backends import current_device, device_of
from kernelry.engine.registry.kernels import Call, Registration, kernels_for
from kernelry.engine.registry.ops import Decomposition, op_named

Runner: TypeAlias = Callable[[Inputs, Attrs], Tensor]
_MAX_ROUTES = 4096
_quiet = QUIET.copy
_NO_ATTRS: Attrs = {}


def run_kernel(name: str, inputs: Inputs, attrs: Attrs | None = None) -> Any:
    """Run kernel `name` on the current backend. Returns a Tensor, or a tuple of several."""
    op = op_named(name)
    tensors = op.bind_inputs(inputs, partial(as_tensor, name))
    # Checked each time, since the cache of routes cannot tell a stride of 2.0 from one of 2.
    request = Request.of_tensors(name, tensors, op.bind_attrs({} if attrs is None else attrs))
    return dispatch(op.name, tensors, request.attrs)


def dispatch(name: str, inputs: Inputs, attrs: Attrs) -> Tensor:
    """`run_kernel` for ops, which pass tensors in the declared order and every attribute.

    The annotation is the usual case: several outputs come as a tuple (see `as_tuple`).
    """
    scope = current_scope()
    if scope.interceptors:
        result: Tensor = call_interceptor(name, inputs, attrs)
        return result
    key: tuple[Any, ...] = (name, scope.key)
    for input_name, given in inputs.items():
        if type(given) is tuple:
            key += (input_name, tuple([tensor._storage.spec for tensor in given]))
        else:
            key += (input_name, given._storage.spec)
    if attrs:
        # 1, 1.0 and True are equal, but a user's op may give each another dtype.
        key += (*attrs.items(), *map(type, attrs.values()))
    routes = revision.routes
    runner: Runner | None = routes.get(key)
    if runner is None:
        if len(routes) >= _MAX_ROUTES:
            routes.clear()
        runner = _resolve(request := Request.of_tensors(name, inputs, attrs))
        if request.op.run is None:
            routes[key] = runner
    try:
        return runner(inputs, attrs)
    except Declined:
        return _rerouted(name, inputs, attrs)


def _rerouted(name: str, inputs: Inputs, attrs: Attrs) -> Tensor:
    revision.advance()
    return _resolve(Request.of_tensors(name, inputs, attrs))(inputs, attrs)


def dispatch_binary(name: str, a: Tensor, b: Tensor) -> Tensor:
    """`dispatch` for inputs `a` and `b`, with a short way to a ufunc: arithmetic is called most.

    It is paid for by `kr.add` in benchmarks/eager.py.
    """
    scope, x, y = current_scope(), a._storage, b._storage
    if not scope.interceptors and x.host is not None and y.host is not None:
        routes, key = revision.routes, (name, scope.key, x.spec, y.spec)
        if (found := routes.get(key)) is None:
            found = routes[key] = _ufunc_for(name, a, b)
        if found:
            ufunc, spec, owner = found
            result = _quiet().run(ufunc, x.host, y.host)
            result.setflags(False)  # by keyword it takes twice as long
            return Tensor(Storage(spec, result), owner)
    return dispatch(name, {"a": a, "b": b}, _NO_ATTRS)


def _ufunc_for(name: str, a: Tensor, b: Tensor) -> tuple[Any, ...]:
    """With its result's spec and backend, if that is all that the call comes to. Else empty."""
    if len(revision.routes) >= _MAX_ROUTES:
        revision.routes.clear()
    request = Request.of_tensors(name, {"a": a, "b": b}, _NO_ATTRS)
    ufunc, (spec,) = getattr(_resolve(request), "function", None), request.outputs
    if not isinstance(ufunc, np.ufunc) or not spec.shape:
        return ()
    is_right = ufunc.resolve_dtypes((a.dtype, b.dtype, None))[2] == spec.dtype
    return (ufunc, spec, current_device().name) if is_right else ()


def _resolve(request: Request) -> Runner:
    scope, device = current_scope(), current_device()
    route = main_route(request, device, scope.decomposing)
    if request.op.run and route.hop == "decomposed":
        return request.op.run
    main = _runner(request, route, device.name)
    leaves = route.hop == "forwarded" and not _relies_on_forwarding(device)
    if leaves and request.op.name == "Reshape" and not kernels_for("Reshape", device.name):
        return partial(_run_pending_reshape, request, route, device)
    if leaves and scope.first_hop is None and flags.fallback != "allow":
        main = partial(_complain, request, route, main)
    elif leaves and route.reason == NO_FLOAT64:
        main = partial(_after_mention, request, route, device, main)
    small = small_route(request, device, scope.decomposing) if flags.small_route else None
    if small is None:
        return main
    shortcut = _runner(request, small, device.name)
    # With the same kernel at the end of both routes, a second try would only fail again.
    retry = None if flags.strict or small.action is route.action else main
    if retry is None and device.host_memory:
        return shortcut
    return _ShortcutRunner(request, shortcut, main, retry)


def _relies_on_forwarding(device: Device) -> bool:
    """True of `cpu`: it shares its memory with the last backend, so forwarding is no detour."""
    target = device.backend.forward_to
    if target is None or not device.host_memory:
        return False
    return device_of(target).host_memory and device_of(target).backend.forward_to is None


class _ShortcutRunner:
    """Takes the small route if the inputs are on the host."""

    def __init__(self, request: Request, shortcut: Runner, main: Runner, retry: Runner | None):
        self._request, self._shortcut, self._main, self._retry = request, shortcut, main, retry
        self._broken = False

    def __call__(self, inputs: Inputs, attrs: Attrs) -> Any:
        if self._broken or any(t._storage.only_on_device for t in each_input(inputs)):
            return self._main(inputs, attrs)
        try:
            return self._shortcut(inputs, attrs)
        except Exception as error:
            if self._retry is None:
                raise
            failure = f"{type(error).__name__}: {error}"
        result = self._retry(inputs, attrs)
        self._broken = True
        message = f"{self._request} failed on the small route ({failure}), so it ran natively."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return result


def _complain(request: Request, route: Route, run: Runner, inputs: Inputs, attrs: Attrs) -> Any:
    _object_to_forwarding(request, route)
    return run(inputs, attrs)


def _object_to_forwarding(request: Request, route: Route) -> None:
    message = f"{request} is forwarded to {route.device.name!r}, because {route.reason}."
    if flags.fallback == "error":
        raise KernelNotFoundError(f"{message} Register a kernel for it, or set fallback='allow'.")
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def _run_pending_reshape(
    request: Request, route: Route, device: Device, inputs: Inputs, attrs: Attrs
) -> Tensor:
    def detour(download: Callable[[], object]) -> None:
        if flags.fallback != "allow":
            _object_to_forwarding(request, route)
        stopwatch = Stopwatch(device)
        download()
        report(Record("Reshape", route.device.name, route.hop, route.reason, *stopwatch.stop()))

    return Tensor(reshaped(inputs["x"]._storage, request.outputs[0], device, detour), device.name)


def _after_mention(
    request: Request, route: Route, device: Device, run: Runner, inputs: Inputs, attrs: Attrs
) -> Any:
    mention_float64(request, route, device)
    return run(inputs, attrs)


def mention_float64(request: Request, route: Route, device: Device) -> None:
    if route.reason == NO_FLOAT64 and not device.warned_of_float64:
        device.warned_of_float64 = True
        message = (
            f"{request} is forwarded from {device.name!r} to {route.device.name!r}, because "
            f"{route.reason}. NumPy makes float64 by default: convert with astype('float32'). "
            "This is said only once."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _runner(request: Request, route: Route, owner: str) -> Runner:
    """What carries out `route`. Results belong to backend `owner`, wherever they were made."""
    if isinstance(route.action, Decomposition):
        return partial(_run_decomposition, request, route, route.action, owner)
    run = partial(_run_native, request, route, route.action, owner)
    if current_scope().recorders or flags.check_numerics:
        return partial(_run_observed, request, route, run)
    function, device = route.action.function, route.device
    simple = len(request.outputs) == 1 and device.host_memory
    if isinstance(function, ArrayKernel) and simple and not (function.by_name or device.serial):
        return _array_runner(request, route, function, owner)
    return run


def _run_native(
    request: Request, route: Route, kernel: Registration, owner: str, inputs: Inputs, attrs: Attrs
) -> Any:
    device = route.device
    operands = map_inputs(lambda tensor: Operand(tensor._storage, device), inputs)
    call = Call(request.op.name, operands, attrs, request.outputs, device.backend)
    storages = device.call(_call_kernel, kernel, call, device)
    if len(storages) == 1:
        return Tensor(storages[0], owner)
    return tuple([Tensor(storage, owner) for storage in storages])


def _call_kernel(kernel: Registration, call: Call, device: Device) -> list[Storage]:
    result, specs = kernel.function(call), call.outputs
    return adopt_results(call.name, device, (result,) if len(specs) == 1 else result, specs)


def _array_runner(request: Request, route: Route, kernel: ArrayKernel, owner: str) -> Runner:
    """`_run_native` with no lock and no `Call`, which would be most of a small call's time.

    This copy of `adopt_results`' usual case is paid for by `kr.add` in benchmarks/eager.py.
    """
    function, spec = kernel.function, request.outputs[0]
    shape, dtype = spec
    quiet, ndarray = _quiet, np.ndarray

    def run(inputs: Inputs, attrs: Attrs) -> Tensor:
        arrays: list[Any] = [function]
        for tensor in inputs.values():
            host = tensor._storage.host
            arrays.append(tensor._storage.read() if host is None else host)
        y = quiet().run(*arrays, **attrs) if attrs else quiet().run(*arrays)
        if type(y) is ndarray and y.dtype is dtype and y.shape == shape and y.flags.c_contiguous:
            y.setflags(False)  # type: ignore[call-arg]  # by keyword it takes twice as long
            return Tensor(Storage(spec, y), owner)
        return Tensor(adopt_results(request.op.name, route.device, (y,), (spec,))[0], owner)

    run.function = function  # type: ignore[attr-defined]
    return run


def _run_observed(request: Request, route: Route, run: Runner, inputs: Inputs, attrs: Attrs) -> Any:
    stage_reshapes(each_input(inputs), route.device)
    stopwatch = Stopwatch(route.device)
    result = run(inputs, attrs)
    hop, reason = current_scope().first_hop or (route.hop, route.reason)
    report(Record(request.op.name, route.device.name, hop, reason, *stopwatch.stop()))
    if flags.check_numerics:
        made = [tensor._storage for tensor in as_tuple(result)]
        check_numerics(str(request), route.device, (t._storage for t in each_input(inputs)), made)
    return result


def _run_decomposition(
    request: Request, route: Route, parts: Decomposition, owner: str, inputs: Inputs, attrs: Attrs
) -> Any:
    name = request.op.name
    report(Record(name, route.device.name, "decomposed", route.reason))
    with _among_pieces(request, route):
        storages = [as_tensor(name, y)._storage for y in as_tuple(parts.fn(inputs, attrs))]
    if tuple(storage.spec for storage in storages) != request.outputs:
        raise ShapeError(
            f"A decomposition of {request} returned {', '.join(str(s.spec) for s in storages)}; "
            f"its shape rule says {', '.join(map(str, request.outputs))}."
        )
    tensors = tuple(Tensor(storage, owner) for storage in storages)
    return tensors[0] if len(tensors) == 1 else tensors


def _among_pieces(request: Request, route: Route) -> AbstractContextManager[None]:
    """The scope in which the pieces of a decomposed call are routed."""
    scope = current_scope()
    hop = scope.first_hop or (None if route.hop == "decomposed" else (route.hop, route.reason))
    busy = scope.decomposing | {request.key}
    return changed(backend=route.device.name, decomposing=busy, first_hop=hop)


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    """The outputs of a kernel call, however many."""
    return tuple(result) if isinstance(result, tuple | list) else (result,)
