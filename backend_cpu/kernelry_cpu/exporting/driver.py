"""The entry points of exported code, and the interpreter of its bytecode.

    run:  find the first record whose guards hold for the lengths
          write its frame at the start of the arena
          let the serial runner go through the steps
          look in the report for an index that was out of range

Its integers have 64 bits on every target. Nothing is written but the stack and the arguments.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum

from kernelry_cpu.exporting.bytecode import OPERATIONS, Registers
from kernelry_cpu.program.program import REPORT_COLUMNS
from kernelry_cpu.simd.elements import INT64, UINT8, llvm_type
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.runner import BUDGET, SERIAL_HEADER
from kernelry_cpu.simd.targets import LINE_BYTES, Target
from kernelry_cpu.simd.values import Condition, Int, Value


class Error(IntEnum):
    CPU = 1
    LENGTH = 2
    INDEX = 3
    WEIGHTS = 4
    ARGUMENT = 5


def kernel_name(place: int) -> str:
    return f"kernel{place}"


def _called(f: Function, name: str, *arguments: Value) -> Int:
    return f.emit(Int, "i64", f"call i64 @{name}({', '.join(map(str, arguments))})")


def _resized(x: Value, type: str) -> Int:
    if x.type == type:
        return Int(x.f, type, x.name)
    how = "trunc" if int(x.type[1:]) > int(type[1:]) else "zext"
    return x.f.emit(Int, type, f"{how} {x} to {type}")


class _Reader:
    """A place in a table, and the registers."""

    def __init__(self, cursor: Pointer, registers: Pointer) -> None:
        self.f, self.cursor, self.registers = cursor.f, cursor, registers

    def __call__(self) -> Int:
        return _called(self.f, "operand", self.cursor, self.registers)

    def block(self, first: Int) -> Int:
        """Gives the next free register, or 0 if the block fails."""
        return _called(self.f, "block", self.cursor, self.registers, first)


class Driver:
    """`attributes` are those of each function, and `stamp` is the first word of the weights."""

    def __init__(
        self, target: Target, registers: Registers, count: int, stamp: int, attributes: str
    ) -> None:
        self._wide, self._word = replace(target, word=INT64), llvm_type(target.word)
        self._word_bytes = target.word.itemsize
        self._registers, self._count, self._stamp = registers, count, stamp
        self._attributes = attributes

    def _function(self, *parameters: type[Int] | type[Pointer]) -> Function:
        return Function(self._wide, parameters)

    def _entry(self, f: Function, name: str, result: Int) -> list[str]:
        exported = f' "wasm-export-name"="{name}"' * (self._wide.architecture == "wasm32")
        return f.parts(name, self._attributes + exported, result)

    def shared(self) -> list[str]:
        made = {
            "operand": self._operand(),
            "block": self._block(),
            "select": self._select(),
            "execute": self._execute(),
        }
        return [
            part
            for name, (f, result) in made.items()
            for part in f.parts(name, self._attributes, result, "internal")
        ]

    def _operand(self) -> tuple[Function, Int]:
        f = self._function(Pointer, Pointer)
        cursor, registers = f.parameters

        def digit(values: list[Int]) -> tuple[list[Int], Condition]:
            at, shift, total = values
            byte = _resized(Pointer.at(at, UINT8).scalar(), "i64")
            return [at + 1, shift + 7, total + (byte & 0x7F)._apply("shl", shift)], byte >= 0x80

        cursor[0], _, total = f.iterate([cursor[0], f.integer(0), f.integer(0)], digit)
        f.return_if((total & 1).equals(0), total // 2)
        return f, registers[total // 2]

    def _block(self) -> tuple[Function, Int]:
        f = self._function(Pointer, Pointer, Int)
        read, first = _Reader(*f.parameters[:2]), f.parameters[2]
        end = first + read()
        with f.loop(first, end, may_skip=True) as loop:
            operation, a, b = read(), read(), read()
            for i, name in enumerate(OPERATIONS):
                with f.when(operation.equals(i)):
                    result, holds = _MEANINGS[name](a, b)
                    f.return_if(~holds, f.integer(0))
                    read.registers[loop.index] = result
        return f, end

    def _select(self) -> tuple[Function, Int]:
        """Leaves the cursor at the arena's size."""
        f = self._function(Pointer, Pointer, Pointer)
        read, lengths = _Reader(*f.parameters[:2]), f.parameters[2]
        if self._registers.lengths:
            f.return_if(lengths.as_int().equals(0), f.integer(0))
        for i in range(self._registers.lengths):
            read.registers[i] = lengths[i]

        def attempt() -> Condition:
            f.return_if((size := read()).equals(0), f.integer(0))
            end = read.cursor[0] + size
            free = read.block(f.integer(self._registers.first_free))
            f.return_if(free > 0, free)
            read.cursor[0] = end
            return free.equals(0)

        f.repeat(attempt)
        return f, f.integer(0)

    def _selected(self, table: Pointer, lengths: Pointer) -> tuple[_Reader, Int]:
        f = table.f
        read = _Reader(f.stack(1, INT64), f.stack(self._count, INT64))
        read.cursor[0] = table.as_int()
        return read, _called(f, "select", read.cursor, read.registers, lengths)

    def _skip_shapes(self, read: _Reader, count: Int | int) -> None:
        read()
        with read.f.loop(0, count, may_skip=True), read.f.loop(0, read(), may_skip=True):
            read()

    def _execute(self) -> tuple[Function, Int]:
        f, kinds = self._function(*[Pointer] * 6), self._registers
        table, weights, arena, lengths, inputs, outputs = f.parameters
        for address in (weights.as_int(), arena.as_int()):
            is_bad = address.equals(0) | ((address & (LINE_BYTES - 1)) > 0)
            f.return_if(is_bad, f.integer(Error.ARGUMENT.value))
        f.return_if(~weights[0].equals(self._stamp), f.integer(Error.WEIGHTS.value))
        read, free = self._selected(table, lengths)
        f.return_if(free.equals(0), f.integer(Error.LENGTH.value))
        self._skip_shapes(read, kinds.outputs)
        registers = read.registers
        registers[kinds.arena], registers[kinds.weights] = arena.as_int(), weights.as_int()
        for first, count, given in (
            (kinds.first_input, kinds.inputs, inputs),
            (kinds.first_output, kinds.outputs, outputs),
        ):
            with f.loop(0, count, may_skip=True) as loop:
                f.return_if(given.as_int().equals(0), f.integer(Error.ARGUMENT.value))
                registers[loop.index + first] = self._load(given, loop.index)
        for i in range(len(kinds.kernels)):
            registers[kinds.first_kernel + i] = Pointer(f, UINT8, f"@{kernel_name(i)}").as_int()
        f.return_if(read.block(free).equals(0), f.integer(Error.LENGTH.value))
        with f.loop(0, read()) as loop:
            f.do(f"store {_resized(read(), self._word)}, {self._word_at(arena, loop.index)}")
        words, steps = self._word_at(arena, read()), read()
        given = [_resized(x, self._word) for x in (steps, f.integer(BUDGET))]

        def go_on() -> Condition:
            Pointer(f, UINT8, "@runner").call(words, self._word_at(arena, SERIAL_HEADER), *given)
            return self._load(arena, 0) < steps

        f.repeat(go_on)
        report = Pointer.at(read())
        with f.loop(0, read(), may_skip=True) as row:
            f.return_if(~report[row.index * REPORT_COLUMNS].equals(0), f.integer(Error.INDEX.value))
        return f, f.integer(0)

    def _word_at(self, words: Pointer, index: Int | int) -> Pointer:
        return words.cast(UINT8) + index * self._word_bytes

    def _load(self, words: Pointer, index: Int | int) -> Int:
        load = f"load {self._word}, {self._word_at(words, index)}"
        return _resized(words.f.emit(Int, self._word, load), "i64")

    def run(self, name: str, table: str, runs_here: str = "") -> list[str]:
        """`runs_here` names a function that tells whether this processor has the instructions."""
        f = self._function(*[Pointer] * 5)
        if runs_here:
            f.return_if(_called(f, runs_here).equals(0), Int(f, "i32", str(Error.CPU.value)))
        result = _called(f, "execute", Pointer(f, UINT8, f"@{table}"), *f.parameters)
        return self._entry(f, name, _resized(result, "i32"))

    def arena_bytes(self, name: str, table: str) -> list[str]:
        f = self._function(Pointer)
        read, free = self._selected(Pointer(f, UINT8, f"@{table}"), f.parameters[0])
        f.return_if(free.equals(0), Int(f, self._word, "0"))
        return self._entry(f, name, _resized(read(), self._word))

    def output_shape(self, name: str, table: str) -> list[str]:
        f = self._function(Pointer, Int, Pointer)
        f.parameters[1].type = "i32"
        lengths, output, shape = f.parameters[0], _resized(f.parameters[1], "i64"), f.parameters[2]
        f.return_if(output >= self._registers.outputs, Int(f, "i32", str(-Error.ARGUMENT)))
        read, free = self._selected(Pointer(f, UINT8, f"@{table}"), lengths)
        f.return_if(free.equals(0), Int(f, "i32", str(-Error.LENGTH)))
        self._skip_shapes(read, output)
        rank = read()
        with f.when(~shape.as_int().equals(0)), f.loop(0, rank, may_skip=True) as axis:
            shape[axis.index] = read()
        return self._entry(f, name, _resized(rank, "i32"))


