"""Running the ops' samples on a backend and on the oracle."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import Attrs, Inputs, each_input, map_inputs
from kernelry.engine.errors import DTypeError, KernelNotFoundError
from kernelry.engine.execution.device import Device
from kernelry.engine.execution.dispatch import as_tuple, run_kernel
from kernelry.engine.execution.routing import Request, main_route
from kernelry.engine.flags import flags
from kernelry.engine.registry.backends import device_of, use_backend
from kernelry.engine.registry.kernels import kernels_for, list_kernels, newest_set_aside
from kernelry.engine.registry.ops import list_ops, op_named
from kernelry.graph.plans.plan import Plan
from kernelry.graph.support import has_hook
from kernelry.testing.blame import described
from kernelry.testing.cases import Case, cases
from kernelry.testing.cases import samples as samples  # old pickles name it here
from kernelry.testing.comparison import Precision, disagreement, in_phase
from kernelry.testing.compile_hook import as_graph, as_node, hook_takes
from kernelry.testing.coverage import Coverage
from kernelry.testing.report import Failure, KernelResult, Report
from kernelry.testing.reproduction import call_as_code
from kernelry.testing.side_effects import leak_of, was_changed
from kernelry.testing.traits import broken_trait

# Its whole effect is on the last digit of its own dtype.
_EXACT = "NextAfter"
_NOTHING_COMPILED = (
    "`can_compile` accepts no sample that has elements. Check `compile` on a model that it takes, "
    "with `kernelry compare MODEL`, and name the kernels to check them alone."
)


def check_backend(
    backend: str,
    kernels: Iterable[str] | None = None,
    *,
    any_route: bool = False,
    compiled: bool = False,
    tolerances: Mapping[Any, float] | None = None,
    stored_as: Any = None,
    seed: int = 0,
    levels: int = 1,
) -> Report:
    """Check kernels against `reference` in float64: `assert kr.testing.check_backend("npu")`.

    By default these are all that `backend` registered, in every dtype that they take, and then its
    `compile` hook. A sample that its own kernel does not take is declined, and a kernel that no
    sample reaches does not pass. With `any_route` they are all ops, decomposed or forwarded as need
    be. With `compiled` only the hook is checked: each sample that `can_compile` accepts goes to
    `compile` as a graph of one node, in which every input but the first is a constant. A user's op
    also fails where its samples belie its traits.

    `tolerances` replaces the relative error allowed for a dtype. A device that keeps floats in a
    narrower dtype names it in `stored_as`: inputs and expected results are then rounded to that.
    A quantized result may be `levels` off.
    """
    device = device_of(backend)
    precision = Precision(tolerances, stored_as, levels, device.backend.has_nan)
    checker = Checker(device, any_route, precision, seed)
    names = None if kernels is None else [kernels] if isinstance(kernels, str) else list(kernels)
    return checker.report(names, compiled, hook_too=names is None and not any_route)


@dataclass(frozen=True)
class Checker:
    device: Device
    any_route: bool
    precision: Precision
    seed: int
    on_kernel: Callable[[str], None] = lambda label: None

    def report(self, names: Sequence[str] | None, compiled: bool, hook_too: bool) -> Report:
        """`names` of None are all that apply. `hook_too` checks `compile` after the kernels."""
        settings = flags.override(
            small_route=False, strict=True, check_numerics=False, fallback="allow"
        )
        # The samples hold NaN and infinity on purpose, so a NumPy kernel's warnings are no fault.
        with use_backend(self.device.name), settings, np.errstate(all="ignore"):
            checks = self._checks(names, compiled, hook_too)
            results = []
            for i, (name, through_hook) in enumerate(checks):
                self.on_kernel(f"{name}, {i + 1} of {len(checks)}")
                results.append(_KernelCheck(self, name, through_hook).result())
        wants_hook = names is None and (compiled or (hook_too and has_hook(self.device)))
        if wants_hook and not any(result.compiled for result in results):
            results.append(KernelResult("compile", 0, 0, (), True, (_NOTHING_COMPILED,)))
        return Report(self.device.name, tuple(results))

    def _checks(
        self, names: Sequence[str] | None, compiled: bool, hook_too: bool
    ) -> list[tuple[str, bool]]:
        """Each kernel to check, and whether through the compile hook."""
        own = list_kernels(self.device.name)
        if names is not None:
            chosen = [op_named(name).name for name in names]
        elif self.any_route:
            chosen = [name for name in list_ops() if op_named(name).samples or name in own]
        else:
            chosen = list(filter(self._hook_takes, list_ops())) if compiled else own
        if compiled:
            return [(name, True) for name in chosen]
        # A name that has no kernel can only mean the hook.
        eager = [n for n in chosen if self.any_route or n in own or not self._hook_takes(n)]
        hooked = [name for name in chosen if name not in eager]
        if hook_too:
            hooked = list(filter(self._hook_takes, list_ops() if names is None else chosen))
        return [(name, False) for name in eager] + [(name, True) for name in hooked]

    def _hook_takes(self, name: str) -> bool:
        return has_hook(self.device) and any(
            case.has_elements and hook_takes(self.device, case)
            for case in chain.from_iterable(cases(name, self.device.name, self.seed))
        )


class _KernelCheck:
    """One row of the report."""

    def __init__(self, checker: Checker, name: str, compiled: bool) -> None:
        self._checker, self._name, self._compiled = checker, name, compiled
        self._device, self._precision = checker.device, checker.precision
        self._samples = cases(name, self._device.name, checker.seed)
        kernels = () if compiled else kernels_for(name, self._device.name)
        self._coverage = Coverage(name, self._device, kernels, [*chain(*self._samples)])
        # By sample: each case that ran, with its failure if it had one.
        self._outcomes: list[list[tuple[Case, Failure | None]]] = [[] for _ in self._samples]

    def result(self) -> KernelResult:
        self._run_cases(lambda case: True)
        for place in range(1, len(self._coverage.kernels)):
            # Real calls can reach it even if a later registration takes all of the samples.
            if missed := self._coverage.missed(place):
                with newest_set_aside(self._name, self._device.name, place):
                    self._run_cases(lambda case: case.dtype in missed, hidden=place)
        failures = list(filter(None, map(_first_failure, self._outcomes)))
        # A call with no elements shows the least, so it comes last.
        failures.sort(key=lambda failure: (failure.size == 0, failure.size))
        declined = self._outcomes.count([])
        passed = len(self._samples) - declined - len(failures)
        gaps = () if failures else self._gaps()
        return KernelResult(self._name, passed, declined, tuple(failures), self._compiled, gaps)

    def _gaps(self) -> tuple[str, ...]:
        if self._coverage.kernels:
            return tuple(self._coverage.gaps())
        if any(case.has_elements for case, _ in chain(*self._outcomes)):
            return ()
        if not self._samples:
            return (f"{self._name} declares no samples. Pass samples= to register_op.",)
        if self._compiled:
            return (_NOTHING_COMPILED,)
        other_routes = "check its other routes with any_route=True or --any-route"
        fix = "give it a decomposition" if self._checker.any_route else other_routes
        return (f"{self._device.name!r} has no such kernel. Register one, or {fix}.",)

    def _run_cases(self, is_wanted: Callable[[Case], bool], hidden: int = 0) -> None:
        for i, forms in enumerate(self._samples):
            for j, case in enumerate(forms):
                try:
                    if not is_wanted(case) or not (taken := self._route(case, hidden))[0]:
                        continue
                    inputs = map_inputs(self._precision.held, case.inputs())
                    if (expected := self._expected(case, inputs)) is None:
                        continue
                    problem = self._problem(case.request, inputs, expected)
                    if problem is None and case.is_declared:
                        problem = self._broken_trait(case, inputs)
                    if taken[1] is not None and case.has_elements:
                        self._coverage.ran.add((taken[1], case.dtype))
                except Exception as error:
                    problem = described(error)
                failure = None if problem is None else self._failure(i, j, problem, hidden)
                self._outcomes[i].append((case, failure))

    def _route(self, case: Case, hidden: int) -> tuple[bool, int | None]:
        """Whether to run the case, and the place of the registration that gets it, if one does."""
        # Other dtypes are for the backend's own code; forwarded, they would only cost time.
        by_any_route = self._checker.any_route and case.is_declared and not hidden
        if self._compiled and not by_any_route:
            return hook_takes(self._device, case), None
        kernels, specs = self._coverage.kernels, (case.request.inputs, case.request.outputs)
        if not by_any_route and all(k.refused_dtype(*specs) is not None for k in kernels):
            return False, None
        try:
            route = main_route(case.request, self._device, frozenset())
        except KernelNotFoundError:
            return False, None
        place = next((i for i, kernel in enumerate(kernels) if kernel is route.action), None)
        return by_any_route or place is not None, place

    def _expected(self, case: Case, inputs: Inputs) -> list[Array] | None:
        """None where the op turns out not to exist for a dtype or values that it never declared."""
        try:
            return _oracle(self._name, inputs, case.attrs)
        except Exception:
            if case.is_declared:
                raise
            self._coverage.without_oracle.add(case.dtype)
            return None

    def _failure(self, i: int, j: int, problem: str, hidden: int) -> Failure:
        case, backend, seed = self._samples[i][j], self._device.name, self._checker.seed
        inputs = map_inputs(self._precision.held, case.inputs())
        source = f"kr.testing.cases.cases({self._name!r}, {backend!r}, {seed})[{i}][{j}].inputs()"
        code = call_as_code(backend, self._name, inputs, case.attrs, source, self._compiled, hidden)
        where = f"in {case.dtype}, " if inputs else ""
        if hidden:
            where += "in an earlier registration, which gets the calls that later ones decline, "
        return Failure(sum(x.size for x in each_input(inputs)), where + problem, code)

    def _problem(self, request: Request, inputs: Inputs, expected: list[Array]) -> str | None:
        name = request.op.name
        tensors = map_inputs(partial(as_tensor, name), inputs)
        involved = (spec.dtype for spec in (*each_input(inputs), *request.outputs))
        tolerance = self._precision.tolerance(() if name == _EXACT else involved)
        run = self._prepared(request, tensors)
        # The second call finds whatever the first one cached or left in a pool.
        for when in ("", "on a second call, "):
            results = in_phase(name, [y.numpy() for y in as_tuple(run())], expected)
            for i, (result, exact) in enumerate(zip(results, expected, strict=True)):
                want = self._precision.expected(exact, result)
                levels = self._precision.levels(name, result.dtype)
                if wrong := disagreement(result, want, tolerance, levels=levels):
                    return when + (f"in output {i}, " if len(results) > 1 else "") + wrong
            for key in inputs:
                pairs = zip(as_tuple(tensors[key]), as_tuple(inputs[key]), strict=True)
                if any(was_changed(x, np.asarray(array), self._device) for x, array in pairs):
                    return f"the call changed its input {key!r}."
        fresh = partial(map_inputs, partial(as_tensor, name), inputs)
        return leak_of(lambda: self._prepared(request, fresh())(), self._device)

    def _broken_trait(self, case: Case, inputs: Inputs) -> str | None:
        request = case.request
        if request.op.traits.built_in or not case.has_elements:
            return None
        involved = (spec.dtype for spec in (*each_input(inputs), *request.outputs))
        return broken_trait(self._name, inputs, case.attrs, self._precision.tolerance(involved))

    def _prepared(self, request: Request, tensors: Inputs) -> Callable[[], Any]:
        if not self._compiled:
            return partial(run_kernel, self._name, tensors, request.attrs)
        node = as_node(request, (x._storage for x in each_input(tensors)))
        return partial(Plan(as_graph(node)), [*each_input(tensors)][:1])


def _first_failure(outcomes: list[tuple[Case, Failure | None]]) -> Failure | None:
    """It names the other dtypes in which the sample fails."""
    failed = [(case.dtype.name, failure) for case, failure in outcomes if failure is not None]
    if not failed:
        return None
    first, others = failed[0][1], [*dict(failed)][1:]
    also = f" It fails in {', '.join(others)} too." if others else ""
    return replace(first, problem=first.problem + also)


def _oracle(name: str, inputs: Inputs, attrs: Attrs) -> list[Array]:
    def widened(x: Array) -> Array:
        return x.astype(np.result_type(x.dtype, np.float64)) if x.dtype.kind in "fc" else x

    with use_backend("reference"):
        # A custom op may exist in its samples' dtype only.
        for given in (inputs,) if name == _EXACT else (map_inputs(widened, inputs), inputs):
            try:
                return [y.numpy() for y in as_tuple(run_kernel(name, given, attrs))]
            except (DTypeError, KernelNotFoundError):
                continue
    raise KernelNotFoundError(
        f"{name} has nothing to be compared with. Give it a decomposition, or a kernel on "
        "'reference'."
    )
