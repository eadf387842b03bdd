"""The course of an export: check the arguments, ask the backend for the files, and write them."""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from kernelry.engine.data.dims import Length, Symbols
from kernelry.engine.errors import ArgumentError, ModelError, choices
from kernelry.engine.execution.scope import changed
from kernelry.engine.flags import flags
from kernelry.engine.registry.backend import Backend
from kernelry.engine.registry.backends import class_of, device_of, names_a_backend
from kernelry.exporting import weights
from kernelry.exporting.compilable import compilable
from kernelry.exporting.folder import check_folder, write_folder
from kernelry.exporting.request import ExportRequest, ExportVariant
from kernelry.exporting.sources import GraphSource, ModelSource
from kernelry.exporting.variants import BACKEND, Traced, search
from kernelry.formats.shrinking import QUANTIZATIONS
from kernelry.graph.collector import collector_paused
from kernelry.graph.ir import Graph
from kernelry.model.model import Model
from kernelry.ops.arguments import one_of

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")


def write(
    given: Model | Graph,
    folder: str | os.PathLike[str],
    target: str,
    input_shapes: Any,
    quantize: str | None,
    name: str,
    outputs: Sequence[str] | None,
    instructions: str | None,
) -> None:
    if not isinstance(given, Model | Graph):
        raise ArgumentError(
            f"export: source is a {type(given).__name__}. Pass what kr.load gives, or a function's "
            "graph, as in kr.graph.trace(f, *arguments)."
        )
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ArgumentError(f"export: folder is {folder!r}. Pass the path of a folder.")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ArgumentError(f"export: name is {name!r}. Use up to 100 letters, digits and _.")
    if quantize is not None:
        one_of("export", "quantize", quantize, QUANTIZATIONS)
    backend_name, backend = _backend_for(target)
    try:
        check_folder(Path(folder), name)
        kind: Any = ModelSource if isinstance(given, Model) else GraphSource
        source = kind(given, {} if input_shapes is None else input_shapes, outputs)
        variants = partial(_variants, source, weights.Constants(quantize))
        request = ExportRequest(
            name,
            source.inputs,
            source.outputs,
            [*source.lengths],
            instructions,
            quantize,
            variants,
            weights.Expansions(),
        )
        with changed(backend=backend_name), flags.override(check_numerics=False):
            files = backend.export(request)
        write_folder(Path(folder), files)
    except (ModelError, OSError) as error:
        reason = f"{error.strerror}." if isinstance(error, OSError) and error.strerror else error
        raise ModelError(f"Cannot export to {os.fspath(folder)!r}: {reason}") from None


def _backend_for(target: Any) -> tuple[str, Backend]:
    name = "cpu" if target == "native" else target
    # The class is asked first, or the error would be to install a driver that cannot help.
    if names_a_backend(name) and (
        (class_of(name) or type(device_of(name).backend)).export is not Backend.export
    ):
        device = device_of(name)
        return device.name, device.backend
    raise ArgumentError(f"export: target is {target!r}. {choices(target, ('wasm', 'native'))}")


def _variants(
    source: ModelSource | GraphSource, constants: weights.Constants, build: Callable[[Graph], Any]
) -> list[ExportVariant]:
    def traced(symbols: Symbols, lengths: Sequence[Length]) -> Traced:
        graph = source.graph(symbols, lengths)
        symbols.asker = BACKEND
        graph, scalars = compilable(graph, constants)
        return graph, scalars, build(graph)

    with collector_paused():
        return search(source.lengths, traced, source.refusal)
