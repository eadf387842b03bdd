"""Optimize a model, and write it as a TF.js graph model."""

import argparse
from pathlib import Path

import kernelry as kr
from kernelry.cli.model_inputs import read_shapes
from kernelry.engine.errors import ArgumentError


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
    source, target = options.source, options.folder / "model.json"
    model = kr.load(source)
    if target.exists() and target.samefile(source / "model.json" if source.is_dir() else source):
        raise ArgumentError(f"{str(target)!r} is the source. Name another folder.")
    model.save(options.folder, read_shapes(model, options.shape), quantize=options.quantize)
    print(f"Wrote {target}")
    return 0
