"""One LLVM function under construction: its text, its loops and its branches.

The code is already in SSA form, with phis for what loops carry, so it needs no optimisation
pass. It is written as text because building objects for it takes as long as compiling it.

    f = Function(AVX2, (Pointer, Int))
    x, length = f.parameters[0].cast(FLOAT32), f.parameters[1]
    with f.loop(0, length, f.lanes, carry=[f.vec(0, FLOAT32)]) as loop:
        loop.values = [loop.values[0] + (x + loop.index).load()]

Python runs the body once, and each operator in it appends an instruction. `str(f)` is the text.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any, TypeVar

from typing_extensions import override

from kernelry_cpu.simd.elements import DType, in_memory, llvm_type
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.targets import Target
from kernelry_cpu.simd.values import Condition, Int, IntLike, Value
from kernelry_cpu.simd.vectors import Vec

Kind = TypeVar("Kind", bound=Value)
Item = TypeVar("Item")
ENTRY = "entry_point"
# The second keeps wide vectors whole.
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512"'


@dataclass
class Loop:
    """Inside the loop, read `values` and assign the next turn's. After it, they are the last."""

    index: Int
    values: list[Any]


class Function:
    """All its vectors have `lanes` lanes, whatever their type. LLVM splits those too wide."""

    def __init__(
        self, target: Target, parameters: Sequence[type[Int] | type[Pointer]], lanes: int = 0
    ) -> None:
        self.target = target
        self.lanes = lanes or target.lanes
        self.word_type = llvm_type(target.word)
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._declarations: set[str] = set()
        self._subroutines: dict[str, str] = {}
        self._count = 0
        self._block = "start"
        self.parameters: list[Any] = [
            Pointer(self, target.word, f"%p{i}")
            if kind is Pointer
            else Int(self, self.word_type, f"%p{i}")
            for i, kind in enumerate(parameters)
        ]

    @override
    def __str__(self) -> str:
        # The export's name lets wasm load without a linker.
        return "\n".join(self.parts(ENTRY, f'"wasm-export-name"="{ENTRY}"'))

    def parts(
        self, name: str, attributes: str = "", result: Value | None = None, linkage: str = ""
    ) -> list[str]:
        """Its definition and all that this needs. In one module, equal parts stand once."""
        head = f"{linkage} {'void' if result is None else result.type} @{name}"
        own = self._text(head, attributes, "void" if result is None else result)
        return [*sorted(self._declarations), own, *self._subroutines.values(), ""]

    def _text(self, name: str, attributes: str, result: object) -> str:
        head = (
            f"define {name}({', '.join(map(str, self.parameters))}) {_ATTRIBUTES} {attributes} {{"
        )
        return "\n".join([head, "start:", *self._allocations, *self._lines, f"ret {result}", "}"])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def define(self, instruction: str) -> str:
        """The name of the instruction's result."""
        self._count += 1
        name = f"%v{self._count}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def emit(self, kind: type[Kind], type: str, instruction: str) -> Kind:
        return kind(self, type, self.define(instruction))

    def intrinsic(self, result: str, name: str, *arguments: object) -> str:
        """The instruction that calls an intrinsic, which is declared on the way."""
        types = ", ".join(getattr(a, "type", None) or str(a).split()[0] for a in arguments)
        self._declarations.add(f"declare {result} @{name}({types})")
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    def integer(self, value: IntLike) -> Int:
        return value if isinstance(value, Int) else Int(self, self.word_type, str(value))

    def vec(self, value: float, dtype: DType) -> Vec:
        return Vec.constant(self, value, dtype)

    def stack(self, count: int, dtype: DType) -> Pointer:
        """Room for `count` elements."""
        pointer, element = Pointer(self, dtype, f"%{self._fresh('v')}"), llvm_type(in_memory(dtype))
        self._allocations.append(f"{pointer.name} = alloca [{count} x {element}], align 64")
        return pointer

    @contextmanager
    def loop(
        self,
        start: IntLike,
        stop: IntLike,
        step: IntLike = 1,
        carry: Sequence[Value] = (),
        *,
        may_skip: bool = False,
    ) -> Iterator[Loop]:
        """A counted loop. Unless it `may_skip`, it runs at least once."""
        head, after = self._fresh("loop"), self._fresh("after")
        first = [self.integer(start), *carry]
        self._branch(self.integer(start) < stop if may_skip else None, head, after)
        before = self._block
        self._label(head)
        at = len(self._lines)
        phis = [value.derived("") for value in first]
        loop = Loop(phis[0], phis[1:])  # type: ignore[arg-type]
        yield loop
        following = loop.index + step
        self._branch(following < stop, head, after)
        last = self._block
        for i, pair in enumerate(zip(first, [following, *loop.values], strict=True)):
            self._lines[at + i] += _phi(pair, (before, last))
        self._label(after)
        if may_skip:
            pairs = zip(carry, loop.values, strict=True)
            loop.values = [pair[0].derived(_phi(pair, (before, last))) for pair in pairs]

    def interleaved(self, items: Iterable[Item]) -> Iterator[Item]:
        """Loop over this to alternate the instructions of the turns, which must be independent.

        A core looks too few instructions ahead to overlap long chains that follow each other.
        Turns that branch stay in order.
        """
        turns, block = [], self._block
        for item in items:
            start = len(self._lines)
            yield item
            turns.append(self._lines[start:])
            del self._lines[start:]
        order = zip_longest(*turns) if self._block == block else turns
        self._lines += filter(None, chain.from_iterable(order))

    def repeat(self, body: Callable[[], Condition]) -> None:
        """Run `body` until it returns false."""
        self.iterate([], lambda _: ([], body()))

    def iterate(
        self, carry: list[Kind], body: Callable[[list[Kind]], tuple[list[Kind], Condition]]
    ) -> list[Kind]:
        """`body` gives the next values, and whether to go on. It runs at least once."""
        head, after, before = self._fresh("repeat"), self._fresh("after"), self._block
        self._branch(None, head, after)
        self._label(head)
        at = len(self._lines)
        values, goes_on = body([value.derived("") for value in carry])
        self._branch(goes_on, head, after)
        for i, pair in enumerate(zip(carry, values, strict=True)):
            self._lines[at + i] += _phi(pair, (before, self._block))
        self._label(after)
        return values

    def patched(self, rare: Condition, usual: Vec, slow: Callable[..., Vec], *inputs: Vec) -> Vec:
        """`usual`, but `slow(*inputs)` in the `rare` lanes.

        `slow` is a named function. It is written once, out of line, and called only if needed.
        """
        name = "@" + ".".join([slow.__module__, slow.__name__, *(x.dtype.name for x in inputs)])
        name += f".{self.lanes}"
        if name not in self._subroutines:
            inner = Function(self.target, (), self.lanes)
            inner._declarations, inner._subroutines = self._declarations, self._subroutines
            inner.parameters = [Vec(inner, x.dtype, f"%p{i}") for i, x in enumerate(inputs)]
            result = slow(*inner.parameters)
            self._subroutines[name] = inner._text(f"internal {result.type} {name}", "cold", result)
        needed, before = rare.any(), self._block
        with self.when(needed):
            called = usual.derived(f"call {usual.type} {name}({', '.join(map(str, inputs))})")
            mended, then = rare.select(called, usual), self._block
        return usual.derived(_phi((usual, mended), (before, then)))

    @contextmanager
    def when(self, condition: Condition) -> Iterator[None]:
        then, after = self._fresh("then"), self._fresh("after")
        self._branch(condition, then, after)
        self._label(then)
        yield
        self._branch(None, after, after)
        self._label(after)

    def return_if(self, condition: Condition, result: Value) -> None:
        then, after = self._fresh("return"), self._fresh("after")
        self._branch(condition, then, after)
        self._label(then)
        self.do(f"ret {result}")
        self._label(after)

    def either(self, condition: Condition, body: Callable[[bool], None]) -> None:
        """Emit `body(True)` for when `condition` holds, and `body(False)` for when not."""
        labels, after = (self._fresh("then"), self._fresh("else")), self._fresh("after")
        self._branch(condition, *labels)
        for label, holds in zip(labels, (True, False), strict=True):
            self._label(label)
            body(holds)
            self._branch(None, after, after)
        self._label(after)

    def _fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def _label(self, name: str) -> None:
        self._block = name
        self.do(f"{name}:")

    def _branch(self, condition: Condition | None, then: str, otherwise: str) -> None:
        if condition is None:
            self.do(f"br label %{then}")
        else:
            self.do(f"br {condition}, label %{then}, label %{otherwise}")


def _phi(values: Sequence[Value], blocks: Sequence[str]) -> str:
    sources = ", ".join(f"[{v.name}, %{block}]" for v, block in zip(values, blocks, strict=True))
    return f"phi {values[0].type} {sources}"
