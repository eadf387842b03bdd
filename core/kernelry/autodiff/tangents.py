"""Forward mode: each watched value has a tangent, which is computed along with it.

No op has a forward rule. Its pullback is linear in `dy`, so the gradient of that is the tangent:

    pullback(dy) = dy @ J        vjp(pullback, 0)(dx) = J @ dx

A plan drops the pullback itself, which nothing reads. Loops do have rules, which carry tangents
beside their carries, so memory does not grow with the count of steps.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from weakref import WeakKeyDictionary, WeakSet

from typing_extensions import override

from kernelry.autodiff import dependence
from kernelry.autodiff.linearity import require_linear
from kernelry.autodiff.tape import Entry, Sparse, Tape, dense, distinct, filled, storages_of, taped
from kernelry.engine.data.spec import Attrs, Inputs, each_input
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import KernelNotFoundError
from kernelry.engine.execution.dispatch import as_tuple, dispatch
from kernelry.engine.execution.scope import intercept
from kernelry.engine.registry.backends import get_backend
from kernelry.graph.nested.bodies import Flat, branched, called, repeated, scanned
from kernelry.graph.nested.nodes import COND, SCAN, WHILE, split

# Results, and the tangents of some of them.
Pushed = tuple[Sequence[Tensor], list[Tensor]]


class Tangents(Tape):
    """A tape that is played forwards while it is recorded, and so keeps no entries."""

    def __init__(self) -> None:
        super().__init__(())
        self.watched = WeakSet()
        # An error stands for a tangent that cannot be had, and is raised only if that is needed.
        self._known = WeakKeyDictionary[Storage, Storage | KernelNotFoundError]()
        self._notes: list[list[Entry]] = []

    def of(self, values: Sequence[Storage]) -> Sparse:
        tangents = {}
        for i, x in enumerate(values):
            if isinstance(found := self._known.get(x), KernelNotFoundError):
                raise found.with_traceback(None)  # or it would grow with each later call
            if found is not None:
                tangents[i] = Tensor(found, get_backend())
        return tangents

    def watch(self, values: Sequence[Storage], tangents: Sparse | KernelNotFoundError) -> None:
        for i, x in enumerate(values):
            if x.spec.dtype.kind in "fc" and (isinstance(tangents, Exception) or i in tangents):
                self.watched.add(x)
                self._known[x] = tangents[i]._storage if isinstance(tangents, dict) else tangents
            elif x in self.watched:  # a custom rule has the last word
                self.watched.remove(x)
                del self._known[x]

    @override
    def record(self, entry: Entry) -> None:
        if not self.watched.isdisjoint(entry.inputs):
            try:
                self._note(entry, _transposed(entry, self.of(entry.inputs)))
            except KernelNotFoundError as error:
                self._note(entry, error)

    def _note(self, entry: Entry, tangents: Sparse | KernelNotFoundError) -> None:
        self.watch(entry.outputs, tangents)
        for noted in self._notes:
            noted.append(entry)

    @override
    @contextmanager
    def noting(self) -> Iterator[list[Entry]]:
        self._notes.append([])
        try:
            yield self._notes[-1]
        finally:
            self._notes.pop()

    @override
    def _follow_nested(self, name: str, inputs: Inputs, attrs: Attrs) -> list[Tensor]:
        if name not in _RULES:
            return super()._follow_nested(name, inputs, attrs)
        given = storages_of(each_input(inputs))
        masks = dependence.of_call(name, inputs, attrs, gradient=True)
        varying = dependence.reached(masks, (i for i, x in enumerate(given) if x in self.watched))
        tangents: Sparse | KernelNotFoundError
        try:
            results, found = _RULES[name](inputs, attrs, self.of(given), varying)
            tangents = dict(enumerate(found))
        except KernelNotFoundError as error:
            results, tangents = as_tuple(dispatch(name, inputs, attrs)), error
        outputs = [*map(distinct, results)]
        made = storages_of(outputs[i] for i in varying)
        self._note(Entry(name, given, made, lambda dys: (), get_backend()), tangents)
        return outputs


def pushed(f: Flat, tensors: Sequence[Tensor], tangents: Sparse, wanted: Sequence[int]) -> Pushed:
    """`f(*tensors)`, and the tangents of the results at the `wanted` places, with zeros."""
    own = [distinct(x) if i in tangents else x for i, x in enumerate(tensors)]
    tape = Tangents()
    tape.watch(storages_of(own), tangents)
    with intercept(tape):
        results = f(*own)
    made = storages_of(results[i] for i in wanted)
    return results, dense(tape.of(made), made)


def _transposed(entry: Entry, tangents: Sparse) -> Sparse:
    outputs = [i for i, y in enumerate(entry.outputs) if y.spec.dtype.kind in "fc"]
    if not outputs:
        return {}
    wanted, inputs = {entry.inputs[i] for i in tangents}, list[int]()

    def pull_back(*dys: Tensor) -> list[Tensor]:
        shares = dict(entry.shares(dict(zip(outputs, dys, strict=True)), wanted))
        inputs[:] = shares
        return [*shares.values()]

    dys = dense({}, [entry.outputs[i] for i in outputs])
    linear = require_linear(entry.name, pull_back, dys) if entry.is_custom else pull_back
    _, pull = taped(linear, dys, range(len(dys)))
    found = pull({place: tangents[i] for place, i in enumerate(inputs)})
    return {outputs[place]: dy for place, dy in found.items()}


def _push_scan(inputs: Inputs, attrs: Attrs, tangents: Sparse, varying: list[int]) -> Pushed:
    operands, count, rows = [*each_input(inputs)], len(inputs["carries"]), len(inputs["xs"])
    carries = [i for i in varying if i < count]
    xs = [i for i in tangents if count <= i < count + rows]

    def step(*given: Tensor) -> list[Tensor]:
        state, dstate, row, drow = split(given, count, len(carries), rows)
        dxs = tangents | dict(zip(carries + xs, dstate + drow, strict=True))
        own = [*state, *row, *inputs["captures"]]
        ys, dys = pushed(partial(called, attrs["body"]), own, dxs, varying)
        return [*ys[:count], *dys[: len(carries)], *ys[count:], *dys[len(carries) :]]

    first = [*inputs["carries"], *filled(tangents, carries, operands)]
    stacks = [*inputs["xs"], *(tangents[i] for i in xs)]
    results = scanned(step, first, stacks, attrs["length"], attrs["reverse"])
    state, dstate, ys, dys = split(results, count, len(carries), len(attrs["body"].outputs) - count)
    return state + ys, dstate + dys


def _push_while(inputs: Inputs, attrs: Attrs, tangents: Sparse, varying: list[int]) -> Pushed:
    count, captures = len(inputs["carries"]), inputs["captures"]

    def holds(*given: Tensor) -> Tensor:
        return called(attrs["condition"], *given[:count], *captures)[0]

    def step(*given: Tensor) -> list[Tensor]:
        dxs = tangents | dict(zip(varying, given[count:], strict=True))
        ys, dys = pushed(partial(called, attrs["body"]), [*given[:count], *captures], dxs, varying)
        return [*ys, *dys]

    first = [*inputs["carries"], *filled(tangents, varying, inputs["carries"])]
    results = repeated(holds, step, first)
    return results[:count], results[count:]


def _push_cond(inputs: Inputs, attrs: Attrs, tangents: Sparse, varying: list[int]) -> Pushed:
    dxs = {i - 1: dx for i, dx in tangents.items()}  # the predicate is the first operand

    def branch(name: str) -> list[Tensor]:
        ys, dys = pushed(partial(called, attrs[name]), inputs["captures"], dxs, varying)
        return [*ys, *dys]

    results = branched(inputs["predicate"], partial(branch, "if_true"), partial(branch, "if_false"))
    count = len(results) - len(varying)
    return results[:count], results[count:]


# Each is given the operands' tangents, and the places of the results that have one.
_RULES: dict[str, Callable[[Inputs, Attrs, Sparse, list[int]], Pushed]] = {
    SCAN: _push_scan,
    WHILE: _push_while,
    COND: _push_cond,
}
