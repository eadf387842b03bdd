"""Checking that a user's gradient rule is linear in `dy`, before forward mode transposes it.

The transpose of one that clips `dy`, or that reads it with NumPy, would be a wrong number.
"""

from collections.abc import Iterator, Sequence

from kernelry.engine.data.spec import each_input
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import KernelNotFoundError, TraceError
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.nested.bodies import BodyTrace, Flat, called, specs_of
from kernelry.graph.nested.nodes import is_nested
from kernelry.ops.stop_gradient import STOP_GRADIENT

# For the elementwise ops and reductions that are linear at all: the inputs that may vary together.
_LINEAR_IN: dict[str, list[set[str]]] = {
    **{name: [{"x"}] for name in ("Neg", "Cast", "Conj", "Real", "Imag", "Sum", "Mean")},
    **{name: [{"a", "b"}] for name in ("Add", "Sub", "Select")},
    "Multiply": [{"a"}, {"b"}],
    "RealDiv": [{"a"}],
    "SelectGreater": [{"then", "otherwise"}],
}
_NEVER = (STOP_GRADIENT, "Softmax", "Sort", "Cumprod", "MaxPool")


def require_linear(name: str, pull_back: Flat, dys: Sequence[Tensor]) -> Flat:
    """A function that does what `pull_back` does for tensors like `dys`."""
    trace = BodyTrace()
    try:
        (graph,), captures = trace.closed(trace.traced(pull_back, specs_of(dys)))
    except TraceError as error:
        raise _refusal(name, "reads the data of a tensor") from error
    if fault := next(_faults(graph, set(graph.inputs[: len(dys)])), None):
        raise _refusal(name, f"applies {fault} to dy")
    return lambda *given: called(graph, *given, *captures)


def _faults(graph: Graph, varying: set[Value]) -> Iterator[str]:
    for node in graph.nodes:
        given = node.inputs.items()
        names = {key for key, x in given if not varying.isdisjoint(each_input({key: x}))}
        if names and not _may_be_linear(node, names):
            yield node.op
        varying.update(node.outputs if names else ())


def _may_be_linear(node: Node, names: set[str]) -> bool:
    traits = node.traits
    if is_nested(node) or not traits.built_in:
        return True
    if traits.kind in ("elementwise", "reduction"):
        return any(names <= allowed for allowed in _LINEAR_IN.get(node.op, ()))
    if traits.kind == "product":
        return len(names) == 1 and node.attrs.get("activation", "linear") == "linear"
    return node.op not in _NEVER


def _refusal(name: str, fault: str) -> KernelNotFoundError:
    return KernelNotFoundError(
        f"jvp: the gradient rule of {name} {fault}, but forward mode needs one that is linear in "
        "dy and written in kernelry's ops. Rewrite it so, or use kr.vjp or kr.grad."
    )
