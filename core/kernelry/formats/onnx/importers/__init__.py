"""The importers, one file a family. Importing this package registers them."""

from kernelry.formats.onnx.importers import (
    activations,
    arithmetic,
    creation,
    indexing,
    layers,
    manipulation,
    reduction,
    windows,
)

__all__ = [
    "activations",
    "arithmetic",
    "creation",
    "indexing",
    "layers",
    "manipulation",
    "reduction",
    "windows",
]
