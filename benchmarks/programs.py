"""Time NumPy-style programs under `kr.jit` against NumPy and `jax.jit`, all on one core.

It exits with an error if an answer differs or a kernel ran outside generated code.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

# These pin NumPy's BLAS to slower kernels.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
# XLA starts a thread for each core that the process may use.
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
# By default it leaves half of an AVX-512 vector unused.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false --xla_cpu_prefer_vector_width=512"
)

import jax
import jax.numpy as jnp
import numpy as np
from threadpoolctl import threadpool_limits

import kernelry as kr
from numpy_programs import PROGRAMS, Program
from timing import interleave, processor, require_agreement

Run = Callable[[], Any]
PEERS = ("NumPy", "JAX")
COLUMNS = (
    *("Program", "Steps", "kernelry, ms", "NumPy, ms", "JAX, ms"),
    *("Speed over NumPy", "Target", "Speed over JAX"),
)
# Of the largest element. Sums of millions of terms differ by their order.
_TOLERANCE = 1e-11
_PROFILED_RUNS = 7


def contenders(program: Program) -> dict[str, Run]:
    """Each has its inputs in its own memory already, and leaves its results there."""
    arrays = program.inputs()
    in_jax, on_device = jax.jit(partial(program.function, jnp)), jax.device_put(arrays)
    return {
        "kernelry": partial(kr.jit(partial(program.function, kr)), *map(kr.asarray, arrays)),
        "NumPy": partial(program.function, np, *arrays),
        "JAX": lambda: jax.block_until_ready(in_jax(*on_device)),
    }


def results_of(run: Run) -> list[np.ndarray]:
    results = run()
    return [np.asarray(y) for y in (results if isinstance(results, tuple) else (results,))]


def require_numpy_answers(name: str, runs: dict[str, Run]) -> None:
    expected = results_of(runs["NumPy"])
    for who in ("kernelry", "JAX"):
        for got, want in zip(results_of(runs[who]), expected, strict=True):
            if got.dtype != want.dtype:
                raise SystemExit(f"{name} in {who}: the result is {got.dtype}, not {want.dtype}.")
            if want.dtype.kind == "f":
                require_agreement(f"{name} in {who}", got, want, _TOLERANCE)
            elif not np.array_equal(got, want):
                raise SystemExit(f"{name} in {who}: the integers differ from NumPy's.")


def require_one_core(name: str, runs: dict[str, Run]) -> None:
    for who, run in runs.items():
        wall, cpu = time.perf_counter(), time.process_time()
        while time.perf_counter() < wall + 0.1:
            run()
        cores = (time.process_time() - cpu) / (time.perf_counter() - wall)
        if cores > 1.1:
            raise SystemExit(f"{name}: {who} used {cores:.1f} cores. Hold this process to one.")


def profiled_steps(run: Run) -> list[tuple[str, bool, float]]:
    """Each step's kernel, whether it ran in generated code, and its median seconds."""
    runs = []
    for _ in range(_PROFILED_RUNS):
        with kr.profile() as profile:
            run()
        runs.append(profile.records)
    return [
        (
            same[0].name,
            all((r.backend, r.reason) == (kr.get_backend(), "compiled") for r in same),
            statistics.median(r.seconds for r in same),
        )
        for same in zip(*runs, strict=True)
    ]


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")


def against(speed: float, target: float) -> str:
    return f"{target:g}" if speed >= target else f"{target:g}, missed"


def parsed_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", help=f"by default all: {', '.join(PROGRAMS)}")
    parser.add_argument("--backend", choices=["cpu", "wasm"], default="cpu")
    parser.add_argument("--seconds", type=float, default=3.0, help="of timing, for each program")
    parser.add_argument("--steps", action="store_true", help="also print the time of each step")
    options = parser.parse_args()
    if unknown := [name for name in options.programs if name not in PROGRAMS]:
        parser.error(f"no program is named {unknown[0]}. Choose from {', '.join(PROGRAMS)}.")
    return options


def main() -> None:
    options = parsed_options()
    kr.set_backend(options.backend)
    kr.flags.num_threads = 1
    threadpool_limits(1)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    # Handing each call to another thread gains nothing on one core.
    jax.config.update("jax_cpu_enable_async_dispatch", False)

    target = f" ({kr.flags.cpu_target})" if options.backend == "cpu" else ""
    versions = f"NumPy {np.__version__}, JAX {jax.__version__}"
    print(f"{processor()}, {options.backend}{target}, {versions}\n")
    print_header(*COLUMNS)
    speeds, steps = [], {}
    for name in options.programs or PROGRAMS:
        runs = contenders(PROGRAMS[name])
        require_numpy_answers(name, runs)
        require_one_core(name, runs)
        steps[name] = profiled_steps(runs["kernelry"])
        timings = interleave(runs, options.seconds)
        over_numpy, over_jax = (timings.ratio(peer, "kernelry") for peer in PEERS)
        speeds.append((over_numpy, over_jax))
        times = [f"{timings.median(who) * 1e3:.2f}" for who in runs]
        verdict = against(over_numpy, PROGRAMS[name].target)
        print_row(name, len(steps[name]), *times, f"{over_numpy:.2f}", verdict, f"{over_jax:.2f}")
    over_numpy, over_jax = map(statistics.geometric_mean, zip(*speeds, strict=True))
    print(
        f"\nGeometric means: {over_numpy:.2f} of NumPy's speed and {over_jax:.2f} of JAX's", end=""
    )
    print("." if options.programs else f" (target {against(over_jax, 1)}).")

    if options.steps:
        print()
        print_header("Program", "Step", "Kernel", "Generated", "µs")
        for name, rows in steps.items():
            for number, (kernel, generated, seconds) in enumerate(rows):
                print_row(name, number, kernel, "yes" if generated else "no", round(seconds * 1e6))
    require_generated_code(steps)


def require_generated_code(steps: dict[str, list[tuple[str, bool, float]]]) -> None:
    faults = []
    for name, rows in steps.items():
        outside = sorted({kernel for kernel, generated, _ in rows if not generated})
        if outside or not rows:
            faults.append(f"  {name}: {', '.join(outside) or 'no step was recorded'}")
    if faults:
        raise SystemExit("\n".join(["\nThese kernels ran outside generated code:", *faults]))
    print("\nEvery step ran in generated code.")


if __name__ == "__main__":
    main()
