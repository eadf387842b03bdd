"""Chains of nodes that lose precision, replaced by the one operator that they spell."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, TypeAlias

from kernelry.formats.onnx.registry import is_supplied

Opsets: TypeAlias = Mapping[str, int]
Nodes: TypeAlias = list[tuple[Any, Opsets]]
# The node that makes another's first input, if it is of the given operator.
Maker: TypeAlias = Callable[[Any, str], Any]

# The first opset in which every reduction takes its axes as an input.
_AXES_AS_INPUT = 18
# What the idiom removes or adds. A user's importer for one of them must not be bypassed or misused.
_INVOLVED = ("Log", "ReduceSum", "Exp", "ReduceLogSumExp")


def with_idioms_replaced(nodes: list[Any], opsets: Opsets) -> Nodes:
    """Each node, with the opsets in which to read it. A chain's earlier nodes stay, for others."""
    if any(is_supplied("", op) for op in _INVOLVED):
        return [(node, opsets) for node in nodes]
    makers = {name: node for node in nodes for name in node.output}

    def maker(reader: Any, op: str) -> Any:
        node = makers.get(reader.input[0])
        return node if node and _is(node, op) else None

    def replaced(node: Any) -> Nodes:
        found = _log_sum_exp(node, maker, opsets) if _is(node, "Log") else None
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


def _is(node: Any, op: str) -> bool:
    return node.op_type == op and node.domain in ("", "ai.onnx") and len(node.input) > 0
