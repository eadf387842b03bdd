"""How a generated kernel is named and called.

Every kernel is `void kernel(words, bases, job, thread)`, and its arguments lie in `words`. A
template declares them once, as a record that is generic in what a pointer and a word are:

    class Arguments(NamedTuple, Generic[Ptr, Word]):
        x: Ptr
        lengths: Sequence[Word]

A launch fills an `Arguments[View, Length]`, and `emit` is given an `Arguments[Pointer, Int]`. With
`x` 64 bytes into a call's third buffer and lengths of 5 and 7, the words are [2, 64, 5, 7]: a
pointer is an index into `bases` and an offset. So the words never change, and each call of a
plan brings only its own `bases`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.targets import Target
from kernelry_cpu.simd.values import Int

Ptr = TypeVar("Ptr", covariant=True)
Word = TypeVar("Word", covariant=True)
Given = TypeVar("Given")
Read = TypeVar("Read")

# The form of an argument: `WORD`, a pointer's `dtype.char`, a tuple of forms, a `Record`, `Called`,
# None for one that is absent, or `REST` for a pointer to all the words that remain.
Form: TypeAlias = "str | tuple[Form, ...] | Record | Called | None"
WORD, REST = "word", "rest"


class Record(NamedTuple):
    kind: Callable[..., Any]
    fields: tuple[Form, ...]


class Called(NamedTuple):
    """Another kernel: a word for its address, and then its own words."""

    signature: Form


class Template(ABC, Generic[Given, Read]):
    """A frozen dataclass whose fields are all that is baked into a kernel's code.

    It is launched with arguments of the type `Given`, and its code reads them as `Read`.
    """

    @abstractmethod
    def emit(self, f: Function, a: Read, job: Int, thread: Int) -> None:
        """Write the code for one job."""


class Kernel(NamedTuple):
    """Equal kernels have the same code."""

    template: Template[Any, Any]
    signature: Form
    target: Target
    lanes: int

    def source(self) -> str:
        return str(self.function())

    def function(self) -> Function:
        f = Function(self.target, (Pointer, Pointer, Int, Int), self.lanes)
        words, bases, job, thread = f.parameters
        position = count()

        def read(form: str | Called) -> object:
            if isinstance(form, Called):
                return Callee(form.signature, words, bases, position)
            if form == WORD:
                return words[next(position)]
            if form == REST:
                return words + next(position), bases
            return Pointer.at(bases[words[next(position)]] + words[next(position)], np.dtype(form))

        self.template.emit(f, _built(self.signature, read), job, thread)
        return f


def _built(form: Form, leaf: Callable[[Any], object]) -> Any:
    if isinstance(form, Record):
        return form.kind(*[_built(field, leaf) for field in form.fields])
    if type(form) is tuple:
        return [_built(part, leaf) for part in form]
    return None if form is None else leaf(form)


class Slot(NamedTuple):
    """Where a callee's argument ends among its words, and the bytes of a pointer's elements."""

    word: int
    itemsize: int


class Callee(Generic[Read]):
    """Calls one job of a kernel, through a copy of its words in which pointers can be moved."""

    def __init__(
        self, signature: Form, words: Pointer, bases: Pointer, position: Iterator[int]
    ) -> None:
        at, f, slots = next(position), words.f, list[Slot]()

        def slot(form: str) -> Slot:
            if form != WORD:
                next(position)
            slots.append(Slot(next(position) - at - 1, form != WORD and np.dtype(form).itemsize))
            return slots[-1]

        self.slots: Read = _built(signature, slot)
        self._address, self._words, self._bases = words[at], words + (at + 1), bases
        self._copy = f.stack(slots[-1].word + 1, words.dtype)
        with f.loop(0, slots[-1].word + 1) as word:
            self._copy[word.index] = self._words[word.index]

    def __call__(self, job: Int, thread: Int, moved: dict[Slot, Int]) -> None:
        """`moved` says how many elements further some pointers should point."""
        for slot, shift in moved.items():
            self._copy[slot.word] = self._words[slot.word] + shift * slot.itemsize
        Pointer.at(self._address).call(self._copy, self._bases, job, thread)
