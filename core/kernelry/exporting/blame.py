"""Which of a model's nodes keep it from being exported, and where it could stop instead."""

from collections.abc import Mapping, Sequence

from kernelry.engine.data.spec import Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import KernelryError
from kernelry.exporting.compilable import NeedsPython, legal
from kernelry.formats.program import Program
from kernelry.formats.purpose import Purpose, tracing_for
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.optimizer import MODEL_PIPELINE, optimize
from kernelry.graph.tracing import Trace, constant_storage

_MOST_LISTED = 10


def blamed(
    program: Program, specs: Mapping[str, Spec], outputs: Sequence[str], ops: frozenset[str]
) -> str:
    """A message, or "" if no node is at fault by itself. `ops` are those refused, if known."""
    trace, steps = Trace(), program.steps_for(outputs)
    values = {**program.weights, **{name: trace.tensor_of(Value(x)) for name, x in specs.items()}}

    def varies(name: str) -> bool:
        return isinstance(x := values.get(name), Tensor) and constant_storage(x) is None

    faults, lost, ends = list[str](), set[str](), list[str]()
    for step in steps:
        if lost.isdisjoint(step.inputs):
            first = len(trace.nodes)
            try:
                with trace.recording(), tracing_for(Purpose.JIT):
                    step.apply(values)
            except KernelryError:
                faults.append(f"{step.label}, whose shapes depend on values")
            else:
                results = [trace.value_of(values[name]) for name in step.outputs if varies(name)]
                refused = _refused(trace.nodes[first:], results)
                if not (refused := refused & (ops or refused)):
                    continue
                faults.append(f"{step.label} ({', '.join(sorted(refused))})")
        lost.update(filter(None, step.outputs))
        ends += step.inputs
    if not faults:
        return ""
    more = len(faults) - _MOST_LISTED
    listed = "; ".join(faults[:_MOST_LISTED]) + f"; and {more} more" * (more > 0)
    short = [x for x in dict.fromkeys([*outputs, *ends]) if varies(x) and x not in {*lost, *specs}]
    fix = f"Pass outputs={short} to stop short of that" if short else "Nothing comes before that"
    return f"it needs Python for {listed}. {fix}."


def _refused(nodes: Sequence[Node], results: Sequence[Value]) -> frozenset[str]:
    made = {y for node in nodes for y in node.outputs}
    used = dict.fromkeys([*(x for node in nodes for x in node.operands()), *results])
    inputs = [x for x in used if not x.is_constant and x not in made]
    try:
        legal(optimize(Graph(inputs, nodes, results), MODEL_PIPELINE))
    except NeedsPython as error:
        return error.ops
    return frozenset()
