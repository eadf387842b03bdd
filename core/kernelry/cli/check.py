"""Check a backend's kernels against NumPy in float64."""

import argparse
from dataclasses import asdict, replace

from kernelry.cli import imports
from kernelry.cli.options import (
    add_backend_argument,
    add_json_argument,
    add_precision_arguments,
    chosen_backend,
    chosen_precision,
    print_json,
    whole_number,
)
from kernelry.cli.progress import progress
from kernelry.engine.registry.backends import device_of
from kernelry.testing import KernelResult, Report
from kernelry.testing.runner import Checker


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
    precision = chosen_precision(options, backend, {})
    with progress(f"checking {backend}") as step:
        checker = Checker(device_of(backend), options.any_route, precision, options.seed, step)
        results = checker.report(options.kernels or None, options.compiled, hook_too=True).kernels
    preamble = "".join(f"{imports.as_code(path)}\n" for path in options.imports)
    report = Report(backend, tuple(_with_preamble(result, preamble) for result in results))
    if options.json:
        kernels = [asdict(result) | {"verdict": result.verdict} for result in report.kernels]
        print_json(options, {"backend": backend, "ok": bool(report), "kernels": kernels})
    else:
        print(report)
    return 0 if report else 1


def _with_preamble(result: KernelResult, preamble: str) -> KernelResult:
    failures = (replace(failure, code=preamble + failure.code) for failure in result.failures)
    return replace(result, failures=tuple(failures))
