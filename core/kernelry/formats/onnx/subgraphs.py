"""Graphs that are attributes of a node, and that see the values around it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.noise import KEYS, keys_of_call
from kernelry.formats.program import Step, TensorInfo, applied, in_running_order


@dataclass(frozen=True, eq=False)
class Body:
    """Called with its inputs, it returns its outputs. `outer` gives the values of `captures`."""

    inputs: Sequence[str]
    outputs: Sequence[TensorInfo]
    weights: Mapping[str, Tensor]
    steps: Sequence[Step]
    captures: Sequence[str]
    outer: Mapping[str, Any] = field(default_factory=dict)
    # Its node's number, and a count of its calls, which give each call its own random keys.
    node: int = 0
    calls: Iterator[int] = field(default_factory=count)

    @classmethod
    def of(
        cls,
        inputs: Sequence[str],
        outputs: Sequence[TensorInfo],
        weights: Mapping[str, Tensor],
        steps: Sequence[Step],
    ) -> "Body":
        results = [info.name for info in outputs]
        own = {"", *inputs, *weights, *(name for step in steps for name in step.outputs)}
        used = dict.fromkeys([*(name for step in steps for name in step.inputs), *results])
        captures = [name for name in used if name not in own]
        ordered = in_running_order(steps, {*inputs, *weights, *captures}, results)
        return cls(inputs, outputs, weights, ordered, captures)

    def __call__(self, *inputs: Any, call: int | Tensor | None = None) -> list[Any]:
        """`call` is a loop's iteration, for a body that may be traced more or less than once."""
        required = [name for name in self.inputs if name not in self.weights]
        if not len(required) <= len(inputs) <= len(self.inputs):
            raise ModelError(f"its subgraph takes {len(required)} inputs, not {len(inputs)}.")
        values = {**self.outer, **self.weights, **dict(zip(self.inputs, inputs, strict=False))}
        if KEYS in self.captures:
            call = next(self.calls) if call is None else call
            values[KEYS] = keys_of_call(values[KEYS], self.node, call)
        results = [info.name for info in self.outputs]
        for _ in applied(self.steps, values, set(results)):
            pass
        return [values[name] for name in results]


def with_subgraphs(
    label: str,
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    importer: Callable[..., Any],
    attrs: Mapping[str, Any],
    number: int,
) -> Step:
    """The step of the node with this `number`. What its subgraphs capture become further inputs."""
    bodies = {name: value for name, value in attrs.items() if isinstance(value, Body)}
    captures = tuple(dict.fromkeys(name for body in bodies.values() for name in body.captures))
    function = partial(importer, **attrs)

    def enclosed(*given: Tensor) -> Any:
        outer = dict(zip(captures, given[len(inputs) :], strict=True))
        shared: dict[str, Any] = {"outer": outer, "node": number, "calls": count()}
        closures = {name: replace(body, **shared) for name, body in bodies.items()}
        return function(*given[: len(inputs)], **closures)

    return Step(label, inputs + captures, outputs, enclosed if captures else function)
