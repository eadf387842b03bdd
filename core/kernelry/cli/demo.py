"""Run a MobileNet-shaped network on every working backend, and compare them."""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable

import numpy as np

import kernelry as kr
from kernelry.cli.backends import why_unavailable
from kernelry.cli.demo_network import IMAGE_SHAPE, MobileNet
from kernelry.cli.tables import print_table
from kernelry.engine.data.dtypes import Array

_ORACLE = "reference"
_TOLERANCE = 1e-4
_SECONDS_TIMED = 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(options: argparse.Namespace) -> int:
    with kr.use_backend(_ORACLE):
        print(
            f"A MobileNetV2 with seeded weights, on an image of shape {IMAGE_SHAPE}.\n", flush=True
        )
        rng = np.random.default_rng(0)
        network, image = MobileNet(rng), kr.asarray(rng.standard_normal(IMAGE_SHAPE, np.float32))
        expected = network(image).numpy()
    jitted = kr.jit(network)
    rows = [["backend", "first call", "time", "difference", "agreement", "routes"]]
    notes, status = [], 0
    for name in kr.list_backends():
        if reason := why_unavailable(name):
            notes.append(f"{name} is unavailable: {reason}")
            continue
        try:
            with kr.use_backend(name):
                agrees, cells = _measure(lambda: jitted(image).numpy(), expected)
            rows.append([name, *cells])
        except Exception as error:  # anyone's backend, which must not hide the others' results
            agrees = False
            notes.append(f"{name} failed: {type(error).__name__}: {error}")
        status |= not agrees
    print_table(rows)
    print(f"\nDifference is from the unoptimized network on {_ORACLE}, over its largest output.")
    for note in notes:
        print(note)
    return status


def _measure(predict: Callable[[], Array], expected: Array) -> tuple[bool, list[str]]:
    start = time.perf_counter()
    difference = float(np.abs(predict() - expected).max() / np.abs(expected).max())
    first = time.perf_counter() - start
    times: list[float] = []
    while sum(times) < _SECONDS_TIMED:
        start = time.perf_counter()
        predict()
        times.append(time.perf_counter() - start)
    with kr.profile() as profile:
        predict()
    routes = Counter(record.route for record in profile.records)
    agrees = difference <= _TOLERANCE
    return agrees, [
        f"{first:.2f} s",
        f"{statistics.median(times) * 1e3:.1f} ms",
        f"{difference:.1e}",
        "agrees" if agrees else "DIFFERS",
        ", ".join(f"{count} {route}" for route, count in routes.most_common()),
    ]
