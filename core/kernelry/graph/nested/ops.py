"""The declarations of Scan, While and Cond. `nodes` says what their bodies take and give."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from kernelry.engine.data.dims import Dim, current, map_dims
from kernelry.engine.data.dtypes import bool_
from kernelry.engine.data.spec import Attrs, Inputs, Spec, map_inputs
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, DTypeError, ShapeError
from kernelry.engine.execution.routing import Request
from kernelry.engine.registry.ops import register_op, run_in_core
from kernelry.graph.collector import collector_paused
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.nested.bodies import called
from kernelry.graph.nested.nodes import COND, SCAN, WHILE
from kernelry.graph.optimizer import optimize
from kernelry.graph.plans.plan import Plan
from kernelry.graph.recording import trace
from kernelry.graph.substitution import substituted
from kernelry.ops.arguments import require_bool
from kernelry.ops.sample_data import Rng, values

_TRUTH = Spec((), bool_)


def results_of(op: str, attrs: Attrs, name: str, given: Sequence[Spec]) -> list[Spec]:
    """What the body under this `name` gives for such inputs."""
    if not isinstance(body := attrs[name], Graph) or not body.outputs:
        raise ArgumentError(f"{op}: {name} is {body!r}. Pass a kr.graph.Graph that has outputs.")
    require_specs(f"{op}: {name} is given", given, "takes", [x.spec for x in body.inputs])
    return [Spec(map_dims(current, y.shape), y.dtype) for y in body.outputs]


def require_specs(subject: str, have: Sequence[Spec], verb: str, need: Sequence[Spec]) -> None:
    if [*have] != [*need]:
        kind = DTypeError if [x.shape for x in have] == [x.shape for x in need] else ShapeError
        first, second = (", ".join(map(str, specs)) for specs in (have, need))
        raise kind(f"{subject} ({first}), but {verb} ({second}). Make them the same.")


def _infer_scan(inputs: Inputs, attrs: Attrs) -> list[Spec]:
    carries, xs, length = inputs["carries"], inputs["xs"], attrs["length"]
    require_bool(SCAN, "reverse", attrs["reverse"])
    if type(length) not in (int, Dim) or length < 0:
        raise ArgumentError(f"{SCAN}: length is {length!r}. Use an int of 0 or more.")
    if any(x.shape[:1] != (length,) for x in xs):
        shapes = ", ".join(str(x.shape) for x in xs)
        raise ShapeError(f"{SCAN}: xs are {shapes}. Each needs a first axis of length {length}.")
    rows = (Spec(x.shape[1:], x.dtype) for x in xs)
    results = results_of(SCAN, attrs, "body", [*carries, *rows, *inputs["captures"]])
    require_specs(f"{SCAN}: body gives the carries", results[: len(carries)], "takes", carries)
    return [*carries, *(Spec((length, *y.shape), y.dtype) for y in results[len(carries) :])]


def _infer_while(inputs: Inputs, attrs: Attrs) -> list[Spec]:
    given = [*inputs["carries"], *inputs["captures"]]
    for name, wanted in (("condition", [_TRUTH]), ("body", inputs["carries"])):
        results = results_of(WHILE, attrs, name, given)
        require_specs(f"{WHILE}: {name} gives", results, "must give", wanted)
    return [*inputs["carries"]]


def _infer_cond(inputs: Inputs, attrs: Attrs) -> list[Spec]:
    require_specs(f"{COND}: predicate is", [inputs["predicate"]], "must be", [_TRUTH])
    first, second = (
        results_of(COND, attrs, name, inputs["captures"]) for name in ("if_true", "if_false")
    )
    require_specs(f"{COND}: if_true gives", first, "if_false gives", second)
    return first


def _run_loop(op: str, inputs: Inputs, attrs: Attrs) -> Any:
    """An eager call gets a plan of its own, in which its captures are weights."""
    outputs = [*map(Value, Request.of_tensors(op, inputs, attrs).outputs)]
    given: dict[Value, Tensor] = {}

    def as_input(x: Tensor) -> Value:
        given[value := Value(x._storage.spec)] = x
        return value

    operands = map_inputs(as_input, {name: x for name, x in inputs.items() if name != "captures"})
    operands["captures"] = tuple(Value._of(x._storage) for x in inputs["captures"])
    graph = Graph([*given], [Node(op, operands, attrs, (*outputs,))], outputs)
    with collector_paused():
        plan = Plan(optimize(substituted(graph, current, fold=False)))
    return _returned(plan([*given.values()]))


def _run_branch(inputs: Inputs, attrs: Attrs) -> Any:
    body = attrs["if_true" if inputs["predicate"]._storage.read() else "if_false"]
    return _returned(called(body, *inputs["captures"]))


def _returned(results: list[Tensor]) -> Any:
    return results[0] if len(results) == 1 else (*results,)


def _scan_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    h, w = values(rng, (2, 19)), values(rng, (19,))
    body = trace(lambda h, x, w: (h * 0.5 + x * w, h - x), h, h, w)
    for length, reverse in ((5, False), (4, True), (0, False)):
        inputs = {"carries": [h], "xs": [values(rng, (length, *h.shape))], "captures": [w]}
        yield inputs, {"body": body, "length": length, "reverse": reverse}


def _while_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    carries = [np.array(0, np.int32), values(rng, (3, 7))]
    for limit in (np.array(3, np.int32), np.array(0, np.int32)):
        condition = trace(lambda i, x, limit: i < limit, *carries, limit)
        body = trace(lambda i, x, limit: (i + 1, x + x), *carries, limit)
        yield {"carries": carries, "captures": [limit]}, {"condition": condition, "body": body}


def _cond_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    x = values(rng, (3, 7))
    attrs = {"if_true": trace(lambda x: x * x, x), "if_false": trace(lambda x: x, x)}
    for holds in (True, False):
        yield {"predicate": np.array(holds), "captures": [x]}, attrs


register_op(
    SCAN,
    ("carries*", "xs*", "captures*"),
    {"body": None, "length": 0, "reverse": False},
    infer=_infer_scan,
    samples=_scan_samples,
    doc="Runs the graph body length times, on the carries, a row of each of xs, and the captures. "
    "It gives the next carries and then rows of ys. The result is the last carries and the ys, "
    "whose rows are in the order of those of xs, also if reverse starts at the last.",
)
register_op(
    WHILE,
    ("carries*", "captures*"),
    {"condition": None, "body": None},
    infer=_infer_while,
    samples=_while_samples,
    doc="Replaces the carries by what the graph body gives, for as long as the graph condition "
    "gives true. Both take the carries and then the captures.",
)
register_op(
    COND,
    ("predicate", "captures*"),
    {"if_true": None, "if_false": None},
    infer=_infer_cond,
    samples=_cond_samples,
    doc="What one of two graphs gives for the captures. The predicate is one bool.",
)
run_in_core(SCAN, partial(_run_loop, SCAN))
run_in_core(WHILE, partial(_run_loop, WHILE))
run_in_core(COND, _run_branch)
