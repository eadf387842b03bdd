"""The files that a command reads, and so must not write."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import kernelry as kr
from kernelry.cli.model_inputs import split_input
from kernelry.formats.tfjs.compression import stored_as

Sources = Iterator[tuple[str, Path]]


def sources_of_run(model: kr.Model, options: argparse.Namespace) -> Sources:
    """Each file, after a few words for what it is."""
    yield from (("an input", Path(split_input(model, item)[1])) for item in options.input)
    if options.image is not None:
        yield "an input", Path(options.image)
    for path in options.imports:
        yield from (("imported code", file) for file in (path, *path.rglob("*.py")))
    file = model_file(Path(options.model))
    yield "the model", file
    yield from (("one of the model's weight files", path) for path in weight_files(model, file))


def model_file(source: Path) -> Path:
    return stored_as(source / "model.json") if source.is_dir() else source


def weight_files(model: kr.Model, file: Path) -> list[Path]:
    """Those that `file` names. `model` was loaded from it, so it is known to be sound."""
    source = model._live_program().source
    if not file.is_file():
        return []
    if source is not None and source.format == "tfjs":
        manifest = json.loads(source.document)["weightsManifest"]
        paths = [PureWindowsPath(path) for group in manifest for path in group["paths"]]
        return [stored_as(file.parent.joinpath(*path.parts)) for path in paths]
    from kernelry.formats.onnx.messages import parse_model

    with file.open("rb") as stream:
        return [file.parent / location for location in {*_locations(parse_model(stream)[0])}]


def _locations(message: Any) -> Iterator[str]:
    """Tensors lie in attributes, subgraphs and functions too, so every field is searched."""
    for field, value in message.ListFields():
        if field.name == "external_data":
            yield from (entry.value for entry in value if entry.key == "location")
        elif field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _locations(child)
