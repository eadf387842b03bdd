"""Run a model beside cpu, and name the first node that diverges."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import kernelry as kr
from kernelry.cli.model_inputs import add_model_arguments, read_or_make_inputs
from kernelry.cli.options import (
    add_backend_argument,
    add_json_argument,
    add_precision_arguments,
    chosen_backend,
    chosen_precision,
    print_json,
)
from kernelry.cli.progress import progress
from kernelry.cli.tables import print_table
from kernelry.engine.data.spec import map_inputs
from kernelry.formats.containers import flattened
from kernelry.formats.noise import keys_of_run
from kernelry.graph import Graph, Value
from kernelry.graph.constants import encoding
from kernelry.ops.quantized.blocks import MATMUL_NBITS
from kernelry.ops.quantized.levels import DEQUANTIZE
from kernelry.testing.divergence import MODEL_TOLERANCES, Comparison, Divergence, LayerError, rounds

_READ_LEVELS = (DEQUANTIZE, MATMUL_NBITS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_backend_argument(parser)
    add_precision_arguments(parser)
    parser.add_argument(
        "--layers",
        action="store_true",
        help="list each layer's error, as is done anyway below float32",
    )
    add_json_argument(parser)


def run(options: argparse.Namespace) -> int:
    backend = chosen_backend(options)
    reference = "reference" if backend == "cpu" else "cpu"
    model = kr.load(options.model, backend=reference)
    feeds = read_or_make_inputs(model, options)
    precision = chosen_precision(options, backend, MODEL_TOLERANCES)
    with progress(f"comparing {backend} with {reference}") as step:
        step("tracing")
        graph = model.trace(feeds)
        if is_narrow := _is_narrow(graph):
            # Its kernels then depend on what the backend computes in.
            graph = kr.load(options.model, backend=backend).trace(feeds)
        count = len(graph.nodes)
        inputs = [x.numpy() for x in flattened(*model._signature.bind(feeds, copy=False))[0]]
        if model._is_random:
            inputs.append(keys_of_run(0).numpy())
        outcome = Comparison(graph, inputs, backend, reference, precision).run(
            lambda index, node: step(f"{node.op}, node {index + 1} of {count}")
        )
    found, on_device = outcome.divergence, outcome.on_device
    if outcome.layers and not options.json and (is_narrow or options.stored_as or options.layers):
        _print_layers(outcome.layers)
    if options.json:
        result = {
            "backend": backend,
            "reference": reference,
            "nodes": count,
            "on_device": on_device,
            "ok": bool(outcome),
            "divergence": found and _as_json(found),
            "layers": [asdict(layer) for layer in outcome.layers],
        }
        print_json(options, result)
    elif found:
        print(
            f"{backend!r} first diverges from {reference!r} at node {found.index + 1} of {count}."
        )
        _explain(found, backend)
    elif not on_device:
        print(f"Nothing ran on {backend!r}, so nothing was compared. {_why_idle(graph)}")
    elif on_device < count:
        print(
            f"{backend!r} agrees with {reference!r}, alone and together, on the {on_device} of "
            f"{count} nodes that it ran. `kernelry profile` shows where the others go."
        )
    else:
        print(f"{backend!r} agrees with {reference!r} on all {count} nodes, alone and together.")
    return 0 if outcome else 1


def _is_narrow(graph: Graph) -> bool:
    values = (value for node in graph.nodes for value in node.operands())
    has_halves = any(
        value.dtype == kr.float16 or (value._storage and "float16" in encoding(value._storage))
        for value in values
    )
    return has_halves or any(rounds(node) or node.op in _READ_LEVELS for node in graph.nodes)


def _print_layers(layers: Sequence[LayerError]) -> None:
    rows = [("node", "kernel", "result", "largest error", "signal to noise, dB", "")]
    for e in layers:
        figures = f"{e.largest:.3g}", "exact" if e.largest == 0 else f"{e.signal_to_noise:.1f}"
        rows.append((str(e.node), e.kernel, e.result, *figures, "" if e.agrees else "wrong"))
    print_table(rows, numeric=(0, 3, 4))
    print()


def _why_idle(graph: Graph) -> str:
    if not graph.nodes:
        return "Once optimized, the model computes nothing from its inputs. Use another model."
    if not any(value.spec.size for node in graph.nodes for value in node.outputs):
        return "Every result is empty. Give inputs that have elements."
    return "Every node was forwarded: `kernelry profile` says why, and names the kernels to write."


def _as_json(found: Divergence) -> dict[str, Any]:
    def described(value: Value) -> dict[str, Any]:
        return {"shape": value.shape, "dtype": value.dtype, "constant": value.is_constant}

    return {
        "node": found.index + 1,
        "kernel": found.node.op,
        "inputs": map_inputs(described, found.node.inputs),
        "attrs": dict(found.node.attrs),
        "outputs": [described(value) for value in found.node.outputs],
        "problem": found.problem,
        "alone": found.alone,
        "ran": [{"kernel": r.name, "backend": r.backend, "route": r.route} for r in found.records],
    }


def _explain(found: Divergence, backend: str) -> None:
    node = found.node
    rows = [("kernel", node.op)]
    for name, given in node.inputs.items():
        values = given if isinstance(given, tuple) else (given,)
        rows.append((name, ", ".join(f"{v.spec}{' constant' * v.is_constant}" for v in values)))
    rows += [(name, str(value)) for name, value in node.attrs.items()]
    rows.append(("result", ", ".join(str(value.spec) for value in node.outputs)))
    native = dict.fromkeys(
        r.name + " (compiled)" * (r.reason == "compiled")
        for r in found.records
        if (r.backend, r.route) == (backend, "native")
    )
    if native:
        rows.append(("ran as", ", ".join(native)))
    print()
    print_table([*rows, ("problem", found.problem)])
    if not found.alone:
        print(
            "\nEach node is right alone; this one is wrong in one plan with those before it. "
            "Look at fusion, reused buffers and kernels that write to an input."
        )
