"""From a graph to a program: find the groups, and lower each in turn.

    graph       y = Conv2D(x, w);  z = Relu(Add(y, r));  m = Mean(Square(z))
    groups      Anchored[Conv2D, Add, Relu]              Reduced[Square, Mean]
    steps       Gemm, with an epilogue of two lines      RowFormula

A group's result is a view, which the groups after it look up by its value.
"""

from collections.abc import Callable, Iterable
from typing import Any

import kernelry as kr
from kernelry.graph import Graph, Node, Value
from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.reductions.cumulative import CUMULATIVE
from kernelry_cpu.lowering import anchors, attention, chains, formulas, gathers, movement
from kernelry_cpu.lowering.context import Lowering
from kernelry_cpu.lowering.placement import places_of
from kernelry_cpu.lowering.products import winograd_candidates
from kernelry_cpu.lowering.regions.attention import Attention
from kernelry_cpu.lowering.regions.elementwise import groups_of
from kernelry_cpu.lowering.regions.groups import Anchored, Elementwise, Group, Reduced, Rows, Single
from kernelry_cpu.lowering.regions.reductions import with_terms_joined
from kernelry_cpu.lowering.regions.rows import with_rows_joined
from kernelry_cpu.lowering.support import GATHERS
from kernelry_cpu.program.piecewise import Piecewise
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import View
from kernelry_cpu.simd.targets import Target

kr.flags.define(
    "winograd", True, "Faster 3 by 3 convolution in plans; a NaN spreads to a few more pixels."
)

_SINGLES: dict[str, Callable[[Lowering, Node], View | Piecewise]] = {
    **movement.LOWERINGS,
    **dict.fromkeys(GATHERS, gathers.lower),
    **dict.fromkeys(CUMULATIVE, formulas.lower_cumulative),
    "Softmax": formulas.lower_softmax,
}
_GROUPS: dict[type[Group], Callable[[Lowering, Any], View | Piecewise]] = {
    Single: lambda lowering, group: _SINGLES[group.name](lowering, *group.nodes),
    Elementwise: formulas.lower_elementwise,
    Rows: formulas.lower_rows,
    Reduced: formulas.lower_reduced,
    Anchored: anchors.lower,
    Attention: attention.lower,
    chains.Chain: chains.lower,
}


def lower(
    graph: Graph, target: Target, threads: int, weights: Iterable[Value] = (), exact: bool = False
) -> Program:
    """If `exact`, the program must not depend on NumPy's arithmetic, which varies by machine."""
    program = Program(target, threads)
    winograd = winograd_candidates(graph) if kr.flags.winograd and not exact else ()
    lowering = Lowering(graph, program, weights, places_of(graph), winograd)
    groups = with_terms_joined(graph, with_rows_joined(graph, groups_of(graph)))
    for group in chains.with_chains(lowering, groups):
        first = len(program.steps)
        if group.result.spec.size or group.name in GATHERS:
            lowering[group.result] = _GROUPS[type(group)](lowering, group)
        else:
            lowering[group.result] = lowering.new(group.result)
        _name_steps(program, first, group.name)
    for value in graph.outputs:
        first, producer = len(program.steps), graph.producer(value)
        program.outputs.append(_as_output(lowering, value))
        _name_steps(program, first, producer.op if producer else "Reshape")
    return program


def _name_steps(program: Program, first: int, name: str) -> None:
    for step in program.steps[first:]:
        step.name = step.name or name


def _as_output(lowering: Lowering, value: Value) -> View:
    """A buffer of its own."""
    found, program = lowering.in_pieces(value), lowering.program
    if isinstance(found, View) or lowering.place_for(value).buffer.size == found.size:
        found = lowering[value]
        taken = found.buffer.is_given or any(found.buffer is y.buffer for y in program.outputs)
        if not taken and found.is_dense and found.size == found.buffer.size:
            return found
    return elementwise.stored(program, found)
