"""How a generated kernel is named and called.

Every kernel is `void kernel(words, bases, job, thread)`. Its arguments lie in `words`: an
integer takes one word, and a pointer two, an index into `bases` and an offset in bytes. So the
words never change, and each call of a plan brings only its own `bases`. A kernel to call takes a
word for its address, and then its own words.
"""

from collections.abc import Hashable, Iterator
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.targets import FLOAT_BYTES, Target
from kernelry_cpu.simd.values import Int, Pointer

Arguments = SimpleNamespace
# Each argument's name and form: "int", "pointer", `Called`, or a tuple of forms.
Signature = tuple[tuple[str, Any], ...]


class Template(Hashable, Protocol):
    """A frozen dataclass whose fields are all that is baked into the code."""

    def emit(self, f: Function, a: Arguments, job: Int) -> None:
        """Write the code for one job. `a` holds the arguments by name, and `thread`."""


class Called(NamedTuple):
    """The form of an argument that is another kernel, with that kernel's arguments."""

    signature: Signature


class Kernel(NamedTuple):
    """Equal kernels have the same code."""

    template: Template
    signature: Signature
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
    if isinstance(form, Called):
        return _Callee(form.signature, words, bases, position)
    return [_read(part, words, bases, position) for part in form]


def _word_count(form: Any) -> int:
    return sum(map(_word_count, form)) if isinstance(form, tuple) else 1 + (form == "pointer")


class _Callee:
    """Calls one job of a kernel, through a copy of its words in which pointers can be moved."""

    def __init__(
        self, signature: Signature, words: Pointer, bases: Pointer, position: Iterator[int]
    ) -> None:
        at, f = next(position), words.f
        self._address, self._words, self._bases = words[at], words.words_on(at + 1), bases
        own = [(name, next(position)) for name, form in signature for _ in range(_word_count(form))]
        self._last_word = {name: index - (at + 1) for name, index in own}
        self._copy = f.stack(2 * len(own))
        with f.loop(0, len(own)) as word:
            self._copy[word.index] = self._words[word.index]

    def __call__(self, job: Int, thread: Int, **floats_further: Int) -> None:
        for name, shift in floats_further.items():
            offset = self._last_word[name]
            self._copy[offset] = self._words[offset] + shift * FLOAT_BYTES
        self._address.as_pointer().call(self._copy, self._bases, job, thread)
