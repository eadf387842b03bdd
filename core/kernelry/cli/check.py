"""Check a backend's kernels against NumPy in float64."""

import argparse
from dataclasses import asdict, replace

from kernelry.cli import imports
from kernelry.cli.options import (
    add_backend_argument,
    add_json_argument,
    add_precision_arguments,
    chosen_backend,
    print_json,
    whole_number,
)
from kernelry.cli.progress import progress
from kernelry.engine.op_registry import op_named
from kernelry.testing import KernelResult, Report, check_backend
from kernelry.testing.runner import default_kernels, has_hook


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help="check only these")
    add_backend_argument(parser)
    parser.add_argument(
        "--any-route", action="store_true", help="check every op, decomposed or forwarded too"
    )
    parser.add_argument("--compiled", action="store_true", help="check only the compile hook")
    add_precision_arguments(parser)
    parser.add_argument("--seed", type=whole_number(0), default=0, help="for the samples")
    add_json_argument(parser)


def run(options: argparse.Namespace) -> int:
    backend = chosen_backend(options)
    checks = _checks(backend, options)
    results: list[KernelResult] = []
    with progress(f"checking {backend}") as step:
        for i, (name, compiled) in enumerate(checks):
            step(f"{name}, {i + 1} of {len(checks)}")
            results += check_backend(
                backend,
                [name],
                any_route=options.any_route,
                compiled=compiled,
                tolerances=dict(options.tolerance),
                stored_as=options.stored_as,
                seed=options.seed,
            ).kernels
    preamble = "".join(f"{imports.as_code(path)}\n" for path in options.imports)
    report = Report(backend, tuple(_with_preamble(result, preamble) for result in results))
    if options.json:
        kernels = [asdict(result) | {"verdict": result.verdict} for result in report.kernels]
        print_json(options, {"backend": backend, "ok": bool(report), "kernels": kernels})
    else:
        print(report)
    return 0 if report else 1


def _checks(backend: str, options: argparse.Namespace) -> list[tuple[str, bool]]:
    """Each kernel to check, and whether through the compile hook."""
    named = [op_named(name).name for name in options.kernels]
    names = named or default_kernels(backend, options.any_route, options.compiled)
    checks = [(name, options.compiled) for name in names]
    if not options.compiled and has_hook(backend):
        accepted = default_kernels(backend, any_route=False, compiled=True)
        checks += [(name, True) for name in accepted if not named or name in named]
    return checks


def _with_preamble(result: KernelResult, preamble: str) -> KernelResult:
    failures = (replace(failure, code=preamble + failure.code) for failure in result.failures)
    return replace(result, failures=tuple(failures))
