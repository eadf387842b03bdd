"""Running the ops' samples on a backend and on the oracle."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kernelry.engine.backend import Backend
from kernelry.engine.backends import device_of, use_backend
from kernelry.engine.conversion import as_tensor
from kernelry.engine.device import Device
from kernelry.engine.dispatch import as_tuple, run_kernel
from kernelry.engine.dtypes import Array
from kernelry.engine.errors import DTypeError, KernelNotFoundError
from kernelry.engine.flags import flags
from kernelry.engine.kernel_registry import list_kernels
from kernelry.engine.op_registry import list_ops, op_named
from kernelry.engine.routing import Request, main_route
from kernelry.engine.spec import Attrs, Inputs, Spec, each_input, map_inputs
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.plan import Plan, can_compile
from kernelry.testing.blame import described
from kernelry.testing.comparison import Precision, converted, disagreement
from kernelry.testing.report import Failure, KernelResult, Report
from kernelry.testing.reproduction import call_as_code
from kernelry.testing.side_effects import leak_of, was_changed


def check_backend(
    backend: str,
    kernels: Iterable[str] | None = None,
    *,
    any_route: bool = False,
    compiled: bool = False,
    tolerances: Mapping[Any, float] | None = None,
    stored_as: Any = None,
    seed: int = 0,
) -> Report:
    """Check kernels against `reference` in float64: `assert kr.testing.check_backend("npu")`.

    By default these are all that `backend` registered, and a sample that its own kernel does not
    take is declined. With `any_route` they are all ops, decomposed or forwarded as need be.
    With `compiled` they are all ops too, and each sample that `can_compile` accepts goes to
    `compile` as a graph of one node, in which every input but the first is a constant. That is
    also the default for a backend that has a `compile` hook and no kernels.

    `tolerances` replaces the relative error allowed for a dtype. A device that keeps floats in a
    narrower dtype names it in `stored_as`: inputs and expected results are then rounded to that.
    """
    device = device_of(backend)
    if kernels is None:
        compiled = compiled or (not any_route and has_hook(backend) and not list_kernels(backend))
        kernels = default_kernels(backend, any_route, compiled)
    checker = _Checker(device, any_route, compiled, Precision(tolerances, stored_as), seed)
    settings = flags.override(
        small_route=False, strict=True, check_numerics=False, fallback="allow"
    )
    # The samples hold NaN and infinity on purpose, so a NumPy kernel's warnings are no fault.
    with use_backend(backend), settings, np.errstate(all="ignore"):
        names = [kernels] if isinstance(kernels, str) else kernels
        return Report(backend, tuple(map(checker.check_kernel, names)))


def has_hook(backend: str) -> bool:
    instance = device_of(backend).backend
    return getattr(instance.can_compile, "__func__", None) is not Backend.can_compile


def default_kernels(backend: str, any_route: bool, compiled: bool) -> list[str]:
    if any_route or not compiled:
        return list_ops() if any_route else list_kernels(backend)
    device = device_of(backend)
    with use_backend(backend):
        return [
            name
            for name in list_ops()
            if any(_compiles(device, name, *sample) for sample in samples(name))
        ]


def _one_node_graph(name: str, tensors: Inputs, attrs: Attrs) -> Graph:
    """The call as in a model: its first operand is the graph's input, and the rest are weights."""
    first = [*each_input(tensors)][:1]
    inputs = [Value(x._storage.spec) for x in first]
    values = map_inputs(
        lambda x: inputs[0] if x is first[0] else Value(x._storage.spec, x._storage), tensors
    )
    outputs = tuple(map(Value, Request.of_tensors(name, tensors, attrs).outputs))
    return Graph(inputs, [Node(name, values, attrs, outputs)], outputs)


def _compiles(device: Device, name: str, inputs: Inputs, attrs: Attrs) -> bool:
    graph = _one_node_graph(name, map_inputs(partial(as_tensor, name), inputs), attrs)
    return can_compile(graph.nodes[0], device)


