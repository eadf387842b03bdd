"""A graph with free lengths, made ready to run for all numbers that pass its guards.

A backend with `free_lengths` compiles it as it is. Any other gets it with the numbers filled in,
once for each set of them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from kernelry.engine.data.dims import Guard, Numbers, Symbols, with_numbers
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.profile import Record, report
from kernelry.engine.registry.backends import get_backend
from kernelry.graph.ir import Graph
from kernelry.graph.plans.cache import PlanCache
from kernelry.graph.substitution import is_free, substituted


class Runnable(Protocol):
    @property
    def run(self) -> Callable[[Sequence[Tensor]], list[Tensor]]: ...

    @property
    def unshared(self) -> Sequence[bool]:
        """For each output, whether nothing else can refer to its memory."""


def optimized(graph: Graph, symbols: Symbols, optimize: Callable[[Graph], Graph] | None) -> Graph:
    """Lengths that tracing found equal become one formula first, so that passes can see that."""
    if solved := symbols.solved():
        graph = substituted(graph, solved, fold=False)
    symbols.asker = "the optimizer"
    return optimize(graph) if optimize else graph


class FreePlan:
    """It takes over the guards of `symbols`, from the `first` on.

    With a `cache`, it is built for each set of numbers, and those plans are kept there.
    """

    def __init__(
        self,
        graph: Graph,
        symbols: Symbols,
        build: Callable[[Graph], Runnable],
        cache: "PlanCache[Runnable] | None",
        fold: bool = True,
        first: int = 0,
    ) -> None:
        self.symbols, self._cache = symbols, cache
        self._is_free = is_free(graph, symbols)
        symbols.asker = f"the backend {get_backend()!r}"
        if self._is_free and cache is not None:
            self._plan, self._build = None, partial(_build_for, graph, symbols, build, fold)
        else:
            self._plan = build(graph)
        self._guards = symbols.guards[first:]
        self._outcomes = symbols.function(self._guards)

    def holds(self, numbers: Numbers) -> bool:
        return all_hold(self._outcomes, numbers)

    def run(
        self, numbers: Numbers, inputs: Sequence[Tensor]
    ) -> tuple[list[Tensor], Sequence[bool]]:
        if (plan := self._plan) is None:
            assert self._cache
            plan = self._cache.get((self._build, numbers), partial(self._build, numbers))
        elif self._is_free:
            return with_numbers(self.symbols, numbers, plan.run, inputs), plan.unshared
        return plan.run(inputs), plan.unshared

    def explain(self, numbers: Numbers) -> None:
        """Tell profiles why it does not hold for these numbers."""
        for guard in self._guards:
            if not all_hold(self.symbols.function([guard]), numbers):
                return report_trace(
                    _reason(guard, dict(zip(self.symbols.given, numbers, strict=False)))
                )
        return None


def _reason(guard: Guard, numbers: dict[object, int]) -> str:
    a, relation, b, asker = guard
    now = f", and it is now {numbers[a]}" if a in numbers else ""
    return f"{asker or 'an earlier trace'} relied on {a} {relation} {b}{now}"


def report_trace(reason: str) -> None:
    report(Record("Trace", get_backend(), "traced", reason))


def all_hold(outcomes: Callable[[Numbers], tuple[bool, ...]], numbers: Numbers) -> bool:
    try:
        return all(outcomes(numbers))
    except (ArithmeticError, LookupError, ValueError):  # a formula behind a guard that fails
        return False


def _build_for(
    graph: Graph, symbols: Symbols, build: Callable[[Graph], Runnable], fold: bool, numbers: Numbers
) -> Runnable:
    return build(with_numbers(symbols, numbers, substituted, graph, int, fold))
