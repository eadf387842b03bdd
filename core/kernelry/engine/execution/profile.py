"""Recording which kernels ran, where, and at what cost."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from typing_extensions import override

from kernelry.engine.execution.device import Device, traffic
from kernelry.engine.execution.scope import changed, current_scope


@dataclass(frozen=True)
class Record:
    """One kernel call. `route` is its first hop, and `backend` is where it ran.

    `bytes_moved` counts uploads and downloads. The time of a `decomposed` call is in the
    records of its pieces, which follow it with a greater `depth`. `start` is a reading of
    `time.perf_counter`.
    """

    name: str
    backend: str
    route: str
    reason: str = ""
    seconds: float = 0.0
    bytes_moved: int = 0
    start: float = field(default_factory=time.perf_counter)
    depth: int = field(default_factory=lambda: len(current_scope().decomposing))


@dataclass
class Profile:
    """The records of a `kr.profile()` block. Prints as a table.

    `traces` says why a model or a function had to be traced again for new lengths, each time.
    """

    records: list[Record] = field(default_factory=list)
    traces: list[str] = field(default_factory=list)

    def _add(self, record: Record) -> None:
        if record.route == "traced":
            self.traces.append(record.reason)
        else:
            self.records.append(record)

    @override
    def __str__(self) -> str:
        groups: dict[tuple[str, str, str, str], list[Record]] = {}
        for r in self.records:
            groups.setdefault((r.name, r.backend, r.route, r.reason), []).append(r)
        rows = [("kernel", "backend", "route", "calls", "ms", "bytes moved", "reason")]
        for (*where, reason), group in sorted(groups.items(), key=lambda g: -_seconds(g[1])):
            rows.append((*where, *_totals(group), reason))  # type: ignore[arg-type]
        rows.append(("total", "", "", *_totals(self.records), ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        layout = "  ".join(f"{{:{side}{w}}}" for side, w in zip("<<<>>><", widths, strict=True))
        notes = [f"Traced again: {reason}." for reason in self.traces]
        return "\n".join([*(layout.format(*row).rstrip() for row in rows), *notes])


def _seconds(records: list[Record]) -> float:
    return sum(r.seconds for r in records)


def _totals(records: list[Record]) -> tuple[str, str, str]:
    moved = sum(r.bytes_moved for r in records)
    return str(len(records)), f"{_seconds(records) * 1e3:.3f}", str(moved)


@contextmanager
def profile() -> Iterator[Profile]:
    """Record the kernels that this thread or task runs inside a `with` block."""
    result = Profile()
    with changed(recorders=(*current_scope().recorders, result._add)):
        yield result


def report(record: Record) -> None:
    for recorder in current_scope().recorders:
        recorder(record)


class Stopwatch:
    """The time and traffic of work on one device, from creation to `stop`."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._wait()
        self._moved, self._start = traffic.moved, time.perf_counter()

    def stop(self) -> tuple[float, int, float]:
        """The seconds, the bytes moved, and when it started."""
        self._wait()
        return time.perf_counter() - self._start, traffic.moved - self._moved, self._start

    def _wait(self) -> None:
        self._device.call(self._device.backend.synchronize)
