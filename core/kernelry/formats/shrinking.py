"""Rounding a model's weights to 16 or 8 bits, for a smaller file."""

from collections.abc import Iterable

import numpy as np

from kernelry.engine.data.dtypes import Array
from kernelry.graph.ir import Graph, Value

QUANTIZATIONS = ("float16", "uint8")
_MIN_TABLE = 1024


def learned_weights(graph: Graph, quantize: str | None) -> Iterable[Value]:
    """Those that bear rounding. Other constants are thresholds, anchors, masks and the like."""
    for node in graph.nodes:
        if node.op == "GatherV2" and node.inputs["x"].spec.size >= _MIN_TABLE:
            yield node.inputs["x"]
        elif node.traits.kind == "product" and quantize == "float16":
            yield from node.operands()
        # Biases and depthwise filters are small, and their channels too unlike for one scale.
        elif node.traits.kind == "product" and "Depthwise" not in node.op:
            yield from list(node.operands())[:2]


def shrunk(array: Array, quantize: str | None) -> tuple[Array, tuple[float, float] | None] | None:
    """The narrow array, and for levels their scale and least value. None if it must stay."""
    if quantize is None or array.dtype.kind != "f":
        return None
    low, high = float(array.min(initial=0)), float(array.max(initial=0))
    if not max(high, -low) <= float(np.finfo(np.float16).max):
        return None
    if quantize == "float16":
        return array.astype(np.float16), None
    # Zero is one of the 256 levels, so that pruned weights stay zero.
    scale = (high - low) / 255 or 1.0
    zero = round(-low / scale)
    levels = np.clip(np.rint(array / np.float64(scale)) + zero, 0, 255).astype(np.uint8)
    return levels, (scale, -zero * scale)
