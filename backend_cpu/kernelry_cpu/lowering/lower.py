"""From a graph to a program: find the regions, and lower each in turn.

    graph       y = Conv2D(x, w);  z = Relu(Add(y, r));  m = Mean(Square(z))
    regions     anchored [Conv2D, Add, Relu]             rows [Square, Mean]
    steps       Gemm, with an epilogue of two lines      RowFormula

A region's result is a view, which the regions after it look up by its value.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import kernelry as kr
from kernelry.graph import Graph, Node, Region, Value, find_regions
from kernelry_cpu.kernels import elementwise, jumps
from kernelry_cpu.kernels.reductions.cumulative import CUMULATIVE
from kernelry_cpu.lowering import (
    anchors,
    attention,
    chains,
    formulas,
    gathers,
    linked,
    loops,
    movement,
    ranking,
)
from kernelry_cpu.lowering.context import Lowering
from kernelry_cpu.lowering.placement import is_in_place, places_of
from kernelry_cpu.lowering.policy import GeneratorPolicy
from kernelry_cpu.lowering.products import winograd_candidates
from kernelry_cpu.lowering.support import GATHERS, NESTING, NORMS, op_of
from kernelry_cpu.program.piecewise import Piecewise
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import View
from kernelry_cpu.simd.elements import INT64
from kernelry_cpu.simd.targets import Target

kr.flags.define(
    "winograd", True, "Faster 3 by 3 convolution in plans; a NaN spreads to a few more pixels."
)

# A node with several outputs gives a list.
_Lowered = View | Piecewise | list[View]
_SINGLES: dict[str, Callable[[Lowering, Node], _Lowered]] = {
    **movement.LOWERINGS,
    **dict.fromkeys(GATHERS, gathers.lower),
    **dict.fromkeys(CUMULATIVE, formulas.lower_cumulative),
    **dict.fromkeys(NORMS, formulas.lower_norm),
    "Softmax": formulas.lower_softmax,
    "Attention": attention.lower_named,
    "TopK": ranking.lower,
    "Scatter": gathers.lower_scatter,
    "Cond": lambda *given: loops.lower_branch(_lower_nodes, *given),
    **dict.fromkeys(("Scan", "While"), lambda *given: loops.lower_loop(_lower_nodes, *given)),
}


def _lower_single(lowering: Lowering, region: Region) -> _Lowered:
    node = region.main
    return (_SINGLES[op_of(node)] if node.link is None else linked.lower)(lowering, node)


_REGIONS: dict[str, Callable[[Lowering, Region], _Lowered]] = {
    "single": _lower_single,
    "formula": formulas.lower_elementwise,
    "rows": formulas.lower_rows,
    "reduction": formulas.lower_reduced,
    "anchored": anchors.lower,
    "attention": attention.lower_spelt_out,
}


def lower(
    graph: Graph,
    target: Target,
    threads: int,
    weights: Iterable[Value] = (),
    exact: bool = False,
    settled: dict[Hashable, Any] | None = None,
) -> Program:
    """If `exact`, the program must not depend on NumPy's arithmetic, which varies by machine."""
    program = Program(target, threads, settled)
    winograd = winograd_candidates(graph) if kr.flags.winograd and not exact else ()
    lowering = Lowering(graph, program, weights, places_of(graph), winograd)
    has_jumps = any(op_of(node) in NESTING for node in graph.nodes)
    _lower_nodes(lowering, has_jumps)
    if has_jumps and program.reports:  # a check that is jumped over reports nothing
        steps, program.steps = program.steps, []
        elementwise.copy(program, program.results[-1], program.filled(0, INT64))
        lowering.name_steps(0, "GatherV2")
        program.steps += steps
    for place, value in enumerate(graph.outputs):
        first, producer = len(program.steps), graph.producer(value)
        if producer and is_in_place(graph, producer):
            program.donated[place] = producer.inputs["cache"]
            continue
        program.outputs.append(_as_output(lowering, value))
        lowering.name_steps(first, producer.op if producer else "Reshape")
    return program


def _lower_nodes(lowering: Lowering, has_jumps: bool = True) -> None:
    graph, program = lowering.graph, lowering.program
    parts = [*chains.with_chains(lowering, find_regions(graph, GeneratorPolicy()))]
    for turn, part in enumerate(parts):
        for region in filter(None, part) if isinstance(part, chains.Chain) else [part]:
            lowering.last_reads |= dict.fromkeys(region.inputs, turn)
    lowering.last_reads |= dict.fromkeys(graph.outputs, math.inf)
    for lowering.turn, part in enumerate(parts):
        if isinstance(part, chains.Chain):
            chains.lower(lowering, part)
            continue
        checks = len(program.checks)
        _lower_region(lowering, part)
        if has_jumps and op_of(part.main) not in NESTING:
            failures = [program.rows_of(check) for check in program.checks[checks:]]
            for rows in failures if part.main.link is None else [program.failure()]:
                jumps.stop_at_failure(program, program.steps[-1].name, rows)


def _lower_region(lowering: Lowering, region: Region) -> None:
    first, outputs = len(lowering.program.steps), region.outputs
    if any(value.size for value in outputs) or region.main.op in (*GATHERS, "Scatter"):
        made = _REGIONS[region.kind](lowering, region)
    else:
        made = [lowering.new(value) for value in outputs]
    for value, where in zip(outputs, made if isinstance(made, list) else [made], strict=True):
        lowering[value] = where
    lowering.name_steps(first, region.main.op)


def _as_output(lowering: Lowering, value: Value) -> View:
    """A buffer of its own."""
    found, program = lowering.in_pieces(value), lowering.program
    if isinstance(found, View) or lowering.place_for(value).buffer.size == found.size:
        found = lowering[value]
        taken = found.buffer.is_given or any(found.buffer is y.buffer for y in program.outputs)
        if not taken and found.is_dense and found.size == found.buffer.size:
            return found
    return elementwise.stored(program, found)
