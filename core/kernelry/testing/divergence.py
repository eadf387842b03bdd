"""Finding the first node of a graph that a backend gets wrong."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from kernelry.engine.data.conversion import borrow
from kernelry.engine.data.dtypes import Array
from kernelry.engine.execution.profile import Record, profile
from kernelry.engine.flags import flags
from kernelry.engine.registry.backends import use_backend
from kernelry.graph.ir import Graph, Node, Schedule, Value
from kernelry.graph.nested.nodes import COND, SCAN, WHILE, is_nested, split
from kernelry.graph.plans.plan import Plan
from kernelry.testing.blame import described
from kernelry.testing.comparison import Precision, disagreement

# Sums in real layers are far longer than in the samples, and fast algorithms lose a digit.
MODEL_TOLERANCES = {"float32": 1e-3}
# Rounding errors add up from node to node.
_WHOLE_GRAPH_SLACK = 10
# One level that rounds the other way moves others in the next layer, and so on, until two right
# runs differ by the noise of quantizing. So a whole quantized graph is judged by signal to noise.
_LEAST_DECIBELS = 12
# So is a product that may round its rows to 8 bits, which leaves about 45.
_ROUNDED_ROWS_DECIBELS = 30
# Of a loop's body. The first may hide a fault behind a carry of zeros.
_MOST_CALLS = 8


@dataclass(frozen=True)
class Divergence:
    """Node `index` is wrong: `alone`, or else only in one plan with the nodes before it."""

    index: int
    node: Node
    problem: str
    records: Sequence[Record]
    alone: bool


@dataclass(frozen=True)
class LayerError:
    """Of a node's first result, on the reference's inputs. Nodes count from 1."""

    node: int
    kernel: str
    result: str
    largest: float
    signal_to_noise: float
    agrees: bool


@dataclass(frozen=True)
class Outcome:
    """True if the two agree. `on_device` counts the nodes that the backend computed any of."""

    divergence: Divergence | None
    on_device: int
    layers: Sequence[LayerError] = ()

    def __bool__(self) -> bool:
        return self.divergence is None and self.on_device > 0


@dataclass(frozen=True)
class Comparison:
    """A graph to be run on `backend` and on `reference`."""

    graph: Graph
    inputs: Sequence[Array]
    backend: str
    reference: str
    precision: Precision

    def run(self, on_node: Callable[[int, Node], None]) -> Outcome:
        with flags.override(small_route=False, strict=True, check_numerics=False, fallback="allow"):
            alone = self._node_by_node(on_node)
            return replace(alone, divergence=self._together()) if alone else alone

    def _node_by_node(self, on_node: Callable[[int, Node], None]) -> Outcome:
        """Each node gets the reference's inputs, so that no error is inherited."""
        known = dict(zip(self.graph.inputs, self.inputs, strict=True))
        first, layers, on_device = None, [], 0
        for index, node in enumerate(self.graph.nodes):
            on_node(index, node)
            inputs = [value for value in dict.fromkeys(node.operands()) if not value.is_constant]
            part, given = Graph(inputs, [node], node.outputs), [known[v] for v in inputs]
            expected = self._expected(part, given)
            problem, records, got = self._judge(part, given, expected)
            is_here = self._was_computed_here(node, records)
            on_device += is_here
            if is_here and got:
                error = _error(got[0], self.precision.expected(expected[0], got[0]))
                result = str(node.output.spec)
                layers.append(LayerError(index + 1, node.op, result, *error, not problem))
            if problem and not first:
                first = Divergence(index, node, problem, records, alone=True)
                first = (is_nested(node) and self._inside(first, known)) or first
            if problem and not got:  # it raised, and the device may be in any state
                break
            known.update(zip(node.outputs, expected, strict=True))
            for value in inputs:
                if self.graph.consumers(value)[-1] is node:
                    del known[value]
        return Outcome(first, on_device, layers)

    def _inside(self, outer: Divergence, known: dict[Value, Array]) -> Divergence | None:
        """The node to blame in the body of a loop or a branch, if one is wrong by itself."""
        given = [known[x] if x.constant is None else x.constant for x in outer.node.operands()]
        for name, inputs in islice(self._calls_in(outer.node, given), _MOST_CALLS):
            inner = replace(self, graph=outer.node.attrs[name], inputs=inputs)
            if found := inner._node_by_node(lambda *_: None).divergence:
                place = f"node {found.index + 1} in the {name} of that {outer.node.op}"
                return replace(found, index=outer.index, problem=f"{found.problem} It is {place}.")
        return None

    def _calls_in(self, node: Node, given: list[Array]) -> Iterator[tuple[str, list[Array]]]:
        """The name of each body that the node runs, with its inputs on the reference."""
        if node.op is COND:
            yield "if_true" if given[0] else "if_false", given[1:]
        elif node.op is SCAN or node.op is WHILE:
            count = len(node.inputs["carries"])
            carries, xs, captures = split(given, count, len(node.inputs.get("xs", ())))
            for i in range(node.attrs.get("length", _MOST_CALLS)):
                inputs = [
                    *carries,
                    *(x[~i if node.attrs["reverse"] else i, ...] for x in xs),
                    *captures,
                ]
                if node.op is WHILE:
                    yield "condition", inputs
                    if not self._expected(node.attrs["condition"], inputs)[0]:
                        return
                yield "body", inputs
                carries = self._expected(node.attrs["body"], inputs)[:count]

    def _was_computed_here(self, node: Node, records: Sequence[Record]) -> bool:
        """A decomposed call is recorded under the backend wherever its pieces go."""
        ran = any(r.backend == self.backend and r.route != "decomposed" for r in records)
        return ran and any(value.spec.size for value in node.outputs)

    def _together(self) -> Divergence | None:
        """A backend that fuses nodes or reuses buffers can be right on each and wrong on all."""
        nodes = self.graph.nodes

        def problem_up_to(index: int) -> str | None:
            done, rest = nodes[: index + 1], set(nodes[index + 1 :]) | {None}
            made = (value for node in done for value in node.outputs)
            live: list[Value] = [v for v in made if not rest.isdisjoint(self.graph.consumers(v))]
            part = Graph(self.graph.inputs, done, live)
            expected = self._expected(part, self.inputs)
            return self._judge(part, self.inputs, expected, _WHOLE_GRAPH_SLACK)[0]

        if not nodes or not (problem := problem_up_to(len(nodes) - 1)):
            return None
        index = bisect_left(range(len(nodes) - 1), True, key=lambda i: bool(problem_up_to(i)))
        return Divergence(index, nodes[index], problem_up_to(index) or problem, (), alone=False)

    def _expected(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        with use_backend(self.reference):
            results = Schedule(graph, graph.nodes).run([borrow("compare", x) for x in inputs])
        return [y.numpy() for y in results]

    def _judge(
        self, graph: Graph, inputs: Sequence[Array], expected: Sequence[Array], slack: int = 1
    ) -> tuple[str | None, list[Record], list[Array]]:
        """The problem if there is one, what ran, and the results."""
        with use_backend(self.backend), profile() as ran, np.errstate(all="ignore"):
            try:
                # Copied, so that a kernel which writes to an input cannot spoil the reference.
                results = Plan(graph)([borrow("compare", x.copy()) for x in inputs])
                arrays = [y.numpy() for y in results]
            except Exception as error:
                return described(error), ran.records, []
        made = (value for node in graph.nodes for value in node.outputs)
        tolerance = slack * self.precision.tolerance(x.dtype for x in (*graph.inputs, *made))
        enough = math.inf
        if slack > 1 and any(map(rounds, graph.nodes)):
            enough = _LEAST_DECIBELS
        elif any(node.attrs.get("rounds_a") for node in graph.nodes):
            enough = _ROUNDED_ROWS_DECIBELS
        for value, result, exact in zip(graph.outputs, arrays, expected, strict=True):
            got, maker = self.precision.rounded(result), graph.producer(value)
            want = self.precision.expected(exact, got)
            levels = slack * self.precision.levels(maker.op, got.dtype) if maker else 0
            wrong = disagreement(got, want, tolerance, _typical(want), levels)
            if wrong and not _error(got, want)[1] > enough:
                return wrong, ran.records, arrays
        return None, ran.records, arrays


def rounds(node: Node) -> bool:
    """Whether it makes levels, of its result or on the way."""
    return "quantizes" in node.traits.properties or bool(node.attrs.get("rounds_a"))


def _error(got: Array, want: Array) -> tuple[float, float]:
    """The largest, and signal to noise in decibels. The signal of levels is about their mean."""
    if want.dtype.kind not in "biufc" or not want.size:
        return 0.0, math.inf
    wide = want.astype(np.result_type(want.dtype, np.float64))
    with np.errstate(all="ignore"):
        noise = np.where((got == want) | (np.isnan(got) & np.isnan(wide)), 0, np.abs(got - wide))
        signal = np.where(np.isfinite(wide), wide - wide.mean() * (want.dtype.kind in "iu"), 0)
        ratio = np.sum(np.abs(signal) ** 2) / np.sum(noise**2) if noise.any() else math.inf
        return float(noise.max()), float(10 * np.log10(ratio))


def _typical(array: Array) -> float:
    """A model's values have any scale, and after a ReLU most of them may be zero."""
    if array.dtype.kind not in "fc":
        return 0.0
    magnitudes = np.abs(array[np.isfinite(array) & (array != 0)]).astype(np.float64)
    # The mean follows the few large values whose rounding errors reach their neighbours.
    # The cap keeps a mask of huge numbers from excusing everything.
    return min(magnitudes.mean(), 100 * np.median(magnitudes)) if magnitudes.size else 1.0
