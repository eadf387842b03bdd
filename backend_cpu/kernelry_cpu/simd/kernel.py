"""How a generated kernel is named and called.

Every kernel is `void kernel(words, bases, job, thread)`. Its arguments lie in `words`: an
integer takes one word, and a pointer two, an index into `bases` and an offset in bytes. So the
words never change, and each call of a plan brings only its own `bases`.
"""

from collections.abc import Hashable, Iterator
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.targets import Target
from kernelry_cpu.simd.values import Int, Pointer

Arguments = SimpleNamespace


class Template(Hashable, Protocol):
    """A frozen dataclass whose fields are all that is baked into the code."""

    def emit(self, f: Function, a: Arguments, job: Int) -> None:
        """Write the code for one job. `a` holds the arguments by name, and `thread`."""


class Kernel(NamedTuple):
    """Equal kernels have the same code."""

    template: Template
    # Each argument's name and form: "int", "pointer", or a tuple of forms.
    signature: tuple[tuple[str, Any], ...]
    target: Target

    def source(self) -> str:
        f = Function(self.target, (Pointer, Pointer, Int, Int))
        words, bases, job, thread = f.parameters
        position = count()
        given = {name: _read(form, words, bases, position) for name, form in self.signature}
        self.template.emit(f, Arguments(**given, thread=thread), job)
        return str(f)


def _read(form: Any, words: Pointer, bases: Pointer, position: Iterator[int]) -> Any:
    if form == "int":
        return words[next(position)]
    if form == "pointer":
        return (bases[words[next(position)]] + words[next(position)]).as_pointer()
    return [_read(part, words, bases, position) for part in form]
