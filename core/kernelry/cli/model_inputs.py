"""The options that give a model its inputs."""

import argparse

import numpy as np

import kernelry as kr
from kernelry.cli.images import NORMALIZATIONS, channel_axis, read_image
from kernelry.engine.dtypes import Array
from kernelry.engine.errors import ArgumentError


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="NAME=FILE.npy",
        help="an input array; repeat for each input. NAME= may be left out if there is only one",
    )
    parser.add_argument("--image", metavar="FILE", help="a picture, resized to the model's input")
    parser.add_argument(
        "--normalize",
        choices=NORMALIZATIONS,
        help="scale the picture to 0..1 (unit, the default), to -1..1 (signed), "
        "by ImageNet's mean and deviation, or leave it at 0..255 (none)",
    )


def read_inputs(model: kr.Model, options: argparse.Namespace) -> dict[str, Array]:
    feeds = {}
    for item in options.input:
        name, path = _split(model, item)
        if name in feeds:
            raise ArgumentError(f"--input gives {name!r} twice. Give each input once.")
        feeds[name] = _read_array(path)
    unfed = [info for info in model.inputs if info.name not in feeds]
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
    elif unfed and not feeds:
        listed = ", ".join(map(str, unfed))
        raise ArgumentError(f"The model takes {listed}. Use --input NAME=FILE.npy or --image FILE.")
    return feeds


def _split(model: kr.Model, item: str) -> tuple[str, str]:
    name, separator, path = item.partition("=")
    if separator:
        return name, path
    if len(model.inputs) != 1:
        listed = ", ".join(map(str, model.inputs))
        raise ArgumentError(f"--input {item} names no input. Use NAME=FILE.npy for {listed}.")
    return model.inputs[0].name, item


def _read_array(path: str) -> Array:
    try:
        with open(path, "rb") as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)
    except OSError as error:
        raise ArgumentError(f"Cannot read {path!r}: {error.strerror or error}.") from None
    except (ValueError, EOFError) as error:
        raise ArgumentError(
            f"{path!r} is not a whole .npy file of numbers ({error}). Write it with numpy.save."
        ) from None
