"""Time a model's kernels on a backend, and rank those that are missing."""

import argparse
import json
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import kernelry as kr
from kernelry.cli.costs import KernelCost, MissingKernel, kernel_costs, missing_kernels
from kernelry.cli.files import check_destination, written_whole
from kernelry.cli.model_inputs import add_model_arguments, read_or_make_inputs
from kernelry.cli.options import (
    add_backend_argument,
    add_json_argument,
    chosen_backend,
    print_json,
    whole_number,
)
from kernelry.cli.progress import progress
from kernelry.cli.sources import sources_of_run
from kernelry.cli.tables import print_table
from kernelry.cli.timeline import stretches
from kernelry.engine.execution.profile import Record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_backend_argument(parser)
    parser.add_argument(
        "--runs",
        type=whole_number(1),
        default=3,
        metavar="N",
        help="report the median of N runs after the first (3)",
    )
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write a trace for Perfetto")
    add_json_argument(parser)


def run(options: argparse.Namespace) -> int:
    backend = chosen_backend(options)
    model = kr.load(options.model, backend=backend)
    if options.trace is not None:
        check_destination("--trace", options.trace, sources_of_run(model, options))
    feeds = read_or_make_inputs(model, options)
    runs = []
    with progress(f"profiling {backend}") as step, kr.flags.override(fallback="allow"):
        for i in range(options.runs + 1):
            step(f"run {i} of {options.runs}" if i else "first run, which compiles and uploads")
            with kr.profile() as profile:
                start = time.perf_counter()
                model.run(feeds)
                runs.append((time.perf_counter() - start, profile.records))
    first = runs[0][0]
    seconds, records = sorted(runs[1:], key=lambda run: run[0])[(options.runs - 1) // 2]
    if options.trace is not None:
        with written_whole(options.trace) as partial:
            partial.write_text(json.dumps(_chrome_trace(records, backend)), encoding="utf-8")
    kernels, missing = kernel_costs(records), missing_kernels(records)
    if options.json:
        result = {
            "backend": backend,
            "inputs": {name: array.shape for name, array in feeds.items()},
            "first_run_seconds": first,
            "seconds": seconds,
            "kernels": [asdict(cost) for cost in kernels],
            "missing": [asdict(kernel) for kernel in missing],
        }
        print_json(options, result)
    else:
        given = ", ".join(f"{name} {list(array.shape)}" for name, array in feeds.items())
        print(f"{options.model} on {backend!r}, with {given or 'no inputs'}.")
        print(f"A profiled run takes {seconds * 1e3:.1f} ms; the first took {first:.2f} s.\n")
        _print_kernels(kernels)
        _print_missing(missing, backend)
    return 0


def _print_kernels(costs: Sequence[KernelCost]) -> None:
    total = sum(cost.seconds for cost in costs) or 1
    rows = [("kernel", "route", "backend", "calls", "ms", "share", "bytes moved")]
    for c in costs:
        figures = (str(c.calls), _ms(c.seconds), f"{c.seconds / total:.0%}", f"{c.bytes_moved:,}")
        rows.append((c.name, c.route, c.backend, *figures))
    print_table(rows, numeric=range(3, 7))


def _print_missing(missing: Sequence[MissingKernel], backend: str) -> None:
    if not missing:
        print(f"\nNo kernel is missing on {backend!r}.")
        return
    print("\nMissing kernels, costliest first. Write these next:\n")
    rows = [("kernel", "calls", "ms forwarded", "ms in all", "bytes moved", "why")]
    for m in missing:
        pieces = f"; forwarded pieces: {', '.join(m.forwarded_pieces)}"
        figures = (str(m.calls), _ms(m.forwarded_seconds), _ms(m.seconds), f"{m.bytes_moved:,}")
        rows.append((m.name, *figures, m.reason + pieces * bool(m.forwarded_pieces)))
    print_table(rows, numeric=range(1, 5))


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.3f}"


def _chrome_trace(records: Sequence[Record], backend: str) -> dict[str, Any]:
    """Complete events of the Trace Event Format, in microseconds. Pieces nest in their call."""
    zero = min((record.start for record in records), default=0)
    events = []
    for r, *ends in stretches(records):
        # Rounded at both ends, since a piece that outlasts its call by any amount is misdrawn.
        start, end = (round((moment - zero) * 1e6) for moment in ends)
        details = {"backend": r.backend, "reason": r.reason, "bytes_moved": r.bytes_moved}
        event = {"name": r.name, "cat": r.route, "ph": "X", "ts": start, "dur": end - start}
        events.append(event | {"pid": 1, "tid": 1, "args": {"route": r.route, **details}})
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"backend": backend}}
