"""What is left of branches that no Merge closes."""

from typing import Any, NoReturn

from typing_extensions import override

from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.program import Container
from kernelry.formats.tfjs.importers.operands import holds
from kernelry.formats.tfjs.registry import imports


class Untaken(Container):
    @override
    def __str__(self) -> str:
        return "the side of a Switch that was not taken"


@imports("Switch", max_outputs=2)
def switch(x: Any, predicate: Tensor) -> tuple[Any, Any]:
    return (Untaken(), x) if holds(predicate) else (x, Untaken())


@imports("Merge")
def nothing_merged() -> NoReturn:
    """Any Merge that has inputs has become an If."""
    raise ModelError("none of its inputs lies on a branch that was taken.")
