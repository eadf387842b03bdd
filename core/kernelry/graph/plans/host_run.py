"""A run of nodes that a backend forwards, as one plan of the backend that it forwards to."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.profile import Record, report
from kernelry.engine.execution.scope import changed, current_scope
from kernelry.graph.plans.compiled_run import CompiledRun

if TYPE_CHECKING:
    from kernelry.graph.plans.plan import Plan

# Just under the most to which glibc raises its threshold for mapping a block on its own.
_LARGEST_RECYCLED = 31 << 20


@cache
def _have_freed_memory_recycled() -> None:
    """Arrays cross between device and host at every layer, and fresh pages for them cost more than
    the host's arithmetic. Once glibc has seen a block freed, it keeps the pages of smaller ones."""
    np.empty(_LARGEST_RECYCLED, np.uint8)


class HostRun:
    def __init__(self, plan: "Plan", host: str, calls: Sequence[tuple[str, str, int]]) -> None:
        """`calls` are the nodes for profiles: a name, why it is forwarded, and a depth."""
        self._plan, self._host, self._calls = plan, host, calls
        self.unshared = plan.unshared
        _have_freed_memory_recycled()

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if not current_scope().recorders:
            if isinstance(self._plan.run, CompiledRun):  # which knows its device
                return self._plan.run(inputs)
            with changed(backend=self._host):
                return self._plan(inputs)
        steps, start = list[Record](), time.perf_counter()
        with changed(backend=self._host, recorders=(steps.append,)):
            results = self._plan(inputs)
        for record in self._by_node(steps, start):
            report(record)
        return results

    def _by_node(self, steps: list[Record], start: float) -> list[Record]:
        """A record for each node, in order. Of nodes that were fused, one gets the time of all."""
        depth = len(current_scope().decomposing)
        records = [
            Record(name, self._host, "forwarded", reason, depth=depth + extra)
            for name, reason, extra in self._calls
        ]
        unmatched: dict[str, list[int]] = {}
        for i, record in reversed(list(enumerate(records))):
            unmatched.setdefault(record.name, []).append(i)
        at = 0
        for step in steps:
            if unmatched.get(step.name):
                at = unmatched[step.name].pop()
                records[at] = replace(records[at], backend=step.backend)
            seconds, moved = records[at].seconds, records[at].bytes_moved
            records[at] = replace(
                records[at], seconds=seconds + step.seconds, bytes_moved=moved + step.bytes_moved
            )
        starts = accumulate((record.seconds for record in records), initial=start)
        return [replace(record, start=at) for record, at in zip(records, starts, strict=False)]
