"""Batches of the kernels that hold graphs. Each stays one such kernel, with a batched body.

Where the examples disagree on a condition, all of them run and a select keeps the right results.
An example that would not have run the body must not fail in it, say by an index out of range, or
put a NaN into a gradient. So it is given a stand-in: the operands of one that does run.
"""

from collections.abc import Container, Sequence
from functools import partial

from kernelry.autodiff import dependence
from kernelry.autodiff.custom_kernel import with_rule
from kernelry.autodiff.tape import is_differentiating
from kernelry.batching.batcher import Batcher, mapped
from kernelry.batching.operands import BatchCall, Operand, moved
from kernelry.engine.data.dtypes import int32
from kernelry.engine.data.spec import each_input
from kernelry.engine.data.tensor import Tensor
from kernelry.graph.ir import Graph
from kernelry.graph.nested.bodies import branched, called, repeated, scanned
from kernelry.graph.nested.nodes import COND, CUSTOM_GRAD, SCAN, WHILE, split
from kernelry.ops.creation import zeros
from kernelry.ops.elementwise import where
from kernelry.ops.indexing import take
from kernelry.ops.promotion import cast
from kernelry.ops.stop_gradient import held_constant


def _scan(call: BatchCall) -> list[Operand]:
    varying, xs, count = _varying(call), call.inputs["xs"], len(call.inputs["carries"])

    def step(*given: Tensor) -> list[Tensor]:
        rows = [Operand(row, x.varies) for row, x in zip(given[count:], xs, strict=True)]
        own = [*_operands(given[:count], varying), *rows, *call.inputs["captures"]]
        return _tensors(call, _run(call, "body", own), varying)

    first = _tensors(call, call.inputs["carries"], varying)
    stacks = [moved(x.data, 0, 1) if x.varies else x.data for x in xs]
    ys = scanned(step, first, stacks, call.attrs["length"], call.attrs["reverse"])
    ys = [moved(y, 1, 0) if i >= count and i in varying else y for i, y in enumerate(ys)]
    return _operands(ys, varying)


def _while(call: BatchCall) -> list[Operand]:
    varying, captures = _varying(call), call.inputs["captures"]
    first = _tensors(call, call.inputs["carries"], varying)
    (tested,) = dependence.of_graph(call.attrs["condition"], gradient=False)
    given = [*_operands(first, varying), *captures]
    if tested & dependence.bits(i for i, x in enumerate(given) if x.varies):
        return _operands(_while_any(call, given), varying)

    def holds(*carries: Tensor) -> Tensor:
        return _run(call, "condition", [*_operands(carries, varying), *captures])[0].data

    def step(*carries: Tensor) -> list[Tensor]:
        return _tensors(
            call, _run(call, "body", [*_operands(carries, varying), *captures]), varying
        )

    return _operands(repeated(holds, step, first), varying)


def _while_any(call: BatchCall, given: Sequence[Operand]) -> list[Tensor]:
    """An example that has ended repeats its last step, which is known to be safe."""
    count = len(call.outputs)
    everything, results = range(count), [x.data for x in given[:count]]
    if call.size == 0:
        return results
    running = _run(call, "condition", given)[0].whole(call.size)
    fed, captures = split(_with_stand_ins(running, given), count)

    def step(running: Tensor, *carries: Tensor) -> list[Tensor]:
        results, fed = split(carries, count)
        own = [*_operands(fed, everything), *captures]
        new = _tensors(call, _run(call, "body", own), everything)
        (holds,) = _run(call, "condition", [*_operands(new, everything), *captures])
        still = running & holds.data
        return [still, *_selected(running, new, results), *_selected(still, new, fed)]

    first = [running, *results, *(x.data for x in fed)]
    return repeated(lambda running, *_: running.any(), step, first)[1 : 1 + count]


def _cond(call: BatchCall) -> list[Operand]:
    varying, predicate, captures = _varying(call), call.inputs["predicate"], call.inputs["captures"]

    def branch(name: str, given: Sequence[Operand] = captures) -> list[Tensor]:
        return _tensors(call, _run(call, name, given), varying)

    def for_all(name: str, takes_it: Tensor) -> list[Tensor]:
        if call.size == 0 or not (is_differentiating() or _may_fail(call.attrs[name])):
            return branch(name)
        return branched(
            takes_it.any(),
            lambda: branch(name, _with_stand_ins(takes_it, captures)),
            lambda: [zeros((call.size, *y.shape), dtype=y.dtype) for y in call.outputs],
        )

    truth = predicate.data
    if predicate.varies:
        ys = _selected(truth, for_all("if_true", truth), for_all("if_false", ~truth))
    else:
        ys = branched(truth, partial(branch, "if_true"), partial(branch, "if_false"))
    return _operands(ys, varying)


def _custom_grad(call: BatchCall) -> list[Operand]:
    arguments, captures = call.inputs["arguments"], call.inputs["captures"]
    everything = range(len(call.outputs))

    def forward(*given: Tensor) -> tuple[list[Tensor], partial[list[Tensor | None]]]:
        own = [Operand(data, x.varies) for data, x in zip(given, arguments, strict=True)]
        results = _tensors(call, _run(call, "forward", [*own, *captures]), everything)
        return results, partial(backward, own)

    def backward(own: list[Operand], dys: list[Tensor]) -> list[Tensor | None]:
        shares: list[Tensor | None] = [None] * len(own)
        found = _run(call, "backward", [*own, *_operands(dys, everything), *captures])
        for i, dx in zip(call.attrs["gives"], found, strict=True):
            shares[i] = dx.whole(call.size) if own[i].varies else dx.whole(call.size).sum(0)
        return shares

    return _operands(
        with_rule(call.attrs["name"], forward, [x.data for x in arguments]), everything
    )


def _varying(call: BatchCall) -> list[int]:
    """The places of the results that differ between examples."""
    masks = dependence.of_call(call.op, call.inputs, call.attrs, gradient=False)
    return dependence.reached(masks, (i for i, x in enumerate(each_input(call.inputs)) if x.varies))


def _run(call: BatchCall, name: str, given: Sequence[Operand]) -> list[Operand]:
    return mapped(partial(called, call.attrs[name]), given, call.size)


def _operands(tensors: Sequence[Tensor], varying: Container[int]) -> list[Operand]:
    return [Operand(x, i in varying) for i, x in enumerate(tensors)]


def _tensors(call: BatchCall, given: Sequence[Operand], varying: Container[int]) -> list[Tensor]:
    return [x.whole(call.size) if i in varying else x.data for i, x in enumerate(given)]


def _selected(truth: Tensor, first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(first, second, strict=True)
    return [where(Operand(truth, True).aligned(a.ndim - 1), a, b) for a, b in pairs]


def _with_stand_ins(runs: Tensor, given: Sequence[Operand]) -> list[Operand]:
    first = cast(runs, int32).argmax()

    def replaced(x: Tensor) -> Operand:
        return Operand(_selected(runs, [x], [held_constant(take(x, first, axis=0))])[0], True)

    return [replaced(x.data) if x.varies else x for x in given]


def _may_fail(body: Graph) -> bool:
    """Whether some values make it raise an error, or never end."""
    return any(
        not (node.traits.built_in and (node.traits.kind or node.traits.layer))
        or not node.inputs.keys().isdisjoint(("indices", "starts", "lengths"))
        or (node.op == "Pow" and node.output.dtype.kind == "i")
        for node in body.nodes
    )


Batcher.nested |= {SCAN: _scan, WHILE: _while, COND: _cond, CUSTOM_GRAD: _custom_grad}
