"""The records of a plan with inlined nodes, in the order that eager calls would give them.

ran         patches of A, patches of B | product of A | product of B | bias of A, bias of B
recorded    A: patches, product, bias; B: patches, product, bias
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat

from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.profile import Record, report
from kernelry.engine.execution.scope import changed, current_scope
from kernelry.graph.plans.legalization import Origin

Runner = Callable[[Sequence[Tensor]], list[Tensor]]


class _Groups:
    """The recorder of one run. It holds the records back until the run ends."""

    def __init__(self, backend: str) -> None:
        self.groups: list[list[Record]] = []
        self._of_origin: dict[int, list[Record]] = {}
        self._backend, self._depth = backend, len(current_scope().decomposing)

    def __call__(self, record: Record) -> None:
        self.groups.append([record])

    def of(self, origin: Origin) -> list[Record]:
        if id(origin) not in self._of_origin:
            self._of_origin[id(origin)] = group = [
                Record(name, self._backend, "decomposed", reason, depth=self._depth + depth)
                for name, reason, depth in origin.calls
            ]
            self.groups.append(group)
        return self._of_origin[id(origin)]


def grouping(backend: str, run: Runner, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Runs a whole plan, whose steps may be run by the functions below."""
    if not current_scope().recorders:
        return run(inputs)
    held = _Groups(backend)
    try:
        with changed(recorders=(held,)):
            return run(inputs)
    finally:
        for record in chain.from_iterable(held.groups):
            report(record)


def as_piece(origin: Origin, run: Runner, inputs: Sequence[Tensor]) -> list[Tensor]:
    with changed(decomposing=current_scope().decomposing | {origin.key}):
        return by_node(repeat(origin), run, inputs)


def by_node(
    origins: Iterable[Origin | None], run: Runner, inputs: Sequence[Tensor]
) -> list[Tensor]:
    """For a step that gives a record for each of `origins`, in order."""
    if not (held := _groups()):
        return run(inputs)
    remaining = iter(origins)

    def file(record: Record) -> None:
        origin = next(remaining)
        (held if origin is None else held.of(origin).append)(record)

    with changed(recorders=(file,)):
        return run(inputs)


def as_compiled(origins: Sequence[Origin], run: Runner, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The backend's steps have records of their own, which follow those of the inlined nodes."""
    if held := _groups():
        for origin in origins:
            held.of(origin)
    return run(inputs)


def _groups() -> _Groups | None:
    recorders = current_scope().recorders
    return recorders[0] if recorders and isinstance(recorders[0], _Groups) else None
