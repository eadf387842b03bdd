"""The steps that make loops and branches, by telling the serial runner which step is next.

    Start   turn = 0
    Turn    point each moving buffer at its row, or at the other half of a carry; leave at the end
    ...     the body, which reads and writes those buffers like any others
    Jump    back to Turn

A moving buffer has a base of its own, which `Turn` rewrites. So the body's words never change.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

from typing_extensions import override

from kernelry_cpu.program.lengths import Length
from kernelry_cpu.program.program import REPORT_COLUMNS, BaseOf, Label, Program, Rest, Step
from kernelry_cpu.program.views import Buffer, View
from kernelry_cpu.simd.abi import Ptr, Template, Word
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.runner import PAUSED, next_step
from kernelry_cpu.simd.values import Int

# The length of a loop that only its condition ends.
ENDLESS = -1
_MOVE_WORDS = 6
_Rest = tuple[Pointer, Pointer]


class Move(NamedTuple):
    """In turn `i`, `buffer` lies `i * stride` elements after `even` or `odd`."""

    buffer: Buffer
    even: View
    odd: View
    stride: Length = 0


class Arguments(NamedTuple, Generic[Ptr, Word]):
    target: Word | Label
    flags: Ptr | None
    rows: Word | None
    rest: Rest | _Rest = Rest()


@dataclass(frozen=True)
class Jump(Template[Arguments[View, Length], Arguments[Pointer, Int]]):
    """Always; or unless a flag holds; or if any of a report's `rows` has one."""

    @override
    def emit(self, f: Function, a: Arguments[Pointer, Int], job: Int, thread: Int) -> None:
        assert isinstance(a.target, Int) and not isinstance(a.rest, Rest)
        step = next_step(a.rest[1])
        if a.flags is None:
            step[0] = a.target
        elif a.rows is None:
            step[0] = a.flags.broadcast().is_true().first().select(step[0], a.target)
        else:
            with f.loop(0, a.rows) as row:
                is_bad = (a.flags + row.index * REPORT_COLUMNS).broadcast().differs(0).first()
                step[0] = is_bad.select(a.target, step[0])


@dataclass(frozen=True)
class Start(Template[tuple[View], Sequence[Pointer]]):
    @override
    def emit(self, f: Function, a: Sequence[Pointer], job: Int, thread: Int) -> None:
        a[0][0] = 0


_Turning = tuple[Pointer, Int, Int, Int, Int, _Rest]


@dataclass(frozen=True)
class Turn(Template[tuple[View, Length, bool, Label, int, Rest], _Turning]):
    @override
    def emit(self, f: Function, a: _Turning, job: Int, thread: Int) -> None:
        counter, length, reverse, end, count, (words, bases) = a
        turn, step = counter[0], next_step(bases)
        row = (reverse > 0).select(length - 1 - turn, turn)
        with f.loop(0, count * _MOVE_WORDS, _MOVE_WORDS, may_skip=True) as loop:
            move = words + loop.index
            half = move + ((turn & 1) * 2 + 1)
            bases[move[0]] = bases[half[0]] + half[1] + row * move[5]
        counter[0] = turn + 1
        step[0] = (turn.equals(length) & (length > ENDLESS)).select(end, step[0])


@dataclass(frozen=True)
class Pause(Template[Rest, _Rest]):
    """Stands in for a step, so that the runner returns and its caller takes over from there."""

    @override
    def emit(self, f: Function, a: _Rest, job: Int, thread: Int) -> None:
        step = next_step(a[1])
        step[0] += PAUSED - 1


def _marked(step: Step, name: str) -> Step:
    step.name, step.jumps = name, True
    return step


def jump(program: Program, name: str, target: Label, unless: View | None = None) -> Step:
    arguments = Arguments[View, Length](target, unless, None)
    return _marked(program.launch(Jump(), arguments, lanes=1, jobs=1, cost=0), name)


def stop_at_failure(program: Program, name: str, rows: View) -> None:
    """What follows would run on garbage, and a loop might then never end."""
    arguments = Arguments(Label(), rows, rows.size // REPORT_COLUMNS or 1)
    _marked(program.launch(Jump(), arguments, lanes=1, jobs=1, cost=0), name)


def loop_head(
    program: Program, name: str, length: Length, reverse: bool, end: Label, moves: Sequence[Move]
) -> list[Step]:
    """Start and Turn, which are not yet part of the program."""
    counter, words = program.new((), program.target.word), list[Length | View | BaseOf]()
    for buffer, even, odd, stride in moves:
        buffer.targets = [even.buffer, odd.buffer]
        words += [BaseOf(buffer), even, odd, stride * even.dtype.itemsize]
    arguments = counter, length, reverse, end, len(moves), Rest(words)
    return [
        _marked(program.step(Start(), (counter,), lanes=1, jobs=1, cost=0), name),
        _marked(program.step(Turn(), arguments, lanes=1, jobs=1, cost=0), name),
    ]
