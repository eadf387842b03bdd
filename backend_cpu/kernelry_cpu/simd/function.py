"""One LLVM function under construction: its text, its loops and its branches.

The code is already in SSA form, with phis for what loops carry, so it needs no optimisation
pass. It is written as text because building objects for it takes as long as compiling it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any, TypeVar

from kernelry_cpu.simd.targets import Target
from kernelry_cpu.simd.values import Condition, Int, IntLike, Pointer, Value, Vec

Kind = TypeVar("Kind", bound=Value)
Item = TypeVar("Item")
ENTRY = "entry_point"


@dataclass
class Loop:
    """Inside the loop, read `values` and assign the next turn's. After it, they are the last."""

    index: Int
    values: list[Any]


class Function:
    def __init__(self, target: Target, parameters: Sequence[type[Int] | type[Pointer]]) -> None:
        self.target = target
        self.lanes = target.lanes
        self.word = f"i{target.word_bits}"
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._declarations: set[str] = set()
        self._count = 0
        self._block = "start"
        self.parameters: list[Any] = [
            kind(self, "ptr" if kind is Pointer else self.word, f"%p{i}")
            for i, kind in enumerate(parameters)
        ]

    def __str__(self) -> str:
        # The first attribute keeps wide vectors whole; the second lets wasm load without a linker.
        attributes = f'nounwind "min-legal-vector-width"="512" "wasm-export-name"="{ENTRY}"'
        head = f"define void @{ENTRY}({', '.join(map(str, self.parameters))}) {attributes} {{"
        body = ["start:", *self._allocations, *self._lines, "ret void", "}"]
        return "\n".join([*sorted(self._declarations), head, *body, ""])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def emit(self, kind: type[Kind], type: str, instruction: str) -> Kind:
        value = kind(self, type, f"%{self._fresh('v')}")
        self._lines.append(f"{value.name} = {instruction}")
        return value

    def intrinsic(self, result: str, name: str, *arguments: object) -> str:
        """The instruction that calls an intrinsic, which is declared on the way."""
        types = ", ".join(getattr(a, "type", None) or str(a).split()[0] for a in arguments)
        self._declarations.add(f"declare {result} @{name}({types})")
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    def integer(self, value: IntLike) -> Int:
        return value if isinstance(value, Int) else Int(self, self.word, str(value))

    def vec(self, value: Vec | float) -> Vec:
        return value if isinstance(value, Vec) else Vec.constant(self, value)

    def stack(self, size: int) -> Pointer:
        """Room for `size` floats."""
        pointer = Pointer(self, "ptr", f"%{self._fresh('v')}")
        self._allocations.append(f"{pointer.name} = alloca [{size} x float], align 64")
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
        phis = [self.emit(type(value), value.type, "") for value in first]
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
            loop.values = [self.emit(type(p[0]), p[0].type, _phi(p, (before, last))) for p in pairs]

    def in_step(self, items: Iterable[Item]) -> Iterator[Item]:
        """Loop over this to alternate the instructions of the turns, which must be independent.

        A core looks too few instructions ahead to overlap long chains that follow each other.
        """
        turns, block = [], self._block
        for item in items:
            start = len(self._lines)
            yield item
            turns.append(self._lines[start:])
            del self._lines[start:]
        assert self._block == block, "a turn may not branch"
        self._lines += filter(None, chain.from_iterable(zip_longest(*turns)))

    def repeat(self, body: Callable[[], Condition]) -> None:
        """Run `body` until it returns false."""
        head, after = self._fresh("repeat"), self._fresh("after")
        self._branch(None, head, after)
        self._label(head)
        self._branch(body(), head, after)
        self._label(after)

    @contextmanager
    def when(self, condition: Condition) -> Iterator[None]:
        then, after = self._fresh("then"), self._fresh("after")
        self._branch(condition, then, after)
        self._label(then)
        yield
        self._branch(None, after, after)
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
