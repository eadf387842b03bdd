"""Which nodes can be lowered."""

from collections.abc import Mapping, Sequence
from typing import Any

from kernelry.graph import Node
from kernelry_cpu.kernels.operations import OPS
from kernelry_cpu.kernels.reductions.combining import ARG_REDUCTIONS, REDUCTIONS
from kernelry_cpu.kernels.reductions.cumulative import CUMULATIVE
from kernelry_cpu.program.lengths import Length, hint, is_free
from kernelry_cpu.simd.elements import FLOAT32, FLOAT64, INT32, DType, in_registers

MATMULS = frozenset({"BatchMatMul", "_FusedMatMul"})
CONVOLUTIONS = frozenset({"Conv2D", "FusedConv2D"})
DEPTHWISE = frozenset({"DepthwiseConv2dNative", "FusedDepthwiseConv2D"})
POOLS = frozenset({"MaxPool", "AvgPool"})
FLOAT_ANCHORS = MATMULS | CONVOLUTIONS | DEPTHWISE | POOLS
INTEGER_PRODUCTS = frozenset(
    {"IntegerMatMul", "QuantizedMatMul", "QuantizedConv2D", "QuantizedDepthwiseConv2D"}
)
QUANTIZED_PRODUCTS = INTEGER_PRODUCTS | {"MatMulNBits"}
# The ops whose kernels can apply an epilogue.
ANCHORS = FLOAT_ANCHORS | QUANTIZED_PRODUCTS
ELEMENTWISE = OPS | {"Cast", "FusedBatchNorm", "Quantize", "Dequantize"}
REDUCING = frozenset({*REDUCTIONS, *ARG_REDUCTIONS})
MOVEMENTS = frozenset({"Reshape", "Transpose", "BroadcastTo", "Slice", "PadV2", "Concat"})
GATHERS = frozenset({"GatherV2", "Resample"})
NORMS = frozenset({"LayerNorm", "RMSNorm"})
LAYERS = NORMS | {"Gelu", "Attention"}
_OTHERS = {*CUMULATIVE, "Softmax", "Scatter", "TopK", "UpdateCache"}
# The ops that hold graphs, which only plans take.
NESTING = frozenset({"Scan", "While", "Cond"})
KERNELS = ANCHORS | ELEMENTWISE | REDUCING | MOVEMENTS | GATHERS | LAYERS | _OTHERS

# For the kernel of rows. Shorter ones leave lanes idle. Longer ones leave the cache, and are too
# few for all threads.
_ROW_LENGTHS = range(16, 16385)
# For the kernel of attention. Plain products are better past this depth, which they block,
_MOST_DEPTH = 512
# and for fewer queries: they do not repay packing keys and values, and have a kernel of their own.
_FEWEST_QUERIES = 4
# Where heads share their keys, which a plain product packs only once.
_FEWEST_SHARING_QUERIES = 32


def op_of(node: Node) -> str:
    """The name for these tables. A user's op has none, though it may share a built-in one's."""
    return str(node.op) if node.traits.built_in else ""


def accumulator_of(anchor: Node) -> DType:
    return INT32 if anchor.op in INTEGER_PRODUCTS else in_registers(anchor.output.dtype)


def suits_rows(length: Length) -> bool:
    return hint(length) in _ROW_LENGTHS or (is_free(length) and hint(length) < _ROW_LENGTHS.start)


def attention_gains(
    heads: Length, key_heads: Length, queries: Length, keys: Length, depths: tuple[Length, Length]
) -> bool:
    """Whether one kernel beats two products. The heads are those of the whole batch."""
    fewest = _FEWEST_SHARING_QUERIES if hint(key_heads) < hint(heads) else _FEWEST_QUERIES
    is_empty = 0 in (heads, queries, keys, *depths)
    has_many = is_free(queries) or queries >= (fewest if is_free(keys) else min(keys, fewest))
    return max(map(hint, depths)) <= _MOST_DEPTH and has_many and not is_empty


def takes(op: str, dtypes: Sequence[DType]) -> bool:
    """`dtypes` are those of all its inputs and outputs."""
    kinds = "f" if op in FLOAT_ANCHORS else "biuf"
    if op == "MaxPool" and all(dtype.itemsize == 1 for dtype in dtypes):
        kinds = "iu"
    if op == "MatMulNBits":
        return all(dtype == FLOAT32 for dtype in dtypes if dtype.kind == "f")
    if op == "Attention" and FLOAT64 in dtypes:
        return False
    return (op in KERNELS or op in NESTING) and all(dtype.kind in kinds for dtype in dtypes)


def suits(op: str, inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> bool:
    """Whether these shapes and attributes suit the op's kernel. If not, its pieces do better."""
    if op in NORMS:
        return suits_rows(inputs["x"].shape[-1])
    if op == "Scatter":
        return not attrs["add"] or inputs["x"].dtype.kind != "b"
    if op == "UpdateCache":
        return "starts" not in inputs and attrs["length"] < 0
    if op != "Attention":
        return True
    batch, heads, queries, depth = inputs["query"].shape
    key_heads, keys, columns = inputs["value"].shape[1:]
    if 0 in (batch, heads, queries, keys, depth, columns) or max(depth, columns) > _MOST_DEPTH:
        return False
    may_see_none = "lengths" in inputs or (attrs["causal"] and queries > keys)
    if may_see_none and attrs["zero_rows"] != "masked":
        return False
    is_plain = not (
        may_see_none or attrs["window"] or "sinks" in inputs or has_few_queries(queries)
    )
    sizes = batch * heads, batch * key_heads, queries, keys, (depth, columns)
    return not is_plain or attention_gains(*sizes)


def has_few_queries(queries: Length) -> bool:
    return not is_free(queries) and queries < _FEWEST_QUERIES


def can_lower(node: Node) -> bool:
    dtypes = [value.dtype for value in (*node.operands(), *node.outputs)]
    return takes(op := op_of(node), dtypes) and suits(op, node.inputs, node.attrs)
