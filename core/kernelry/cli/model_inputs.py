"""The options that give a model its inputs."""

import argparse
import os
from typing import Any

import numpy as np

import kernelry as kr
from kernelry.cli.arrays import read_arrays
from kernelry.cli.images import NORMALIZATIONS, channel_axis, read_image
from kernelry.cli.options import whole_number
from kernelry.cli.progress import note
from kernelry.engine.data.dtypes import Array
from kernelry.engine.errors import ArgumentError, choices
from kernelry.formats.program import TensorInfo


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="NAME=FILE.npy",
        help="an input array; repeat for each input. NAME= may be left out if there is only one, "
        "and for an .npz file that names its arrays",
    )
    parser.add_argument("--image", metavar="FILE", help="a picture, resized to the model's input")
    parser.add_argument(
        "--normalize",
        choices=NORMALIZATIONS,
        help="scale the picture to 0..1 (unit, the default), to -1..1 (signed), "
        "by ImageNet's mean and deviation, or leave it at 0..255 (none)",
    )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """For a command that makes up the inputs that it is not given."""
    parser.add_argument("model", metavar="MODEL", help="a model's file")
    add_input_arguments(parser)
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="NAME=1,3,224,224",
        help="the shape of a seeded input that has free dimensions; repeat for each",
    )
    parser.add_argument("--seed", type=whole_number(0), default=0, help="for seeded inputs")


def read_or_make_inputs(model: kr.Model, options: argparse.Namespace) -> dict[str, Array]:
    """What the options give, and seeded arrays for the model's other inputs."""
    given = options.input or options.image is not None or options.normalize
    feeds = read_inputs(model, options) if given else {}
    shapes, rng = read_shapes(model, options.shape), np.random.default_rng(options.seed)
    for name in shapes.keys() & feeds.keys():
        raise ArgumentError(f"The input {name!r} is given, so it has a shape. Drop its --shape.")
    unfed = [info for info in _array_inputs(model) if info.name not in feeds]
    shapes |= _declared_shapes([info for info in unfed if info.name not in shapes])
    return feeds | {info.name: _seeded(rng, info, shapes[info.name]) for info in unfed}


def _array_inputs(model: kr.Model) -> list[TensorInfo]:
    """An optional sequence stays empty."""
    for info in model.inputs:
        if info.kind == "sequence":
            raise ArgumentError(
                f"The model takes {info}, and a command can pass only arrays. "
                "Pass a list to model.run in Python."
            )
    return [info for info in model.inputs if "sequence" not in info.kind]


def read_shapes(model: kr.Model, items: list[str], free: bool = False) -> dict[str, Any]:
    """The values of --shape, by input. If lengths may stay `free`, "?" gives None."""
    shapes, names = {}, [info.name for info in model.inputs]
    for item in items:
        name, separator, text = item.rpartition("=")
        if not separator:
            name = _only_input(model, f"--shape {item} names no input", "1,3,224,224")
        if name not in names:
            raise ArgumentError(f"--shape: the model has no input {name!r}. {choices(name, names)}")
        if name in shapes:
            raise ArgumentError(f"--shape gives {name!r} twice. Give each input once.")
        lengths = [length.strip() for length in text.split(",")] if text else []
        if not all(length.isdecimal() or (free and length == "?") for length in lengths):
            raise ArgumentError(f"--shape {item}: use whole numbers, as in {name}=1,3,224,224.")
        shapes[name] = tuple(None if length == "?" else int(length) for length in lengths)
    return shapes


def _declared_shapes(infos: list[TensorInfo]) -> dict[str, tuple[int, ...]]:
    """A free first axis is a batch, and gets 1. Other free lengths decide too much to guess."""

    def filled(info: TensorInfo) -> tuple[int, ...]:
        lengths = (1, 3, 224, 224) if info.shape is None else info.shape
        return tuple((64 if i else 1) if n is None else n for i, n in enumerate(lengths))

    if free := [info for info in infos if info.shape is None or None in info.shape[1:]]:
        example = " ".join(f"--shape {x.name}={','.join(map(str, filled(x)))}" for x in free)
        raise ArgumentError(
            f"There are free dimensions in {', '.join(map(str, free))}. Fix them, as in: {example}"
        )
    return {info.name: filled(info) for info in infos}


