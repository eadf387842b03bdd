"""Run a model on arrays or on a picture."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np

import kernelry as kr
from kernelry.cli.arrays import write_arrays
from kernelry.cli.files import check_destination
from kernelry.cli.model_inputs import add_input_arguments, read_inputs
from kernelry.cli.options import add_backend_argument, chosen_backend, whole_number
from kernelry.cli.progress import note
from kernelry.cli.sources import sources_of_run
from kernelry.cli.tables import print_table
from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import Spec
from kernelry.engine.errors import ArgumentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="an ONNX file, or a model.json or its folder"
    )
    add_input_arguments(parser)
    parser.add_argument(
        "--top", type=whole_number(1), metavar="N", help="print the N likeliest classes"
    )
    parser.add_argument("--output", type=Path, metavar="FILE.npz", help="save every output")
    add_backend_argument(parser)


def run(options: argparse.Namespace) -> int:
    model = kr.load(options.model, backend=chosen_backend(options))
    if options.output is not None:
        check_destination("--output", options.output, sources_of_run(model, options))
    given = _without_containers(model.run(read_inputs(model, options)), model)
    results = {name: _as_array(result) for name, result in given.items()}
    if options.output is not None:
        write_arrays(results, options.output)
    if options.top is None:
        print_table([_summary(name, array) for name, array in results.items()])
    else:
        labels = {name: [*y[0]] for name, y in given.items() if isinstance(y, list) and y}
        _print_top(results, labels, options.top)
    return 0


def _without_containers(given: Mapping[str, Any], model: kr.Model) -> dict[str, Any]:
    """A sequence's arrays become `name[0]` and so on."""
    results = {}
    for name, result in given.items():
        if name in model._decoders or isinstance(result, np.ndarray):
            results[name] = result
        elif result:
            results |= {f"{name}[{i}]": item for i, item in enumerate(result)}
        else:
            note(f"the output {name!r} is empty")
    return results


def _as_array(result: Any) -> Array:
    """ZipMap's dicts as a matrix, and strings in a form that `numpy.load` reads without pickle."""
    if isinstance(result, list):
        return np.array([[*row.values()] for row in result], np.float32)
    return np.asarray(result, str if result.dtype == object else None)


def _summary(name: str, array: Array) -> tuple[str, str, str]:
    spread = ""
    if array.dtype.kind == "U":
        return (
            name,
            f"str{list(array.shape)}",
            shorten(", ".join(map(repr, array.ravel().tolist())), 60),
        )
    if array.size and array.dtype.kind != "c":
        with np.errstate(all="ignore"):
            low, mean, high = array.min(), array.mean(dtype=np.float64), array.max()
        spread = f"min {low:.6g}, mean {mean:.6g}, max {high:.6g}"
    return name, str(Spec(array.shape, array.dtype)), spread


def _print_top(results: Mapping[str, Array], labels: Mapping[str, list[Any]], count: int) -> None:
    scores = {name: rows for name, array in results.items() if (rows := _scores(array)) is not None}
    if not scores:
        listed = ", ".join(f"{name!r} {Spec(y.shape, y.dtype)}" for name, y in results.items())
        raise ArgumentError(
            f"--top needs an output of floats shaped [batch, classes], but the model gave {listed}."
        )
    for name, rows in scores.items():
        for i, row in enumerate(_probabilities(rows)):
            if len(scores) > 1 or len(rows) > 1:
                print(f"{name}[{i}]")
            best = np.argsort(-row, kind="stable")[:count]
            classes = labels.get(name, range(len(row)))
            print_table([(f"class {classes[k]}", f"probability {row[k]:.3f}") for k in best])


def _scores(array: Array) -> Array | None:
    """The output as [batch, classes], if it is that apart from axes of length 1."""
    rows = np.atleast_2d(array)
    if array.dtype.kind != "f" or array.size == 0 or sum(n > 1 for n in rows.shape[1:]) != 1:
        return None
    return rows.reshape(len(rows), -1).astype(np.float64)


def _probabilities(rows: Array) -> Array:
    with np.errstate(all="ignore"):
        if (rows >= 0).all() and np.allclose(rows.sum(axis=1), 1, rtol=0, atol=2e-3):
            return rows
    return kr.nn.softmax(rows).numpy()
