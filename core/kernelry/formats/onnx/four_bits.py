"""int4 and uint4 load as bytes. Only a weight itself remembers what it was."""

from typing import Any

from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.tensors import FOUR_BIT_TYPES

# Their results have other types.
_CONVERSIONS = ("Cast", "CastLike", "DequantizeLinear", "GatherBlockQuantized", "Shape", "Size")
# The input whose type decides what the operator does.
_TYPED_BY = {"QuantizeLinear": 2, "GatherBlockQuantized": 0}


def refuse_computed_four_bits(graph: Any) -> None:
    weights = {proto.name for proto in graph.initializer if proto.data_type in FOUR_BIT_TYPES}
    computed: set[str] = set()
    for node in graph.node if weights else ():
        place = _TYPED_BY.get(node.op_type, len(node.input))
        for name in computed.intersection(node.input[place : place + 1]):
            raise ModelError(
                f"{node.op_type} reads {name!r}, which has 4 bits and is computed. Store it as an "
                "initializer, as by folding the model's constants."
            )
        if node.op_type == "Identity" and weights.intersection(node.input):
            weights.update(node.output)
        elif node.op_type not in _CONVERSIONS and any(
            name in weights or name in computed for name in node.input
        ):
            computed.update(node.output)
