"""Branches and loops. Each is tried as a kernel that holds its subgraphs, traced once.

That fails where shapes differ between the branches or the steps, or depend on a step's values, and
where sequences are passed on. The trace then holds the branch taken, or the steps one by one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

from kernelry.engine.data.dtypes import bool_, float32, int64
from kernelry.engine.data.spec import Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.limits import MAX_UNROLLED_ITERATIONS, count_steps, shared_steps
from kernelry.formats.onnx.importers.operands import Ints, ints, per_axis
from kernelry.formats.onnx.registry import imports
from kernelry.formats.onnx.subgraphs import Body
from kernelry.formats.onnx.traced_loops import (
    TracedLoop,
    attempted,
    holds,
    known,
    numbered_scan,
    only_tensors,
    traced_call,
    truth,
)
from kernelry.formats.program import TensorInfo
from kernelry.graph.nested.bodies import BodyTrace, branched, specs_of
from kernelry.ops.arrangement import moveaxis, stack, unstack
from kernelry.ops.creation import asarray, ones, zeros


@imports("If", max_outputs=None)
def branch(condition: Tensor, *, then_branch: Body, else_branch: Body) -> list[Any]:
    sides = (partial(traced_call, partial(body, call=0)) for body in (then_branch, else_branch))
    if known(condition) is None and (
        results := attempted(lambda: branched(truth(condition), *sides))
    ):
        return results
    return (then_branch if holds(condition) else else_branch)(call=0)


def _stacked(
    rows: Sequence[Sequence[Tensor]],
    first_row: Callable[[], Sequence[Tensor]],
    declared: Sequence[TensorInfo],
) -> list[Tensor]:
    """Each scan output over all steps. With none, it has the shape that a first step would give."""

    def traced_specs() -> list[Spec]:
        with BodyTrace().recording():
            return specs_of(only_tensors(first_row()))

    if rows or not declared:
        return [stack(column) for column in zip(*rows, strict=True)]
    specs = attempted(traced_specs) or [
        Spec(tuple(n or 0 for n in info.shape or ()), info.dtype or float32) for info in declared
    ]
    return [zeros((0, *shape), dtype=dtype) for shape, dtype in specs]


@imports("Loop", max_outputs=None)
@shared_steps()
def loop(
    trips: Tensor | None = None, condition: Tensor | None = None, *initial: Any, body: Body
) -> list[Any]:
    going = asarray(True, bool_) if condition is None else condition
    is_heeded = condition is not None or trips is None

    def step(i: Tensor, *states: Tensor) -> list[Tensor]:
        if is_heeded:
            return body(i, ones(going.shape, dtype=bool_), *states, call=i)
        ignored, *results = only_tensors(body(i, *states, call=i))  # it is one more state
        return [going, truth(ignored), *results]

    extra = [] if is_heeded else [going]
    if traced := attempted(lambda: TracedLoop(step, [*extra, *initial])):
        return traced.run(trips, going)[len(extra) :]
    return _unrolled_loop(body, trips, going, is_heeded, initial)


def _unrolled_loop(
    body: Body, trips: Tensor | None, going: Tensor, is_heeded: bool, initial: Sequence[Any]
) -> list[Any]:
    states, rows, first_y = list(initial), [], 1 + len(initial)
    for i in count() if trips is None else range(*ints(trips)):
        if is_heeded and not holds(going):
            break
        if i == MAX_UNROLLED_ITERATIONS:
            raise ModelError(f"it has not ended after {i} iterations, the most that are unrolled.")
        count_steps(1)
        results = body(asarray(i, int64), going, *states, call=i)
        going, *states = results[:first_y]
        rows.append(results[first_y:])

    def first_row() -> list[Tensor]:
        return body(asarray(0, int64), going, *initial)[first_y:]

    return states + _stacked(rows, first_row, body.outputs[first_y:])


@imports("Scan", since=9, max_outputs=None)
@shared_steps()
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> list[Tensor]:
    def layout(axes: Ints, directions: Ints, number: int) -> list[tuple[int, slice]]:
        steps = (
            -1 if backward else 1 for backward in per_axis("directions", directions, number, 0)
        )
        orders = (slice(None, None, step) for step in steps)
        return list(zip(per_axis("axes", axes, number, 0), orders, strict=True))

    def step(i: Tensor, *given: Tensor) -> list[Tensor]:
        return body(*given, call=i)

    if not 0 < num_scan_inputs <= len(inputs):
        raise ModelError(f"num_scan_inputs is {num_scan_inputs}, but it has {len(inputs)} inputs.")
    carried = len(inputs) - num_scan_inputs
    reading = layout(scan_input_axes, scan_input_directions, num_scan_inputs)
    states, pairs = inputs[:carried], zip(inputs[carried:], reading, strict=True)
    xs = [moveaxis(x, axis, 0)[order] for x, (axis, order) in pairs]
    results = attempted(lambda: numbered_scan(step, states, xs, xs[0].shape[0]))
    results = results or _unrolled_scan(body, states, xs)
    writing = layout(scan_output_axes, scan_output_directions, len(results) - carried)
    pairs = zip(results[carried:], writing, strict=True)
    return results[:carried] + [moveaxis(y[order], 0, axis) for y, (axis, order) in pairs]


def _unrolled_scan(body: Body, states: Sequence[Tensor], xs: Sequence[Tensor]) -> list[Tensor]:
    carried, rows = len(states), []
    count_steps(max(x.shape[0] for x in xs))
    for i, items in enumerate(zip(*map(unstack, xs), strict=True)):
        results = body(*states, *items, call=i)
        states = results[:carried]
        rows.append(results[carried:])

    def first_row() -> list[Tensor]:
        return body(*states, *(zeros(x.shape[1:], dtype=x.dtype) for x in xs))[carried:]

    return [*states, *_stacked(rows, first_row, body.outputs[carried:])]
