"""The gradients of Scan, While and Cond.

A Scan that is on a tape also gives the carries with which each step began. Its gradient is a Scan
the other way, which runs each step again on a tape of its own:

    for carries, row, dy in reversed(zip(saved, xs, dys)):
        dcarries, drow, dcaptures = vjp(body, carries, row, captures)(dcarries, dy)
        totals += dcaptures

In a plan, `tidy_loops` drops the saved carries that this does not read.
"""

from collections.abc import Sequence
from functools import partial

from kernelry.autodiff import dependence
from kernelry.autodiff.tape import Followed, Sparse, Tape, filled, taped
from kernelry.engine.data.spec import Attrs, Inputs, each_input
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import KernelNotFoundError
from kernelry.engine.execution.dispatch import as_tuple, dispatch
from kernelry.graph.ir import Graph
from kernelry.graph.nested.bodies import branched, called, scanned
from kernelry.graph.nested.nodes import COND, SCAN, WHILE, split


def _follow_scan(inputs: Inputs, attrs: Attrs, masks: list[int], watched: list[int]) -> Followed:
    body, count, operands = attrs["body"], len(inputs["carries"]), [*each_input(inputs)]
    saving = Graph(body.inputs, body.nodes, [*body.outputs, *body.inputs[:count]])
    outputs, saved = split(as_tuple(dispatch(SCAN, inputs, {**attrs, "body": saving})), len(masks))
    stacks = [*saved, *inputs["xs"]]

    def pull_back(dys: Sparse) -> Sparse:
        wanted = _needed(masks, dys, {*watched, *dependence.reached(masks[:count], watched)})
        carries, xs = [i for i in wanted if i < count], [i for i in wanted if i < len(stacks)]
        xs, captures, ys = xs[len(carries) :], wanted[len(xs) :], [i for i in dys if i >= count]

        def step(*given: Tensor) -> list[Tensor]:
            dcarries, totals, own, drows = split(given, len(carries), len(captures), len(stacks))
            own += inputs["captures"]
            _, pull = taped(partial(called, body), own, wanted)
            dxs = pull(dict(zip(carries + ys, dcarries + drows, strict=True)))
            totals = [x + dxs[i] if i in dxs else x for i, x in zip(captures, totals, strict=True)]
            return [*filled(dxs, carries, own), *totals, *filled(dxs, xs, own)]

        first = [*filled(dys, carries, operands), *filled({}, captures, operands)]
        rows = [*stacks, *(dys[i] for i in ys)]
        found = scanned(step, first, rows, attrs["length"], not attrs["reverse"])
        return dict(zip(carries + captures + xs, found, strict=True))

    return outputs, pull_back


def _follow_cond(inputs: Inputs, attrs: Attrs, masks: list[int], watched: list[int]) -> Followed:
    captures = inputs["captures"]

    def pull_back(dys: Sparse) -> Sparse:
        wanted = _needed(masks, dys, set(watched))
        places = [i - 1 for i in wanted]  # the predicate is the first operand

        def branch(name: str) -> list[Tensor]:
            _, pull = taped(partial(called, attrs[name]), captures, places)
            return filled(pull(dys), places, captures)

        sides = partial(branch, "if_true"), partial(branch, "if_false")
        return dict(zip(wanted, branched(inputs["predicate"], *sides), strict=True))

    return as_tuple(dispatch(COND, inputs, attrs)), pull_back


def _follow_while(inputs: Inputs, attrs: Attrs, masks: list[int], watched: list[int]) -> Followed:
    def refuse(dys: Sparse) -> Sparse:
        raise KernelNotFoundError(
            f"grad: the result depends on carry {min(dys)} of a while_loop, a "
            f"{dys[min(dys)]._storage.spec}, and such a loop has no reverse gradient, since its "
            "count of steps is not known. Use kr.scan with a fixed length, or kr.jvp, or pass "
            "that value through kr.stop_gradient."
        )

    return as_tuple(dispatch(WHILE, inputs, attrs)), refuse


def _needed(masks: Sequence[int], dys: Sparse, varying: set[int]) -> list[int]:
    """Those of the `varying` operands that lead to a result with a gradient."""
    needed = dependence.union(masks[i] for i in dys)
    return sorted(i for i in varying if needed >> i & 1)


Tape.nested |= {SCAN: _follow_scan, COND: _follow_cond, WHILE: _follow_while}
