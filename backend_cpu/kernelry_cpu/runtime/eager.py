"""Single kernel calls, run as programs of one node."""

from collections.abc import Callable, Hashable
from typing import Any

import kernelry as kr
from kernelry.graph import Graph, Node, Value
from kernelry_cpu.runtime.binding import BoundProgram

_MAX_PROGRAMS = 512


class EagerPrograms:
    def __init__(self, build: Callable[[Graph, list[Value]], BoundProgram]) -> None:
        self._build = build
        self._programs: dict[Hashable, BoundProgram] = {}

    def run(self, call: kr.Call, settings: Hashable) -> Any:
        """`settings` is whatever else `build` depends on."""
        operands, specs, weights = [], list[Hashable](), []
        packed = call.traits.weights  # once, and kept with their tensor
        for name, given in call.inputs.items():
            for operand in given if type(given) is tuple else (given,):
                operands.append(operand)
                specs += operand.shape, operand.dtype
            if name in packed and not given.is_temporary:
                weights.append(name)
        # repr tells 0.0 from -0.0, and finds NaN equal to itself.
        key = (settings, call.name, repr(call.attrs), *call.inputs, *weights, *specs)
        program = self._programs.get(key)
        if program is None:
            if len(self._programs) >= _MAX_PROGRAMS:
                self._programs.clear()
            program = self._programs[key] = self._build(*_graph_of(call, weights))
        results = program.on_operands(operands)
        return results[0] if len(results) == 1 else results


def _graph_of(call: kr.Call, weights: list[str]) -> tuple[Graph, list[Value]]:
    """The call as a graph of one node, and the values of its inputs named in `weights`."""

    def value(operand: Any) -> Value:
        return Value(kr.Spec(operand.shape, operand.dtype))

    inputs: dict[str, Any] = {
        name: tuple(map(value, given)) if type(given) is tuple else value(given)
        for name, given in call.inputs.items()
    }
    node = Node(call.name, inputs, dict(call.attrs), tuple(map(Value, call.outputs)))
    return Graph(list(node.operands()), [node], node.outputs), [inputs[name] for name in weights]
