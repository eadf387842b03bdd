"""ONNX's Loop as a Scan or a While, from one trace of its body.

    i = 0
    while going and i < trips:
        going, *states, *ys = body(i, *states)      # the ys are stacked
        i += 1

If the body's `going` is a constant, the number of steps is known before the first, and this is a
Scan. Otherwise it is a While. That can neither stack nor give a reverse gradient, so for those it
only counts the steps, which ends a stage, and a Scan of that length gives the results.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from kernelry.engine.data.dims import Dim, Length
from kernelry.engine.data.dtypes import bool_, int64
from kernelry.engine.data.spec import Attrs, Inputs, Spec
from kernelry.engine.data.tables import listed
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import KernelryError, ModelError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.execution.scope import intercept
from kernelry.formats.limits import MAX_UNROLLED_ITERATIONS
from kernelry.formats.program import Container
from kernelry.formats.purpose import Purpose, purpose
from kernelry.graph.ir import Graph
from kernelry.graph.nested.bodies import BodyTrace, Flat, called, repeated, scanned, specs_of
from kernelry.graph.rewriting import live_nodes
from kernelry.graph.tracing import DataNeeded, constant_storage
from kernelry.ops import reduction
from kernelry.ops.creation import asarray, astype
from kernelry.ops.elementwise import where
from kernelry.ops.manipulation import reshape

_Result = TypeVar("_Result")
# Exporters spell "no limit" as the largest int32 or int64.
_ENDLESS, _NO_LIMIT = 2**31 - 1, 2**63 - 1


def attempted(tracing: Callable[[], _Result]) -> _Result | None:
    """None if one trace of a body does not serve. A real fault shows again when it is unrolled."""
    if purpose.get() is not Purpose.UNROLLED:
        with suppress(KernelryError, MemoryError):
            return tracing()
    return None


def only_tensors(values: Sequence[Any]) -> list[Tensor]:
    if any(isinstance(value, Container) for value in values):
        raise ModelError("a kernel that holds a graph takes and gives only tensors.")
    return [*values]


def traced_call(body: Callable[..., Sequence[Any]], *inputs: Tensor) -> list[Tensor]:
    """The results of a body that may never run."""
    with intercept(_checking_indices):
        return only_tensors(body(*inputs))


def _checking_indices(name: str, inputs: Inputs, attrs: Attrs) -> Any:
    """A compiler refuses a bad constant index even where no run would reach it."""
    result = dispatch(name, inputs, attrs)
    indices = inputs["indices"] if name in ("GatherV2", "Scatter") else None
    if indices is not None and constant_storage(indices) is not None and indices.size:
        length = inputs["x"].shape[attrs["axis"]]
        for end in (reduction.min(indices), reduction.max(indices)) if indices.ndim else [indices]:
            if not -length <= listed(end)[0] < length:
                raise ModelError("an index is out of range.")
    return result


def truth(condition: Tensor) -> Tensor:
    return astype(reshape(condition, ()), bool_)


def holds(condition: Tensor) -> bool:
    return bool(condition.numpy().item())


def known(condition: Tensor) -> bool | None:
    """Its value, if that follows from constants and shapes."""
    return None if constant_storage(condition) is None else holds(condition)


def numbered_scan(
    step: Flat, states: Sequence[Tensor], xs: Sequence[Tensor], length: Length
) -> list[Tensor]:
    """As `scanned`, but `step` takes the iteration's number first."""

    def counting(i: Tensor, *given: Tensor) -> list[Tensor]:
        return [i + 1, *traced_call(step, i, *given)]

    return scanned(counting, [asarray(0, int64), *only_tensors(states)], xs, length)[1:]


class TracedLoop:
    """`step(i, *states)` gives whether to go on, the next states and the ys."""

    def __init__(self, step: Flat, states: Sequence[Tensor]) -> None:
        def checked(*given: Tensor) -> list[Tensor]:
            going, *results = traced_call(step, *given)
            if specs_of(results[: len(states)]) != specs_of(states):
                raise ModelError("a state changes its shape or dtype.")
            self._goes_on = known(going)
            return [truth(going), *results]

        self._states, trace = only_tensors(states), BodyTrace()
        sides = trace.traced(checked, [Spec((), int64), *specs_of(states)])
        (self._body,), self._captures = trace.closed(sides)

    def run(self, trips: Tensor | None, condition: Tensor) -> list[Tensor]:
        """The last states, and the stacked ys."""
        most = asarray(_NO_LIMIT, int64) if trips is None else astype(reshape(trips, ()), int64)
        if not known(condition):
            most = where(truth(condition), most, 0)
        length = 0 if known(condition) is False else self._length_beforehand(most)
        if length is None:
            has_ys = len(self._body.outputs) > 1 + len(self._states)
            if not has_ys and purpose.get() is not Purpose.GRADIENT:
                return self._while(most)[1:]
            (length,) = listed(self._while(most)[0])
        return numbered_scan(lambda *given: self._step(*given)[1:], self._states, (), length)

    def _step(self, *given: Tensor) -> list[Tensor]:
        return called(self._body, *given, *self._captures)

    def _while(self, most: Tensor) -> list[Tensor]:
        """The number of steps, and the last states."""

        def step(_: Tensor, i: Tensor, *states: Tensor) -> list[Tensor]:
            going, *results = self._step(i, *states)
            return [going, i + 1, *results[: len(states)]]

        carries = [asarray(True), asarray(0, int64), *self._states]
        return repeated(lambda going, i, *_: going & (i < most), step, carries)[1:]

    def _length_beforehand(self, most: Tensor) -> Length | None:
        is_constant = constant_storage(most) is not None
        if self._goes_on is None:
            # Only a transform gains from the time that this takes.
            return self._counted(most) if is_constant and purpose.get() is not Purpose.RUN else None
        if not is_constant and purpose.get() is Purpose.JIT:
            return None
        try:
            length: Length = Dim.max(listed(most)[0], 0)
        except DataNeeded:  # an outer loop computes it
            return None
        if self._goes_on and length >= _ENDLESS:
            raise ModelError(
                f"it would not end: its condition stays true, and it has no trip count under "
                f"{_ENDLESS}. Give it one."
            )
        return length if self._goes_on else Dim.min(length, 1)

    def _counted(self, most: Tensor) -> int | None:
        """The number of steps, if the condition follows from counters, constants and shapes."""
        places, part = self._deciding_part()
        states, limit = [self._states[place] for place in places], int(most)
        with BodyTrace().recording():  # which folds constants, and is then dropped
            for i in range(MAX_UNROLLED_ITERATIONS):
                if i >= limit:
                    return i
                going, *states = called(part, asarray(i, int64), *states, *self._captures)
                if not (goes_on := known(going)):
                    return None if goes_on is None else i + 1
        return None

    def _deciding_part(self) -> tuple[list[int], Graph]:
        """The places of the states that bear on the condition, and the body for those alone."""
        (i, *inputs), (going, *results) = self._body.inputs, self._body.outputs
        count, places = len(self._states), list[int]()
        while True:
            outputs = [going, *(results[place] for place in places)]
            nodes = live_nodes(self._body.nodes, outputs)
            read = {*outputs, *(x for node in nodes for x in node.operands())}
            if places == (more := [place for place in range(count) if inputs[place] in read]):
                own = [i, *(inputs[place] for place in places), *inputs[count:]]
                return places, Graph(own, nodes, outputs)
            places = more
