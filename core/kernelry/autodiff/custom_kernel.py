"""The kernel that carries a `custom_grad` rule through a loop or a batch, to a tape outside it.

    CustomGrad(arguments, captures)    forward(arguments, captures) -> results
                                       backward(arguments, dys, captures) -> gradients

`backward` computes again whatever it needs of `forward`. Plans hold only the latter.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kernelry.autodiff.tape import Entry, Followed, Sparse, Tape, dense, storages_of
from kernelry.engine.data.spec import Attrs, Inputs, Spec, each_input
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError
from kernelry.engine.execution.dispatch import as_tuple, dispatch
from kernelry.engine.registry.backends import get_backend
from kernelry.engine.registry.ops import register_op, run_in_core
from kernelry.graph.ir import Value
from kernelry.graph.nested.bodies import BodyTrace, called, specs_of
from kernelry.graph.nested.nodes import CUSTOM_GRAD
from kernelry.graph.nested.ops import require_specs, results_of
from kernelry.graph.recording import trace
from kernelry.ops.sample_data import Rng, values


def with_rule(
    name: str,
    f: Callable[..., tuple[Sequence[Tensor], Callable[[list[Tensor]], Sequence[Any]]]],
    arguments: Sequence[Tensor],
) -> list[Tensor]:
    """`f(*arguments)` gives its results, and a function from their gradients to the arguments'."""
    body, inputs = BodyTrace(), [*map(Value, specs_of(arguments))]
    with body.recording():
        own = [*map(body.tensor_of, inputs)]
        given = storages_of(own)
        results, backward = f(*own)
        outputs, dys = [*map(body.value_of, results)], [*map(Value, specs_of(results))]
        if not outputs:
            return []
        entry = Entry(name, given, (), lambda dys: backward([*dys.values()]), get_backend())
        floats = {x for x in given if x.spec.dtype.kind in "fc"}
        shares = dict(entry.shares(dict(enumerate(map(body.tensor_of, dys))), floats))
    gradients = [*map(body.value_of, shares.values())]
    (first, second), captures = body.closed((inputs, outputs), ([*inputs, *dys], gradients))
    attrs = {"forward": first, "backward": second, "gives": (*shares,), "name": name}
    operands = {"arguments": (*arguments,), "captures": captures}
    return [*as_tuple(dispatch(CUSTOM_GRAD, operands, attrs))]


def not_closed(name: str) -> ArgumentError:
    return ArgumentError(
        f"{name}: its value depends on a tensor that is being differentiated, but is not among "
        "its positional arguments. Pass that tensor by position, or use kr.stop_gradient."
    )


def _follow(inputs: Inputs, attrs: Attrs, masks: list[int], watched: list[int]) -> Followed:
    arguments, captures = inputs["arguments"], inputs["captures"]
    if any(mask >> i & 1 for mask in masks for i in watched if i >= len(arguments)):
        raise not_closed(attrs["name"])
    outputs = as_tuple(dispatch(CUSTOM_GRAD, inputs, attrs))

    def pull_back(dys: Sparse) -> Sparse:
        shares = called(attrs["backward"], *arguments, *dense(dys, storages_of(outputs)), *captures)
        return dict(zip(attrs["gives"], shares, strict=True))

    return outputs, pull_back


def _infer(inputs: Inputs, attrs: Attrs) -> list[Spec]:
    arguments, gives = inputs["arguments"], attrs["gives"]
    results = results_of(CUSTOM_GRAD, attrs, "forward", [*each_input(inputs)])
    if not isinstance(gives, tuple) or any(i not in range(len(arguments)) for i in gives):
        raise ArgumentError(f"{CUSTOM_GRAD}: gives is {gives!r}. Use places among the arguments.")
    if not isinstance(attrs["name"], str):
        raise ArgumentError(f"{CUSTOM_GRAD}: name is {attrs['name']!r}. Use a string.")
    if gives:
        given = [*arguments, *results, *inputs["captures"]]
        shares = results_of(CUSTOM_GRAD, attrs, "backward", given)
        wanted = [arguments[i] for i in gives]
        require_specs(f"{CUSTOM_GRAD}: backward gives", shares, "must give", wanted)
    return results


def _run(inputs: Inputs, attrs: Attrs) -> Any:
    results = called(attrs["forward"], *each_input(inputs))
    return results[0] if len(results) == 1 else (*results,)


def _samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    x, w = values(rng, (3, 7)), values(rng, (7,))
    forward = trace(lambda x, w: x * w, x, w)
    backward = trace(lambda x, w, dy: (dy * w, (dy * x).sum(0)), x, w, x)
    yield {"arguments": [x, w]}, {"forward": forward, "backward": backward, "gives": (0, 1)}
    attrs = {"forward": forward, "backward": trace(lambda x, dy, w: dy * w, x, x, w), "gives": (0,)}
    yield {"arguments": [x], "captures": [w]}, attrs


register_op(
    CUSTOM_GRAD,
    ("arguments*", "captures*"),
    {"forward": None, "backward": None, "gives": (), "name": "custom_grad"},
    infer=_infer,
    samples=_samples,
    doc="What the graph forward gives for the arguments and the captures. For the arguments, the "
    "results' gradients and the captures, the graph backward gives the gradients of the arguments "
    "at the places in gives. Only differentiation calls it, and the optimizer leaves just forward.",
)
run_in_core(CUSTOM_GRAD, _run)
Tape.nested[CUSTOM_GRAD] = _follow
