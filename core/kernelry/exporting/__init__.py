"""Writing a model as code that runs without Python. A backend writes the files themselves."""

import os
from collections.abc import Mapping, Sequence

from kernelry.exporting.request import ExportRequest, ExportVariant
from kernelry.graph.ir import Graph
from kernelry.model.model import Model

__all__ = ["ExportRequest", "ExportVariant", "export"]


def export(
    source: Model | Graph,
    folder: str | os.PathLike[str],
    *,
    target: str,
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    quantize: str | None = None,
    name: str = "model",
    outputs: Sequence[str] | None = None,
    instructions: str | None = None,
) -> None:
    """Write a model or a traced graph for a web page ("wasm") or for a C program ("native").

    A length that `input_shapes` does not give stays free. `quantize` is "float16" or "uint8".
    `name` is the files' stem and the C functions' prefix. `outputs` may name any of a model's
    values. `instructions` is a value of the flag `cpu_target`, which is its default.
    """
    from kernelry.exporting.exporter import write  # not paid for by `import kernelry`

    write(source, folder, target, input_shapes, quantize, name, outputs, instructions)
