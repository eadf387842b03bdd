"""A model's stages for all the inputs it has seen: finding those that hold, and adding more."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from kernelry.engine.data.dims import Length, Numbers, Symbols, has_dims
from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.scope import current_scope
from kernelry.engine.registry.backends import current_device, get_backend
from kernelry.formats.containers import Layout
from kernelry.formats.noise import KEYS
from kernelry.formats.program import Program
from kernelry.formats.purpose import Purpose
from kernelry.graph import optimizer
from kernelry.graph.collector import collector_paused
from kernelry.graph.ir import Graph, Schedule, Value
from kernelry.graph.optimizer import Pass
from kernelry.graph.plans.cache import PlanCache
from kernelry.graph.plans.free_plan import FreePlan, Runnable, optimized, report_trace
from kernelry.graph.plans.plan import Plan
from kernelry.model.caches import plan_with_caches
from kernelry.model.feeds import Signature
from kernelry.model.stages import Break, Run, Stage, StageTrace

_MOST_STAGES, _MOST_BREAKS = 64, 256


class Task(NamedTuple):
    """What a call asks for."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # Under jit or grad the ops are dispatched one by one, so that those see them.
    compiled: bool = True
    # For a session: the inputs that may grow in place. Their next values are the first outputs.
    state: tuple[str, ...] | None = None
    # If there are sequences or optionals, `inputs` names their tensors, and this the whole ones.
    grouped: tuple[tuple[str, ...], Layout] | None = None
    # None for a plain run. Each has plans of its own.
    purpose: Purpose | None = None


