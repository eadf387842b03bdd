"""The regions that generated code can run, and gains by."""

from typing_extensions import override

from kernelry.graph import Node, Region, RegionPolicy
from kernelry_cpu.kernels.operations import LONG
from kernelry_cpu.kernels.reductions.choice import LONGEST_IN_A_LANE
from kernelry_cpu.kernels.reductions.combining import REDUCTIONS
from kernelry_cpu.lowering import support
from kernelry_cpu.program.lengths import hint, is_free
from kernelry_cpu.simd.elements import FLOAT32

# Longer code takes too long to compile, and runs out of registers.
_MOST_NODES = {"formula": 24, "rows": 40}
_MOST_NORMS = 4
_MOST_SCORE_NODES = 12


class GeneratorPolicy(RegionPolicy):
    @override
    def role(self, node: Node) -> str:
        op = support.op_of(node)
        if op in support.ELEMENTWISE:
            return "elementwise"
        if op in support.ANCHORS:
            return "anchor"
        if op in support.REDUCING:
            return "reduction"
        return "other" if op in support.KERNELS else "opaque"

    @override
    def in_rows(self, node: Node) -> bool:
        works_along_rows = node.op in REDUCTIONS or support.op_of(node) in support.NORMS
        return works_along_rows and support.suits_rows(node.inputs["x"].shape[-1])

    @override
    def may_repeat(self, region: Region, kind: str) -> bool:
        if kind == "rows":
            return not any(support.op_of(node) in LONG for node in region.nodes)
        # Centred values feed both a variance and the result. Subtracting twice beats storing them.
        node, *others = region.nodes
        return (
            not others and node.op == "Sub" and hint(node.inputs["b"].size) < hint(node.output.size)
        )

    @override
    def most_nodes(self, kind: str) -> int:
        return _MOST_NODES[kind]

    @override
    def accepts(self, region: Region) -> bool:
        if region.kind == "anchored":
            return region.is_flat
        if region.kind == "rows":
            norms = sum(support.op_of(node) in support.NORMS for node in region.nodes)
            return norms <= _MOST_NORMS if norms else not _suits_lanes(region)
        return region.kind != "attention" or _suits_attention(region)


def _suits_lanes(region: Region) -> bool:
    """Short rows that are all made by broadcasting, as for distances, are better reduced alone."""
    x = region.main.inputs["x"]
    if (
        is_free(x.shape[-1])
        or x.shape[-1] > LONGEST_IN_A_LANE
        or sum(node.op in REDUCTIONS for node in region.nodes) != 1
    ):
        return False
    return all(hint(value.size) < hint(x.size) for value in (*region.inputs, region.result))


def _suits_attention(region: Region) -> bool:
    assert region.attention
    first, second, scoring, *_ = region.attention
    (batch, queries, keys), key = first.output.shape, first.inputs["b"]
    depths = key.shape[2 if first.attrs["transpose_b"] else 1], second.output.shape[2]
    return (
        first.output.dtype == FLOAT32
        and not key.is_constant
        and len(scoring) <= _MOST_SCORE_NODES
        and support.attention_gains(batch, key.shape[0], queries, keys, depths)
    )
