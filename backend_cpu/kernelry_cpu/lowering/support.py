"""Which nodes can be lowered."""

from collections.abc import Iterable

from kernelry.graph import Node
from kernelry_cpu.kernels.operations import OPS
from kernelry_cpu.kernels.reductions.combining import ARG_REDUCTIONS, REDUCTIONS
from kernelry_cpu.kernels.reductions.cumulative import CUMULATIVE
from kernelry_cpu.simd.elements import DType

MATMULS = frozenset({"BatchMatMul", "_FusedMatMul"})
CONVOLUTIONS = frozenset({"Conv2D", "FusedConv2D"})
DEPTHWISE = frozenset({"DepthwiseConv2dNative", "FusedDepthwiseConv2D"})
POOLS = frozenset({"MaxPool", "AvgPool"})
# The ops whose kernels can apply an epilogue.
ANCHORS = MATMULS | CONVOLUTIONS | DEPTHWISE | POOLS
ELEMENTWISE = OPS | {"Cast", "FusedBatchNorm"}
REDUCING = frozenset({*REDUCTIONS, *ARG_REDUCTIONS})
MOVEMENTS = frozenset({"Reshape", "Transpose", "BroadcastTo", "Slice", "PadV2", "Concat"})
GATHERS = frozenset({"GatherV2", "Resample"})
KERNELS = ANCHORS | ELEMENTWISE | REDUCING | MOVEMENTS | GATHERS | {*CUMULATIVE, "Softmax"}


def takes(op: str, dtypes: Iterable[DType]) -> bool:
    """`dtypes` are those of all its inputs and outputs."""
    kinds = "f" if op in ANCHORS else "biuf"
    return op in KERNELS and all(dtype.kind in kinds for dtype in dtypes)


def can_lower(node: Node) -> bool:
    dtypes = [value.dtype for value in (*node.operands(), *node.outputs)]
    return takes(node.op, dtypes) and node.traits.built_in
