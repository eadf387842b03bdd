"""List the backends and their devices, and say why any of them does not work."""

import argparse
from typing import Any

import kernelry as kr
from kernelry.cli.options import add_json_argument, print_json
from kernelry.cli.tables import print_table
from kernelry.engine.registry.backends import device_of, devices_of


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
    found = [_describe(name) for name in kr.list_backends()]
    if not any(backend["default"] for backend in found):  # it is unknown, or an unlisted device
        found.append(_describe(kr.get_backend()))
    found.sort(key=lambda backend: not backend["default"])
    if options.json:
        print_json(options, {"backends": found})
    else:
        rows = [_row(x, backend) for backend in found for x in backend["devices"] or [backend]]
        print_table([("backend", "status", "details"), *rows])
    return 0


def _status(name: str) -> dict[str, Any]:
    reason = why_unavailable(name)
    return {
        "name": name,
        "default": name == kr.get_backend(),
        "works": reason is None,
        "reason": reason,
        "forward_to": None if reason else device_of(name).backend.forward_to,
    }


def _describe(name: str) -> dict[str, Any]:
    status = _status(name)
    listed = devices_of(name) if status["works"] and name in kr.list_backends() else {}
    devices = [_status(each) | {"description": text} for each, text in listed.items()]
    return status | {
        "default": any(each["default"] for each in (status, *devices)),
        "kernels": kr.list_kernels(name) if status["works"] else [],
        "devices": devices,
    }


def _row(device: dict[str, Any], backend: dict[str, Any]) -> tuple[str, str, str]:
    label = device["name"] + " (default)" * device["default"]
    described = f"{device['description']}: " if device.get("description") else ""
    if not device["works"]:
        return label, "unavailable", described + device["reason"]
    onward = f", forwards to {device['forward_to']}" if device["forward_to"] else ""
    count = len(backend["kernels"])
    return label, "works", f"{described}{count} kernel{'s' * (count != 1)}{onward}"