def _seeded(rng: np.random.Generator, info: TensorInfo, shape: tuple[int, ...]) -> Array:
    dtype = np.dtype(np.float32) if info.dtype is None else info.dtype
    try:
        if dtype.kind in "fc":
            return np.asarray(rng.standard_normal(shape), dtype)
        # Bytes are pixels. Other integers index tables or are masks, where 0 and 1 are safe.
        return np.asarray(rng.integers(0, 256 if dtype == np.uint8 else 2, shape), dtype)
    except ValueError as error:
        raise ArgumentError(f"Cannot make {info.name!r} with shape {shape}: {error}") from None


def read_inputs(model: kr.Model, options: argparse.Namespace) -> dict[str, Array]:
    feeds: dict[str, Array] = {}
    for item in options.input:
        for name, array in _arrays_of(model, *split_input(model, item)).items():
            if name in feeds:
                raise ArgumentError(f"--input gives {name!r} twice. Give each input once.")
            feeds[name] = array
    unfed = [info for info in _array_inputs(model) if info.name not in feeds]
    if options.image is not None:
        images = [info for info in unfed if channel_axis(info) is not None]
        if len(images) != 1:
            raise ArgumentError(
                "--image needs exactly one input left that is NCHW or NHWC with 1, 3 or 4 "
                f"channels, but those left are: {', '.join(map(str, unfed)) or 'none'}. "
                "Use --input NAME=FILE.npy for the others."
            )
        feeds[images[0].name] = read_image(options.image, images[0], options.normalize)
    elif options.normalize:
        raise ArgumentError("--normalize applies to a picture. Add --image FILE, or leave it out.")
    elif any(info.kind == "tensor" for info in unfed) and not feeds:
        listed = ", ".join(map(str, unfed))
        raise ArgumentError(f"The model takes {listed}. Use --input NAME=FILE.npy or --image FILE.")
    return feeds


def split_input(model: kr.Model, item: str) -> tuple[str | None, str]:
    """The name in a value of --input, if it has one, and the path. Either may hold a `=`."""
    names = _input_names(model)
    splits = [(item[:i], item[i + 1 :]) for i, letter in enumerate(item) if letter == "="]
    named = [(name, path) for name, path in splits if name in names]
    found = [(name, path) for name, path in [*named, (None, item)] if os.path.exists(path)]
    if len(found) > 1:
        (name, first), (_, second) = found[:2]
        raise ArgumentError(
            f"--input {item} may mean the file {first!r} or {second!r}. "
            f"Write {name}={os.path.abspath(first)}, or the other's full path."
        )
    misnamed = [(name, path) for name, path in splits if os.path.isfile(path)]
    return [*found, *named, *misnamed, (None, item)][0]


def _input_names(model: kr.Model) -> dict[str, str]:
    """Every name that the model takes, and the input that it stands for."""
    program = model._live_program()
    own = {info.name: info.name for info in (*program.inputs, *program.optional_inputs)}
    return own | dict(program.input_aliases)


def _arrays_of(model: kr.Model, name: str | None, path: str) -> dict[str, Array]:
    """What one --input gives, by the inputs' own names."""
    names, held = _input_names(model), read_arrays(path)
    if not isinstance(held, dict):
        name = name or _only_input(model, f"--input {path} names no input", "FILE.npy")
        return {names.get(name, name): held}
    known = {names[key]: array for key, array in held.items() if key in names}
    if name is None and known:
        if unused := [key for key in held if key not in names]:
            note(f"no input takes {', '.join(map(repr, unused))} of {path!r}")
        return known
    holds = f"{path!r} holds {', '.join(map(repr, held)) or 'no arrays'}"
    name = name or _only_input(model, f"{holds}, and so names no input", "FILE.npy")
    name = names.get(name, name)
    if name not in known and len(held) != 1:
        raise ArgumentError(f"{holds}, but not {name!r}. Save that array under its input's name.")
    return {name: known.get(name, next(iter(held.values())))}


def _only_input(model: kr.Model, problem: str, example: str) -> str:
    if len(model.inputs) != 1:
        listed = ", ".join(map(str, model.inputs))
        raise ArgumentError(f"{problem}. Use NAME={example} for {listed}.")
    return model.inputs[0].name
