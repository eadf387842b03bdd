"""List the backends, and say why any of them does not work."""

import argparse
from typing import Any

import kernelry as kr
from kernelry.cli.options import add_json_argument, print_json
from kernelry.cli.tables import print_table
from kernelry.engine.registry.backends import device_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_argument(parser)


def why_unavailable(name: str) -> str | None:
    """Start the backend. None if that works."""
    try:
        device_of(name)
    except kr.BackendError as error:
        return " ".join(str(error).split())
    return None


def run(options: argparse.Namespace) -> int:
    found = [_describe(name) for name in dict.fromkeys([kr.get_backend(), *kr.list_backends()])]
    if options.json:
        print_json(options, {"backends": found})
    else:
        print_table([("backend", "status", "details"), *map(_row, found)])
    return 0


def _describe(name: str) -> dict[str, Any]:
    reason = why_unavailable(name)
    return {
        "name": name,
        "default": name == kr.get_backend(),
        "works": reason is None,
        "reason": reason,
        "kernels": [] if reason else kr.list_kernels(name),
        "forward_to": None if reason else device_of(name).backend.forward_to,
    }


def _row(backend: dict[str, Any]) -> tuple[str, str, str]:
    label = backend["name"] + " (default)" * backend["default"]
    if not backend["works"]:
        return label, "unavailable", backend["reason"]
    onward = f", forwards to {backend['forward_to']}" if backend["forward_to"] else ""
    count = len(backend["kernels"])
    return label, "works", f"{count} kernel{'s' * (count != 1)}{onward}"
