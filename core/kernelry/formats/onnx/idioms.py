"""Chains of nodes that lose precision, replaced by the one operator that they spell."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, TypeAlias

Opsets: TypeAlias = Mapping[str, int]

# The first opset in which every reduction takes its axes as an input.
_AXES_AS_INPUT = 18


def with_idioms_replaced(nodes: list[Any], opsets: Opsets) -> list[tuple[Any, Opsets]]:
    """Log of ReduceSum of Exp becomes ReduceLogSumExp. The other two nodes stay, for any users.

    Node by node, a sum near 1 would round to 1, and a small log-probability to 0.
    Each node comes with the opsets in which to read it.
    """
    has_log = any(_is(node, "Log") for node in nodes)
    makers = {name: node for node in nodes for name in node.output} if has_log else {}

    def replaced(log: Any) -> tuple[Any, Opsets]:
        is_log = has_log and _is(log, "Log") and not log.attribute
        total: Any = makers.get(log.input[0]) if is_log else None
        power = makers.get(total.input[0]) if total and _is(total, "ReduceSum") else None
        if not (power and _is(power, "Exp")):
            return log, opsets
        node = deepcopy(total)
        node.name, node.input[0], node.output[:] = log.name, power.input[0], log.output
        node.op_type = "ReduceLogSumExp"
        # ReduceSum has taken them so since opset 13.
        return node, {"": _AXES_AS_INPUT} if opsets.get("", 0) >= 13 else opsets

    return [replaced(node) for node in nodes]


def _is(node: Any, op: str) -> bool:
    return node.op_type == op and node.domain in ("", "ai.onnx") and len(node.input) > 0
