"""Programs as bytes, from which exported code works out their words for a call's lengths.

A table has a record for each variant, and then a 0. Everything in it is an operand: a number, or
a register. The first registers hold the call's lengths and addresses, and each instruction's
result goes into the next one. A record is:

    its size in bytes
    a block of instructions: the guards, and what the following need
    the arena's size, and each output's rank and lengths
    a block of instructions for the rest
    the size of the frame, and its words: the runner's header, the bases, the program's words
    where those last start, the count of steps, the report's address, and its count of rows

An operand is the LEB128 of twice the number, or of twice the register's place plus one.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import kernelry as kr
from kernelry_cpu.program.jobs import round_up
from kernelry_cpu.program.lengths import Length, is_free
from kernelry_cpu.program.program import REPORT_COLUMNS, Program
from kernelry_cpu.program.views import Buffer, View
from kernelry_cpu.program.words import Linker
from kernelry_cpu.simd.abi import Kernel
from kernelry_cpu.simd.runner import SERIAL_HEADER
from kernelry_cpu.simd.targets import LINE_BYTES

# The last four are guards, which fail the block unless they hold.
OPERATIONS = ("+", "-", "*", "floordiv", "min", "max", "<", ">=", "==", "!=")
_LARGEST = 2**63 - 1


class Registers(NamedTuple):
    """How many there are of each kind. After the lengths come the arena and the weights."""

    lengths: int
    inputs: int
    outputs: int
    kernels: Sequence[Kernel]

    @property
    def arena(self) -> int:
        return self.lengths

    @property
    def weights(self) -> int:
        return self.lengths + 1

    @property
    def first_input(self) -> int:
        return self.lengths + 2

    @property
    def first_output(self) -> int:
        return self.first_input + self.inputs

    @property
    def first_kernel(self) -> int:
        return self.first_output + self.outputs

    @property
    def first_free(self) -> int:
        return self.first_kernel + len(self.kernels)


class Bound(NamedTuple):
    """A program, with what it holds for and what its given buffers are, if not weights."""

    program: Program
    guards: Sequence[tuple[Length, str, Length]] = ()
    # The place of each of the graph's inputs, and the lengths that the others hold.
    inputs: Mapping[object, int] = {}
    scalars: Mapping[object, Length] = {}


class Record(NamedTuple):
    data: bytes
    registers: int
    arena: Length


class _Register(NamedTuple):
    place: int


_Operand = Length | _Register


def _leb128(number: int) -> bytes:
    data = bytearray()
    while number >= 0x80:
        data.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*data, number])


class _Writer:
    def __init__(self, first_free: int) -> None:
        self.next, self._block = first_free, list[bytes]()
        self._known: dict[Length, _Register] = {}

    def instruction(self, operation: str, a: _Operand, b: _Operand) -> _Register:
        self._block.append(self.operands([OPERATIONS.index(operation), a, b]))
        self.next += 1
        return _Register(self.next - 1)

    def guard(self, a: Length, relation: str, b: Length) -> None:
        self.instruction(*(("<", b, a) if relation == ">" else (relation, a, b)))

    def section(self, operands: Iterable[_Operand]) -> bytes:
        """The block so far, and then these."""
        data, block = self.operands(operands), self._block
        self._block = []
        return self.operands([len(block)]) + b"".join(block) + data

    def operands(self, operands: Iterable[_Operand]) -> bytes:
        return b"".join(map(self._operand, operands))

    def _operand(self, x: _Operand) -> bytes:
        if not isinstance(x, _Register) and (is_free(x) or x < 0):
            x = self._register(x)
        return _leb128(2 * x.place + 1 if isinstance(x, _Register) else 2 * min(int(x), _LARGEST))

    def _register(self, root: Length) -> _Register:
        """Without recursion, since the formula for an arena's size is as deep as the model."""
        pending = [root]
        while pending:
            if (x := pending[-1]) in self._known:
                pending.pop()
                continue
            operation, a, b = x.last_step() if is_free(x) else ("-", 0, -x)
            if missing := [y for y in (a, b) if is_free(y) and y not in self._known]:
                pending += missing
            elif operation == "length":
                self._known[x] = _Register(int(a))
            else:
                self._known[x] = self.instruction(operation, a, b)
        return self._known[root]


def record(bound: Bound, registers: Registers, offset_of: Callable[[Buffer], int]) -> Record:
    """`offset_of` gives a constant's place among the weights."""
    program, writer = bound.program, _Writer(registers.first_free)
    for step in program.steps:
        step.cost = 0  # nothing interrupts an export, and these would take many formulas
    linker, word_bytes = Linker(program), program.target.word.itemsize
    kernels = {x: _Register(registers.first_kernel + i) for i, x in enumerate(registers.kernels)}
    words: list[_Operand] = linker.words(kernels.__getitem__)  # type: ignore[arg-type,assignment]
    first_word = SERIAL_HEADER + linker.base_count
    scalars: dict[object, int] = {}
    for value, length in bound.scalars.items():
        scalars[value] = (first_word + len(words)) * word_bytes
        words += [length] if word_bytes == 8 else [length % 2**32, length // 2**32]
    scratch = round_up((first_word + len(words)) * word_bytes, LINE_BYTES)
    report = scratch + linker.arena.size
    rows = program.results[-1].size // REPORT_COLUMNS if program.reports else 0
    arena = round_up(report + rows * REPORT_COLUMNS * 8, LINE_BYTES)

    for guard in bound.guards:
        writer.guard(*guard)
    views = (x for step in program.steps for x in step.arguments if type(x) is View)
    sizes = [arena, *(view.buffer.nbytes for view in program.outputs)]
    for size in dict.fromkeys(
        [*sizes, *(view.size for view in views)] if word_bytes == 4 else sizes
    ):
        if is_free(size):
            writer.guard(size, "<", 2 ** min(8 * word_bytes - 1, 48))
        elif word_bytes == 4 and size >= 2**31:
            raise kr.ModelError("it works on more than 2 GiB, which is too much for WebAssembly.")
    shapes = [n for view in program.outputs for n in (len(view.shape), *view.shape)]
    data = writer.section([arena, *shapes, *[0] * (registers.outputs - len(program.outputs))])

    def base(buffer: Buffer) -> _Register:
        if buffer.value in bound.inputs:
            return _Register(registers.first_input + bound.inputs[buffer.value])
        if buffer.value in scalars:
            return writer.instruction("+", _Register(registers.arena), scalars[buffer.value])
        offset = offset_of(buffer)
        return writer.instruction("+-"[offset < 0], _Register(registers.weights), abs(offset))

    in_arena = [writer.instruction("+", _Register(registers.arena), x) for x in (scratch, report)]
    outputs = [_Register(registers.first_output + i) for i in range(len(program.outputs))]
    bases = [in_arena[0], *outputs, *in_arena[1:] * program.reports, *map(base, linker.given)]
    frame = [*[0] * SERIAL_HEADER, *bases, *[0] * (linker.base_count - len(bases)), *words]
    data += writer.section([len(frame), *frame, first_word, len(program.steps), in_arena[1], rows])
    return Record(writer.operands([len(data)]) + data, writer.next, arena)
