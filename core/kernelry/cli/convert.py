"""Optimize a model, and write it as a TF.js graph model."""

import argparse
import os
from pathlib import Path

import kernelry as kr
from kernelry.cli.model_inputs import read_shapes
from kernelry.cli.sources import model_file, weight_files
from kernelry.engine.errors import ArgumentError
from kernelry.formats.tfjs.compression import json_text, stored_as


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", type=Path, metavar="SOURCE", help="an ONNX file, or a model.json or its folder"
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="for model.json and its shards")
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="NAME=1,3,224,224",
        help="the shape of an input that has free dimensions; repeat for each",
    )
    parser.add_argument(
        "--quantize", choices=("float16", "uint8"), help="store the weights in 16 or 8 bits"
    )


def run(options: argparse.Namespace) -> int:
    model, target = kr.load(options.source), options.folder / "model.json"
    if stored_as(target).exists():
        _check_replaceable(stored_as(target), model, model_file(options.source))
    model.save(options.folder, read_shapes(model, options.shape), quantize=options.quantize)
    print(f"Wrote {target}")
    return 0


def _check_replaceable(target: Path, model: kr.Model, source: Path) -> None:
    """Saving replaces `target`, and removes its shards unless a JSON file beside it names them."""
    if target.samefile(source):
        raise ArgumentError(f"{str(target)!r} is the source. Name another folder.")
    if source.name.endswith((".json", ".json.gz")) and source.parent.samefile(target.parent):
        return
    text = json_text(target.read_bytes())
    for file in map(Path.resolve, weight_files(model, source)):
        if target.parent.samefile(file.parent) and os.fsencode(f'"{file.name}"') in text:
            raise ArgumentError(
                f"{str(file)!r} holds the source's weights, and would be removed with the model "
                f"in {str(target.parent)!r}. Name another folder."
            )
