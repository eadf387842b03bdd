"""Write a model as WebAssembly for a web page, or as an object file for a C program."""

import argparse
import warnings
from pathlib import Path

import kernelry as kr
from kernelry.cli.model_inputs import read_shapes
from kernelry.cli.progress import note, progress
from kernelry.formats.shrinking import QUANTIZATIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, metavar="MODEL", help="an ONNX file, or a model.json or its folder"
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="for the code and the weights")
    parser.add_argument("--target", required=True, help="wasm for the web, or native for C")
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="NAME=1,?",
        help="an input's shape, with ? for a length that stays free; repeat for each",
    )
    parser.add_argument(
        "--quantize", choices=QUANTIZATIONS, help="store the weights in 16 or 8 bits"
    )
    parser.add_argument("--name", default="model", help="the files' stem and the C prefix")
    parser.add_argument(
        "--outputs",
        action="extend",
        nargs="+",
        metavar="NAME",
        help="values to give in place of the model's outputs",
    )
    parser.add_argument(
        "--instructions", help="for native, such as avx2 or neon; the default is this machine's"
    )


def run(options: argparse.Namespace) -> int:
    model = kr.load(options.model)
    with progress("Exporting") as step, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        step(options.model.name)
        kr.export(
            model,
            options.folder,
            target=options.target,
            input_shapes=read_shapes(model, options.shape, free=True),
            quantize=options.quantize,
            name=options.name,
            outputs=options.outputs,
            instructions=options.instructions,
        )
    for warning in caught:
        note(str(warning.message).rstrip("."))
    print(f"Wrote {options.folder}")
    return 0
