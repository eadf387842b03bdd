"""What gpu fuses: any elementwise formula, alone or as the epilogue of a product."""

from typing_extensions import override

from kernelry.graph import Node, Region, RegionPolicy
from kernelry_gpu.kernels.formulas import OPS
from kernelry_gpu.layout import FLOAT16, FLOAT64

# A kernel's arguments may be limited to 1,024 bytes.
_MOST_OPERANDS = 12
_MOST_NODES = 32


class Policy(RegionPolicy):
    @override
    def role(self, node: Node) -> str:
        # By way of float32 it would round twice.
        if node.op == "Cast" and (node.inputs["x"].dtype, node.output.dtype) == (FLOAT64, FLOAT16):
            return "opaque"
        if node.op in OPS and node.output.dtype.kind != "c":
            return "elementwise"
        if node.traits.kind == "product":
            return "anchor"
        return "other" if node.op == "Reshape" else "opaque"

    @override
    def most_nodes(self, kind: str) -> int:
        return _MOST_NODES

    @override
    def accepts(self, region: Region) -> bool:
        numbers = sum(
            len(node.attrs) + 2 * (node.op in ("Gelu", "Quantize")) for node in region.nodes
        )
        is_fused = region.kind in ("formula", "anchored")
        return is_fused and len(region.inputs) + numbers // 8 <= _MOST_OPERANDS
