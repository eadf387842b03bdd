"""The importers, a file for each family of TF.js's ops. Importing this package registers them."""

from kernelry.formats.tfjs.importers import (
    arithmetic,
    convolution,
    creation,
    image,
    lists,
    reduction,
    selection,
    slicing,
    spectral,
    switching,
    transformation,
)

__all__ = [
    "arithmetic",
    "convolution",
    "creation",
    "image",
    "lists",
    "reduction",
    "selection",
    "slicing",
    "spectral",
    "switching",
    "transformation",
]
