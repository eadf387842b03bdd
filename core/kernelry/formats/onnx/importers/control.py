"""Branches and loops. A trace holds the branch taken, and a loop's iterations one after another."""

from collections.abc import Sequence
from itertools import count

from kernelry.engine.data.dtypes import bool_, float32, int64
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.limits import count_steps, shared_steps
from kernelry.formats.onnx.importers.operands import Ints, ints, per_axis
from kernelry.formats.onnx.registry import imports
from kernelry.formats.onnx.subgraphs import Body
from kernelry.formats.program import TensorInfo
from kernelry.ops.arrangement import moveaxis, stack, unstack
from kernelry.ops.creation import asarray, zeros

_MAX_ITERATIONS = 10_000


def _holds(condition: Tensor) -> bool:
    return bool(condition.numpy().item())


@imports("If", max_outputs=None)
def branch(condition: Tensor, *, then_branch: Body, else_branch: Body) -> list[Tensor]:
    return then_branch() if _holds(condition) else else_branch()


def _stacked(rows: Sequence[Sequence[Tensor]], declared: Sequence[TensorInfo]) -> list[Tensor]:
    """Each scan output over all iterations. With none, only its declaration tells the shape."""
    if rows:
        return [stack(column) for column in zip(*rows, strict=True)]
    return [
        zeros((0, *(n or 0 for n in info.shape or ())), dtype=info.dtype or float32)
        for info in declared
    ]


@imports("Loop", max_outputs=None)
@shared_steps()
def loop(
    trips: Tensor | None = None, condition: Tensor | None = None, *initial: Tensor, body: Body
) -> list[Tensor]:
    going = asarray(True, bool_) if condition is None else condition
    states, rows = list(initial), []
    for i in count() if trips is None else range(*ints(trips)):
        if (condition is not None or trips is None) and not _holds(going):
            break
        if i == _MAX_ITERATIONS:
            raise ModelError(f"it has not ended after {i} iterations, the most that are unrolled.")
        count_steps(1)
        going, *results = body(asarray(i, int64), going, *states)
        states = results[: len(initial)]
        rows.append(results[len(initial) :])
    return states + _stacked(rows, body.outputs[1 + len(initial) :])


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
    def layout(axes: Ints, directions: Ints, number: int) -> list[tuple[int, int]]:
        backward = per_axis("directions", directions, number, 0)
        return list(zip(per_axis("axes", axes, number, 0), backward, strict=True))

    if not 0 < num_scan_inputs <= len(inputs):
        raise ModelError(f"num_scan_inputs is {num_scan_inputs}, but it has {len(inputs)} inputs.")
    carried = len(inputs) - num_scan_inputs
    states, rows = list(inputs[:carried]), []
    reading = layout(scan_input_axes, scan_input_directions, num_scan_inputs)
    count_steps(max(x.shape[axis] for x, (axis, _) in zip(inputs[carried:], reading, strict=True)))
    sequences = [
        unstack(x, axis=axis)[:: -1 if backward else 1]
        for x, (axis, backward) in zip(inputs[carried:], reading, strict=True)
    ]
    for items in zip(*sequences, strict=True):
        results = body(*states, *items)
        states = results[:carried]
        rows.append(results[carried:])
    outputs = _stacked(rows, body.outputs[carried:])
    writing = layout(scan_output_axes, scan_output_directions, len(outputs))
    return states + [
        moveaxis(y[::-1] if backward else y, 0, axis)
        for y, (axis, backward) in zip(outputs, writing, strict=True)
    ]


@imports("OptionalHasElement", since=18)
def optional_has_element(x: Tensor | None = None) -> Tensor:
    return asarray(x is not None)


@imports("OptionalGetElement", since=18)
def optional_get_element(x: Tensor) -> Tensor:
    return x