class Plans:
    def __init__(self, program: Program, optimize: bool, passes: Sequence[Pass]) -> None:
        self.program, self._passes = program, passes
        self._optimize = (
            partial(optimizer.optimize, passes=optimizer.MODEL_PIPELINE) if optimize else None
        )
        self._first, self._later = PlanCache[list[Stage]](), PlanCache[list[Stage]](_MOST_BREAKS)
        self._with_numbers = PlanCache[Runnable](_MOST_BREAKS // 4)
        # The tasks that could not be traced with free lengths, and why.
        self._refusals: dict[Hashable, str] = {}

    def run(self, task: Task, tensors: list[Tensor]) -> tuple[list[Tensor], Sequence[bool]]:
        """The results, and which of them share their memory with nothing."""
        shapes, dtypes = (
            zip(*[x._storage.spec for x in tensors], strict=True) if tensors else ((), ())
        )
        key: Hashable = task, dtypes, *map(len, shapes)
        numbers: Numbers = (*chain.from_iterable(shapes),)
        if not task.compiled and has_dims(numbers):  # of the function that calls the model
            key, numbers = (key, shapes), ()
        run = Run(key, numbers, tensors)
        while run.unshared is None:
            if (stage := self._stage_for(run)) is None:
                with self._first.lock, collector_paused():
                    stage = self._stage_for(run)
                    if stage is None:
                        run, stage = self._trace(task, run, partial(Run, key, numbers, tensors))
            run.through(stage)
        return run.tensors, run.unshared

    def graphs(self, task: Task, tensors: list[Tensor]) -> list[tuple[Graph, Break | None]]:
        """Each stage's graph for just these inputs. All but the last are run."""
        graphs: list[tuple[Graph, Break | None]] = []
        Signature(self.program).check_shapes(task.inputs, tensors)

        def finish(graph: Graph, end: Break | None) -> Graph:
            graph = self._optimize(graph) if self._optimize else graph
            graphs.append((optimizer.optimize(graph, self._passes), end))
            return graphs[-1][0]

        def stop(graph: Graph, end: Break) -> list[Array]:
            nonlocal tensors
            results = _Uncompiled(finish(graph, end)).run(tensors)
            tensors = results[len(end.read) :]
            return end.answers(results)

        inputs = {
            name: Value(x._storage.spec) for name, x in zip(task.inputs, tensors, strict=True)
        }
        trace = StageTrace(Symbols(), False, stop)
        finish(trace.last_graph(self.program, inputs, task.outputs, task.grouped), None)
        return graphs

    def _stages(self, run: Run) -> list[Stage]:
        cache = self._later if run.path else self._first
        return cache.find(cache.place_of(run.key)) or []

    def _stage_for(self, run: Run) -> Stage | None:
        for stage in self._stages(run):
            if stage.plan.holds(run.numbers):
                return stage
        return None

    def _trace(self, task: Task, run: Run, start: Callable[[], Run]) -> tuple[Run, Stage]:
        """Gives the last stage, with the run that has come to it."""
        first, others = start(), self._stages(run)
        Signature(self.program).check_shapes(task.inputs, first.tensors)
        if (refusal := self._refusals.get((first.key, get_backend()))) is None:
            if others and current_scope().recorders:
                others[-1].plan.explain(run.numbers)
            elif run.path and not others:
                report_trace(f"{run.label} reads a value that is new")
            keys = run.path[0][0].keys if run.path else self._keys(task, first, not others)
            try:
                return run, self._traced(task, first, run, keys)
            except _NeedsNumbers as error:
                refusal = str(error)
        report_trace(refusal)
        run = run if run.path and run.path[0][0].keys is None else start()
        # If the fault is real, this raises it, with the numbers in its message.
        stage = self._traced(task, first, run, None)
        self._refusals[first.key, get_backend()] = refusal
        return run, stage

    def _keys(self, task: Task, run: Run, is_first: bool) -> list[Hashable]:
        """Axes of one name and length share a symbol. Those that the file fixes stay so."""
        backend = current_device().backend
        is_free = not is_first or task.state is not None
        is_free |= backend.free_lengths and not backend.fixes_first_lengths
        declared = {
            info.name: info.shape for info in (*self.program.inputs, *self.program.optional_inputs)
        }
        keys: list[Hashable] = []
        for name, x in zip(task.inputs, run.tensors, strict=True):
            shape = x.shape if name == KEYS else declared.get(name)
            names = self.program.axis_names.get(name)
            for axis, length in enumerate(x.shape):
                is_fixed = not is_free or (shape is not None and shape[axis] is not None)
                keys.append(None if is_fixed else (names[axis] if names else "", length))
        return keys

    def _traced(self, task: Task, first: Run, run: Run, keys: Sequence[Hashable] | None) -> Stage:
        """Without `keys`, nothing is free."""
        symbols, inputs = Symbols(), dict[str, Value]()
        each_key = iter(keys or ())
        for name, x in zip(task.inputs, first.tensors, strict=True):
            shape = x.shape
            if first.numbers:
                shape = tuple(
                    _length(symbols, name, *each, next(each_key, None)) for each in enumerate(shape)
                )
            inputs[name] = Value(Spec(shape, x.dtype))
        guarded = 0

        def add_stage(graph: Graph, end: Break | None, layout: Layout | None = None) -> Stage:
            nonlocal guarded
            cache = self._later if run.path else self._first
            place = cache.place_of(run.key)
            # Of a session's state: each one's place among the inputs, and among the outputs.
            places = {x: i for i, x in enumerate(graph.inputs) if not end}
            states = [
                (places[inputs[x]], i)
                for i, x in enumerate(task.state or ())
                if inputs[x] in places
            ]
            plan = self._plan(
                task, optimized(graph, symbols, self._optimize), symbols, states, guarded
            )
            stage, guarded = Stage(plan, end, keys, layout), len(symbols.guards)
            kept = [
                old
                for old in self._stages(run)
                if keys is not None or not old.plan.holds(run.numbers)
            ]
            cache.put(place, [*kept, stage][-_MOST_STAGES:])
            return stage

        def stop(graph: Graph, end: Break) -> list[Array]:
            run.through(add_stage(graph, end))
            return run.path[-1][1]

        trace = StageTrace(symbols, keys is not None, stop, run.path[:])
        try:
            graph = trace.last_graph(self.program, inputs, task.outputs, task.grouped)
            return add_stage(graph, None, trace.layout)
        except Exception as error:
            if not symbols.has_free:
                raise
            raise _NeedsNumbers(f"its lengths cannot be free: {error}".rstrip(".")) from error

    def _plan(
        self,
        task: Task,
        graph: Graph,
        symbols: Symbols,
        states: Sequence[tuple[int, int]],
        guarded: int,
    ) -> FreePlan:
        # The user's passes see each graph with its numbers.
        is_once = task.compiled and not self._passes and current_device().backend.free_lengths
        build: Callable[[Graph], Runnable] = Plan if task.compiled else _Uncompiled
        if is_once and states:
            build = partial(plan_with_caches, states)
        if self._passes:
            build = partial(_after_passes, self._passes, build)
        cache = None if is_once else self._with_numbers
        return FreePlan(graph, symbols, build, cache, bool(self._optimize), guarded)


class _NeedsNumbers(Exception):
    pass


def _length(symbols: Symbols, name: str, axis: int, number: int, key: Hashable) -> Length:
    own = key[0] if isinstance(key, tuple) else ""
    return symbols.add(own or f"{name}.shape[{axis}]", number, key)


def _after_passes(
    passes: Sequence[Pass], build: Callable[[Graph], Runnable], graph: Graph
) -> Runnable:
    return build(optimizer.optimize(graph, passes))


class _Uncompiled:
    def __init__(self, graph: Graph) -> None:
        self.run, self.unshared = Schedule(graph, graph.nodes).run, [False] * len(graph.outputs)
