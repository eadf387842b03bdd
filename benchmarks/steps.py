"""Each step of a model's plan against the core's peaks, largest shortfall first: `steps.py MODEL`.

With `--kinds`, the steps of all the models are summed up by their kind.

A step's bound is its multiply-adds at the peak, or its weights at the speed of memory, whichever
is longer. A step can beat it where the last-level cache holds the weights, or if it multiplies
bytes: the peak is that of float32.
"""

import argparse
import statistics
from collections import Counter
from pathlib import Path
from unittest import mock

import kernelry as kr
import kernelry_cpu.backend
import peaks
from kernelry_cpu.program.program import Step
from kernelry_cpu.program.views import View
from models import seeded_inputs

_RUNS = 15


def timed_steps(model: kr.Model, feeds: dict) -> list[tuple[str, Step | None, float]]:
    """Each record's name, its step if it is in a plan, and its median seconds."""
    steps: list[Step] = []
    lower = kernelry_cpu.backend.lower

    def noting_steps(*arguments: object, **options: object) -> object:
        program = lower(*arguments, **options)
        steps.extend(program.steps)
        return program

    with mock.patch.object(kernelry_cpu.backend, "lower", noting_steps):
        model.run(feeds)
    runs = []
    for _ in range(_RUNS):
        with kr.profile() as profile:
            model.run(feeds)
        runs.append(profile.records)
    remaining = iter(steps)
    return [
        (
            same[0].name,
            next(remaining) if same[0].reason == "compiled" else None,
            statistics.median(record.seconds for record in same),
        )
        for same in zip(*runs, strict=True)
    ]


def weight_bytes(step: Step) -> int:
    views = {view.buffer: view for view in step.arguments if isinstance(view, View)}.values()
    given = sum(view.dtype.itemsize * view.size for view in views if view.buffer.is_given)
    # A lookup reads only some rows of its table.
    return given if step.multiply_adds else 0


def kind_of(name: str, step: Step | None) -> str:
    if step is None or not step.multiply_adds:
        return "All else"
    if "Winograd" in step.detail:
        return "Winograd, counting only the multiplications that it does"
    if ";" in step.detail:
        return "Chains of a window and the products around it"
    if "attention" in step.detail:
        return "Attention, with its softmax"
    if "Depthwise" in name:
        return "A depthwise convolution alone"
    _, rows, terms, _ = map(int, step.detail.split(",")[0].split(" x "))
    if rows < 8:
        return "Products of few rows"
    return f"Products that sum {'128 terms or more' if terms >= 128 else 'fewer terms'}"


def print_kinds(steps: list[tuple[str, Step | None, float]], peak: float) -> None:
    times, work = Counter(), Counter()
    for name, step, seconds in steps:
        times[kind_of(name, step)] += seconds
        work[kind_of(name, step)] += step.multiply_adds if step else 0
    print("| Steps | Of the time | Of the multiply-add peak |\n|---|---|---|")
    for kind, seconds in times.most_common():
        print(f"| {kind} | {seconds / times.total():.1%} | {work[kind] / peak / seconds:.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--kinds", action="store_true")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--top", type=int, default=20, help="0 for all, in the plan's order")
    options = parser.parse_args()
    kr.flags.num_threads, steps = options.threads, []
    for model in map(kr.load, options.models):
        steps += timed_steps(model, seeded_inputs(model, options.batch))
    arithmetic, memory = peaks.rates()
    arithmetic *= options.threads
    if options.kinds:
        print_kinds(steps, arithmetic)
        return
    rows = []
    for number, (name, step, seconds) in enumerate(steps):
        computing = step.multiply_adds / arithmetic if step else 0
        reading = weight_bytes(step) / memory if step else 0
        shortfall = seconds - max(computing, reading)
        cells = [number, name, step.detail if step else "outside plans", f"{seconds * 1e6:.0f}"]
        cells += [f"{computing / seconds:.0%}", f"{reading / seconds:.0%}"]
        rows.append((shortfall, [*cells, f"{shortfall * 1e6:.0f}"]))
    total, shortfall = sum(seconds for *_, seconds in steps), sum(row[0] for row in rows)
    print(peaks.summary(arithmetic, memory))
    in_numpy = sum(seconds for _, step, seconds in steps if step is None) / total
    print(f"{len(rows)} steps take {total * 1e3:.2f} ms, {shortfall * 1e3:.2f} over their bounds.")
    print(f"{in_numpy:.1%} of the time is outside plans.\n")
    print("| Step | Kernel | Work | µs | Of peak | Of bandwidth | µs over |\n" + "|---" * 7 + "|")
    if options.top:
        rows = sorted(rows, key=lambda row: -row[0])[: options.top]
    for _, cells in rows:
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