def samples(name: str, seed: int = 0) -> list[tuple[Inputs, Attrs]]:
    """The calls that op `name` declares: its inputs as arrays, and all its attributes."""
    op = op_named(name)
    return [
        (op.bind_inputs(inputs, lambda x: np.array(as_tensor(name, x))), op.bind_attrs(attrs))
        for inputs, attrs in (op.samples(np.random.default_rng(seed)) if op.samples else ())
    ]


@dataclass(frozen=True)
class _Checker:
    device: Device
    any_route: bool
    compiled: bool
    precision: Precision
    seed: int

    def check_kernel(self, name: str) -> KernelResult:
        passed, declined, failures = 0, 0, []
        for index, (given, attrs) in enumerate(samples(name, self.seed)):
            inputs = map_inputs(self.precision.rounded, given)
            try:
                request = Request(name, map_inputs(lambda x: Spec(x.shape, x.dtype), inputs), attrs)
                if not self._takes(request, inputs):
                    declined += 1
                    continue
                problem = self._problem(request, inputs)
            except Exception as error:
                problem = described(error)
            if problem is None:
                passed += 1
                continue
            source = f"kr.testing.samples({name!r}, seed={self.seed})[{index}][0]"
            code = call_as_code(self.device.name, name, inputs, attrs, source, self.compiled)
            failures.append(Failure(sum(x.size for x in each_input(inputs)), problem, code))
        # A call with no elements shows the least, so it comes last.
        failures.sort(key=lambda failure: (failure.size == 0, failure.size))
        return KernelResult(name, passed, declined, tuple(failures), self.compiled)

    def _takes(self, request: Request, inputs: Inputs) -> bool:
        if self.compiled and not self.any_route:
            return _compiles(self.device, request.op.name, inputs, request.attrs)
        try:
            route = main_route(request, self.device, frozenset())
        except KernelNotFoundError:
            return False
        return self.any_route or route.hop == "native"

    def _problem(self, request: Request, inputs: Inputs) -> str | None:
        name, attrs = request.op.name, request.attrs
        expected = _oracle(name, inputs, attrs)
        tensors = map_inputs(partial(as_tensor, name), inputs)
        involved = (spec.dtype for spec in (*each_input(inputs), *request.outputs))
        tolerance = self.precision.tolerance(involved)
        run = self._prepared(name, tensors, attrs)
        # The second call finds whatever the first one cached or left in a pool.
        for when in ("", "on a second call, "):
            results = as_tuple(run())
            for i, (result, exact) in enumerate(zip(results, expected, strict=True)):
                want = self.precision.rounded(converted(exact, result.dtype))
                if wrong := disagreement(result.numpy(), want, tolerance):
                    return when + (f"in output {i}, " if len(results) > 1 else "") + wrong
            for key in inputs:
                pairs = zip(as_tuple(tensors[key]), as_tuple(inputs[key]), strict=True)
                if any(was_changed(x, np.asarray(array), self.device) for x, array in pairs):
                    return f"the call changed its input {key!r}."
        fresh = partial(map_inputs, partial(as_tensor, name), inputs)
        return leak_of(lambda: self._prepared(name, fresh(), attrs)(), self.device)

    def _prepared(self, name: str, tensors: Inputs, attrs: Attrs) -> Callable[[], Any]:
        if not self.compiled:
            return partial(run_kernel, name, tensors, attrs)
        return partial(Plan(_one_node_graph(name, tensors, attrs)), [*each_input(tensors)][:1])


def _oracle(name: str, inputs: Inputs, attrs: Attrs) -> list[Array]:
    def widened(x: Array) -> Array:
        return x.astype(np.result_type(x.dtype, np.float64)) if x.dtype.kind in "fc" else x

    with use_backend("reference"):
        # A custom op may exist in its samples' dtype only.
        for given in (map_inputs(widened, inputs), inputs):
            try:
                return [y.numpy() for y in as_tuple(run_kernel(name, given, attrs))]
            except (DTypeError, KernelNotFoundError):
                continue
    raise KernelNotFoundError(
        f"{name} has nothing to be compared with. Give it a decomposition, or a kernel on "
        "'reference'."
    )