def _checked(intrinsic: str) -> Callable[[Int, Int], tuple[Int, Condition]]:
    def meaning(a: Int, b: Int) -> tuple[Int, Condition]:
        f, pair = a.f, "{i64, i1}"
        both = f.emit(Value, pair, f.intrinsic(pair, f"llvm.{intrinsic}.with.overflow.i64", a, b))
        overflows = f.emit(Condition, "i1", f"extractvalue {both}, 1")
        return a.derived(f"extractvalue {both}, 0"), ~overflows

    return meaning


def _product(a: Int, b: Int) -> tuple[Int, Condition]:
    """Checked in floats, since on wasm the intrinsic would call a library."""
    f = a.f
    x, y = (f.emit(Value, "double", f"sitofp {each} to double") for each in (a, b))
    square = (rough := x._apply("fmul", y))._apply("fmul", rough)
    return a * b, f.emit(Condition, "i1", f"fcmp olt {square}, 8.0e37")


def _quotient(a: Int, b: Int) -> tuple[Int, Condition]:
    divisor = b.at_least(1)
    return (a < 0).select(-1 - (-1 - a) // divisor, a // divisor), b > 0


# Each gives its result, and whether it succeeds.
_MEANINGS: dict[str, Callable[[Int, Int], tuple[Int, Condition]]] = {
    "+": _checked("sadd"),
    "-": _checked("ssub"),
    "*": _product,
    "floordiv": _quotient,
    "min": lambda a, b: (a.at_most(b), a.equals(a)),
    "max": lambda a, b: (a.at_least(b), a.equals(a)),
    "<": lambda a, b: (a, a < b),
    ">=": lambda a, b: (a, a >= b),
    "==": lambda a, b: (a, a.equals(b)),
    "!=": lambda a, b: (a, ~a.equals(b)),
}


def constant(data: Sequence[int]) -> str:
    return f'[{len(data)} x i8] c"' + "".join(f"\\{byte:02x}" for byte in data) + '"'
