"""Running a loop or a branch: traced once into a kernel if it can be, and else step by step.

It cannot be if a shape within it depends on values, changes between steps, or differs between the
branches. Its predicate is then read, which ends a stage unless it follows from constants and
shapes. A list passes through a kernel as one tensor, with a row for each element.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from kernelry.engine.data import dtypes
from kernelry.engine.data.dims import Length
from kernelry.engine.data.tables import shape_tensor
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError, TraceError
from kernelry.formats.limits import MAX_UNROLLED_ITERATIONS, shared_steps
from kernelry.formats.program import described
from kernelry.formats.purpose import Purpose, purpose
from kernelry.formats.run_errors import MODEL_FAULTS
from kernelry.formats.tfjs.control import counting
from kernelry.formats.tfjs.control.bodies import Body, Values
from kernelry.formats.tfjs.importers.operands import holds, ints, truth
from kernelry.formats.tfjs.importers.tensor_list import TensorList
from kernelry.graph.nested.bodies import BodyTrace, branched, repeated, scanned, specs_of
from kernelry.graph.tracing import constant_storage
from kernelry.ops.creation import asarray

# A fault that is real comes again step by step, and one in a part that never runs does not.
_UNTRACEABLE = (TraceError, ModelError, *MODEL_FAULTS)


def _packed(value: Any) -> Tensor:
    if not isinstance(value, Tensor | TensorList):
        raise ModelError(f"{value} cannot pass through a kernel.")
    return value.stacked() if isinstance(value, TensorList) else value


def _unpacked(like: Any, x: Tensor) -> Any:
    return like.holding(x) if isinstance(like, TensorList) else x


def _require_alike(first: Sequence[Any], second: Sequence[Any]) -> None:
    if [*map(type, first)] != [*map(type, second)]:
        these, those = (", ".join(map(described, each)) for each in (first, second))
        raise ModelError(f"({these}) and ({those}) are not of the same kinds.")


@shared_steps()
def branch(then: Body, other: Body, outer: Values, predicate: Tensor, *arguments: Any) -> list[Any]:
    predicate = truth(predicate)
    if constant_storage(predicate) is None and purpose.get() is not Purpose.UNROLLED:
        sides: list[list[Any]] = []

        def side(body: Body) -> list[Tensor]:
            sides.append(body(outer, arguments))
            _require_alike(sides[0], sides[-1])
            return [*map(_packed, sides[-1])]

        with suppress(*_UNTRACEABLE):
            results = branched(predicate, partial(side, then), partial(side, other))
            return [*map(_unpacked, sides[0], results)]
        sides.clear()
    return (then if holds(predicate) else other)(outer, arguments)


@shared_steps()
def loop(condition: Body, body: Body, outer: Values, *first: Any) -> list[Any]:
    return _Loop(condition, body, outer, first).results()


class _Loop:
    def __init__(self, condition: Body, body: Body, outer: Values, first: Sequence[Any]) -> None:
        self._condition, self._body, self._outer, self._first = condition, body, outer, first
        block = body.block
        # The places of the variables that change. The others stay readable as shapes and axes.
        self._moving = [i for i, name in enumerate(block.inputs) if block.outputs[i] != name]
        self._fixed = body.bound(outer, first)
        for place in self._moving:
            del self._fixed[block.inputs[place]]

    def results(self) -> list[Any]:
        condition, first = self._condition, self._first
        varying = condition.dependents(condition.block.inputs[i] for i in self._moving)
        if condition.block.outputs[0] not in varying:
            if holds(self._test(first)):
                raise ModelError("its condition holds and cannot change, so it would never end.")
            return [*first]
        if purpose.get() is Purpose.UNROLLED:
            return self._unrolled()
        counters = counting.counters(self._body, self._fixed, first)
        given = condition.bound(self._outer, first)
        count = counting.trip_count(condition, given, varying, counters)
        with suppress(*_UNTRACEABLE):
            if count is None and not self._ends_at_once():
                *state, steps = self._repeated()
                if purpose.get() is not Purpose.GRADIENT:
                    return state
                # Reverse mode does not pass through a While, so that only counts for a Scan.
                (count,) = ints(steps)
            if count is not None and count > 1:
                return self._scanned(count, counters)
        return self._unrolled()

    def _test(self, state: Sequence[Any]) -> Tensor:
        return truth(*self._condition(self._outer, state))

    def _ends_at_once(self) -> bool:
        going = self._test(self._first)
        return constant_storage(going) is not None and not holds(going)

    def _unrolled(self) -> list[Any]:
        state = [*self._first]
        for _ in range(MAX_UNROLLED_ITERATIONS + 1):
            if not holds(self._test(state)):
                return state
            state = self._body(self._outer, state)
        raise ModelError(
            f"it has not ended after {MAX_UNROLLED_ITERATIONS} iterations, "
            "the most that are unrolled."
        )

    def _state(self, places: Sequence[int], carries: Sequence[Tensor]) -> list[Any]:
        state = [*self._first]
        for place, x in zip(places, carries, strict=False):
            state[place] = _unpacked(state[place], x)
        return state

    def _carries(self, places: Sequence[int]) -> list[Tensor]:
        """A list with nothing in it takes its elements' shape from a trial step."""
        state = [*self._first]
        blank = [i for i in places if isinstance(state[i], TensorList) and state[i].is_blank]
        others = [i for i in places if i not in blank]
        carries = {i: _packed(state[i]) for i in others}

        def trial(*given: Tensor) -> list[Tensor]:
            values = self._body.bound(self._outer, self._state(others, given))
            return self._advanced(blank, values, ())

        if blank:
            _, filled = BodyTrace().traced(trial, specs_of([*carries.values()]))
            for place, value in zip(blank, filled, strict=True):
                carries[place] = state[place].stacked(value.shape[1:])
        return [carries[i] for i in places]

    def _advanced(
        self, places: Sequence[int], given: Values, more: Collection[str]
    ) -> list[Tensor]:
        """The next carries, and then `more` of the body's values."""
        wanted = [*(self._body.block.outputs[i] for i in places), *more]
        results = self._body.evaluate(given, wanted)
        _require_alike([self._first[i] for i in places], results[: len(places)])
        if not all(isinstance(y, Tensor) for y in results[len(places) :]):
            raise ModelError("an element of a list must be a tensor.")
        return [*map(_packed, results)]

    def _repeated(self) -> list[Any]:
        """The last state, and then the number of steps."""
        places = self._moving

        def step(steps: Tensor, *carries: Tensor) -> list[Tensor]:
            given = self._body.bound(self._outer, self._state(places, carries))
            return [steps + 1, *self._advanced(places, given, ())]

        def test(steps: Tensor, *carries: Tensor) -> Tensor:
            return self._test(self._state(places, carries))

        steps, *carries = repeated(test, step, [asarray(0, dtypes.int32), *self._carries(places)])
        return [*self._state(places, carries), steps]

    def _scanned(self, count: Length, counters: dict[int, counting.Progression]) -> list[Any]:
        body = self._body
        indices = [body.block.inputs[i] for i, each in counters.items() if each == (0, 1)]
        xs = dict(counting.rows_read(body, self._fixed, indices, count))
        ys = dict(counting.rows_written(body, self._first, indices, count))
        places = [i for i in self._moving if i not in ys]

        def step(*tensors: Tensor) -> list[Tensor]:
            given = body.bound(self._outer, self._state(places, tensors))
            given.update(zip(xs, tensors[len(places) :], strict=True))
            return self._advanced(places, given, ys.values())

        results = scanned(step, self._carries(places), [*map(_packed, xs.values())], count)
        state = self._state([*places, *ys], results)
        for place, (start, stride) in counters.items():
            state[place] = shape_tensor((start + count * stride,), dtypes.int32, ())
        return state
