"""Chains of nodes that lose precision or time, replaced by the one operator that they spell."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, TypeAlias

from kernelry.formats.onnx.registry import is_supplied

Opsets: TypeAlias = Mapping[str, int]
Nodes: TypeAlias = list[tuple[Any, Opsets]]
# The node that makes another's first input, if it is of the given operator.
Maker: TypeAlias = Callable[[Any, str], Any]

# The first opset in which every reduction takes its axes as an input.
_AXES_AS_INPUT = 18
_FLOAT32 = 1
# What the idioms remove or add. A user's importer for one of them must not be bypassed or misused.
_INVOLVED = [
    *(("", op) for op in ("Log", "ReduceSum", "Exp", "ReduceLogSumExp", "Cast", "Constant")),
    *(("", op) for op in ("MatMulInteger", "ConvInteger", "DequantizeLinear", "Conv")),
    ("com.microsoft", "MatMulIntegerToFloat"),
]


def with_idioms_replaced(nodes: list[Any], opsets: Opsets) -> Nodes:
    """Each node, with the opsets in which to read it. A chain's earlier nodes stay, for others."""
    if any(is_supplied(*operator) for operator in _INVOLVED):
        return [(node, opsets) for node in nodes]
    makers = {name: node for node in nodes for name in node.output}

    def maker(reader: Any, op: str) -> Any:
        node = makers.get(reader.input[0])
        return node if node and _is(node, op) else None

    def replaced(node: Any) -> Nodes:
        idiom = _IDIOMS.get(node.op_type)
        found = idiom(node, maker, opsets) if idiom and _is(node, node.op_type) else None
        return found or [(node, opsets)]

    return [each for node in nodes for each in replaced(node)]


def _log_sum_exp(log: Any, maker: Maker, opsets: Opsets) -> Nodes | None:
    """Node by node, a sum near 1 would round to 1, and a small log-probability to 0."""
    total = maker(log, "ReduceSum")
    if log.attribute or not total or not (power := maker(total, "Exp")):
        return None
    node = deepcopy(total)
    node.name, node.input[0], node.output[:] = log.name, power.input[0], log.output
    node.op_type = "ReduceLogSumExp"
    # ReduceSum has taken them so since opset 13.
    return [(node, {"": _AXES_AS_INPUT} if opsets.get("", 0) >= 13 else opsets)]


def _integer_product_as_floats(cast: Any, maker: Maker, opsets: Opsets) -> Nodes | None:
    """Dynamic quantization scales its sums at once, so their last digits need not be exact."""
    if [(attr.name, attr.i) for attr in cast.attribute] != [("to", _FLOAT32)]:
        return None
    product = maker(cast, "MatMulInteger") or maker(cast, "ConvInteger")
    if len(cast.output) != 1 or not product or not 2 <= len(product.input) <= 4:
        return None
    if not maker(product, "DynamicQuantizeLinear"):
        return None
    x, w, x_zero, w_zero = [*product.input, "", ""][:4]
    one, x_floats, w_floats = (f"{cast.output[0]}#{name}" for name in ("one", "x", "w"))
    message: Callable[..., Any] = type(cast)
    node, new = deepcopy(product), partial(message, name=product.name)
    node.output[:], kinds = cast.output, cast.attribute[0]
    scale = {"name": "value_float", "f": 1, "type": kinds.FLOAT}
    nodes = [new(op_type="Constant", output=[one], attribute=[scale])]
    if product.op_type == "MatMulInteger":
        node.domain, node.op_type = "com.microsoft", "MatMulIntegerToFloat"
        node.input[:] = x, w, one, one, x_zero, w_zero
    else:
        centered = partial(
            new, op_type="DequantizeLinear", attribute=[{"name": "axis", "type": kinds.INT}]
        )
        nodes.append(centered(input=[x, one, x_zero], output=[x_floats]))
        nodes.append(centered(input=[w, one, w_zero], output=[w_floats]))
        node.op_type, node.input[:] = "Conv", (x_floats, w_floats)
    return [(each, {"com.microsoft": 1, **opsets}) for each in (*nodes, node)]


_IDIOMS = {"Log": _log_sum_exp, "Cast": _integer_product_as_floats}


def _is(node: Any, op: str) -> bool:
    return node.op_type == op and node.domain in ("", "ai.onnx") and len(node.input) > 0
