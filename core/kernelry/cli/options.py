"""The options that several commands share."""

import argparse
import json
import math
from collections.abc import Callable
from typing import Any, Protocol

import kernelry as kr
from kernelry.engine.errors import ArgumentError
from kernelry.engine.registry.backends import device_of
from kernelry.testing.comparison import TOLERANCES, Precision

_INEXACT = [dtype.name for dtype in TOLERANCES]


def whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return parse


def add_backend_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        metavar="NAME",
        help="one of `kernelry backends`, such as gpu or gpu:1; by default the one that --import "
        "adds, or else $KERNELRY_BACKEND, or else cpu",
    )


def chosen_backend(options: argparse.Namespace) -> str:
    """The backend's name, once it has started."""
    added: list[str] = options.added_backends
    if options.backend is None and len(added) > 1:
        raise ArgumentError(f"--import adds {' and '.join(added)}. Choose one with --backend.")
    default = added[0] if added else kr.get_backend()
    return device_of(default if options.backend is None else options.backend).name


class _Arguments(Protocol):
    """A parser, or a group in one."""

    def add_argument(self, name: str, /, *, action: str, help: str) -> object: ...


def add_json_argument(parser: _Arguments) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def print_json(options: argparse.Namespace, result: dict[str, Any]) -> None:
    print(json.dumps(_plain(result), indent=2), file=options.stdout)


def _plain(value: Any) -> Any:
    """JSON has no dtypes, complex numbers or infinities, so those become strings."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if isinstance(value, int | str | None) else str(value)


def add_precision_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance",
        action="append",
        default=[],
        type=_tolerance,
        metavar="[DTYPE=]ERROR",
        help="the relative error allowed, for float32 unless a dtype is named; repeatable",
    )
    parser.add_argument(
        "--stored-as",
        choices=("float16", "float32"),
        help="the narrower dtype in which the device keeps floats",
    )
    parser.add_argument(
        "--levels",
        type=whole_number(0),
        default=1,
        metavar="N",
        help="how far a quantized result may be off (1); int32 sums must be exact",
    )


def chosen_precision(
    options: argparse.Namespace, backend: str, defaults: dict[str, float]
) -> Precision:
    tolerances, has_nan = defaults | dict(options.tolerance), device_of(backend).backend.has_nan
    return Precision(tolerances, options.stored_as, options.levels, has_nan)


def _tolerance(text: str) -> tuple[str, float]:
    dtype, _, number = text.rpartition("=")
    try:
        error = float(number)
    except ValueError:
        error = math.nan
    if (dtype or "float32") not in _INEXACT or not 0 <= error < math.inf:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not like 1e-2 or float32=1e-2, with one of {', '.join(_INEXACT)}"
        )
    return dtype or "float32", error
