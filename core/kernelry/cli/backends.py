"""List the backends, and say why any of them does not work."""

import argparse

import kernelry as kr
from kernelry.cli.tables import print_table
from kernelry.engine.backends import device_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def why_unavailable(name: str) -> str | None:
    """Start the backend. None if that works."""
    try:
        device_of(name)
    except kr.BackendError as error:
        return " ".join(str(error).split())
    return None


def run(options: argparse.Namespace) -> int:
    rows = [("backend", "status", "details")]
    for name in dict.fromkeys([kr.get_backend(), *kr.list_backends()]):
        label = f"{name} (default)" if name == kr.get_backend() else name
        if reason := why_unavailable(name):
            rows.append((label, "unavailable", reason))
        else:
            onward = device_of(name).backend.forward_to
            details = f"{len(kr.list_kernels(name))} kernels"
            rows.append((label, "works", f"{details}, forwards to {onward}" if onward else details))
    print_table(rows)
    return 0
