"""A block as steps that can be run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelry.formats.limits import count_steps
from kernelry.formats.program import Step, applied
from kernelry.formats.tfjs.control.blocks import Block

Values = Mapping[str, Any]


@dataclass(frozen=True)
class Body:
    block: Block
    steps: Sequence[Step]

    def bound(self, outer: Values, arguments: Iterable[Any]) -> dict[str, Any]:
        """The values that it starts from."""
        captured = {name: outer[name] for name in self.block.captures}
        return captured | dict(zip(self.block.inputs, arguments, strict=True))

    def evaluate(self, given: Values, wanted: Sequence[str]) -> list[Any]:
        """Runs only the steps that lie between the two."""
        count_steps(1)
        needed, steps, values = set(wanted), [], dict(given)
        for step in reversed(self.steps):
            if any(name in needed and name not in given for name in step.outputs):
                needed.update(step.inputs)
                steps.append(step)
        for _ in applied(steps[::-1], values, set(wanted)):
            pass
        return [values[name] for name in wanted]

    def __call__(self, outer: Values, arguments: Iterable[Any]) -> list[Any]:
        return self.evaluate(self.bound(outer, arguments), self.block.outputs)

    def dependents(self, names: Iterable[str]) -> set[str]:
        """These values, and all that are computed from them."""
        found = set(names)
        for step in self.steps:
            if not found.isdisjoint(step.inputs):
                found.update(step.outputs)
        return found
