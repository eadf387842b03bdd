"""What a profile's records add up to: for each kernel, and for each kernel that is missing."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernelry.engine.execution.profile import Record
from kernelry.engine.execution.routing import needs_of
from kernelry.ops.quantized.integer_matmul import INTEGER_MATMUL


@dataclass(frozen=True)
class Span:
    """A call, with the pieces that it was decomposed into, at any depth."""

    call: Record
    pieces: Sequence[Record]

    @property
    def records(self) -> list[Record]:
        return [self.call, *self.pieces]


def spans(records: Sequence[Record]) -> Iterator[Span]:
    """One for each record."""
    for i, call in enumerate(records):
        end = i + 1
        while end < len(records) and records[end].depth > call.depth:
            end += 1
        yield Span(call, records[i + 1 : end])


@dataclass(frozen=True)
class KernelCost:
    name: str
    route: str
    backend: str
    calls: int
    seconds: float
    bytes_moved: int


def kernel_costs(records: Sequence[Record]) -> list[KernelCost]:
    """The kernels that ran, slowest first. Decomposed calls show as their pieces."""
    groups: dict[tuple[str, str, str], list[Record]] = {}
    for r in records:
        if r.route != "decomposed":
            groups.setdefault((r.name, r.route, r.backend), []).append(r)
    costs = [KernelCost(*key, len(group), *_totals(group)) for key, group in groups.items()]
    return sorted(costs, key=lambda cost: -cost.seconds)


@dataclass(frozen=True)
class MissingKernel:
    """`seconds` and `bytes_moved` include the pieces; `forwarded_seconds` is the part elsewhere."""

    name: str
    calls: int
    forwarded_seconds: float
    seconds: float
    bytes_moved: int
    reason: str
    forwarded_pieces: list[str]


def missing_kernels(records: Sequence[Record]) -> list[MissingKernel]:
    """The model's own calls that no kernel took, by the time that they spend off the backend.

    Pieces are charged to the call that they came from: one convolution kernel saves them all.
    """
    groups: dict[str, list[Span]] = {}
    for span in spans(records):
        is_view = span.call.name == "Reshape" and not span.call.seconds  # in a plan of the host
        if span.call.depth == 0 and span.call.route in ("decomposed", "forwarded") and not is_view:
            groups.setdefault(span.call.name, []).append(span)
    missing = []
    for name, group in groups.items():
        ran = [record for span in group for record in span.records]
        away = [record for record in ran if record.route == "forwarded"]
        reason = Counter(span.call.reason for span in group).most_common(1)[0][0]
        if all(r.route == "forwarded" for r in ran) and INTEGER_MATMUL in needs_of(name):
            reason += f"; {INTEGER_MATMUL} for int8 alone would carry it"
        pieces = [cost.name for cost in kernel_costs(away) if cost.name != name]
        missing.append(
            MissingKernel(name, len(group), _totals(away)[0], *_totals(ran), reason, pieces)
        )
    return sorted(missing, key=lambda m: (-m.forwarded_seconds, -m.seconds))


def _totals(records: Sequence[Record]) -> tuple[float, int]:
    return sum(r.seconds for r in records), sum(r.bytes_moved for r in records)
