"""Several elementwise ops as lines of C, for a launch of their own or for a product's epilogue.

Each line has the op's expression from the tables, in a block that gives it its names and types:

    WIDE(float) v0; { typedef WIDE(float) V; const V a = in0, b = in1; v0 = a + b; }
"""

import re
from collections.abc import Iterable, Mapping

import numpy as np

from kernelry_gpu.encoder import Encoder, Operand
from kernelry_gpu.kernels.elementwise import CHOICES, PERIODIC, spelling
from kernelry_gpu.kernels.mapping import conversion, map_into, reshaped
from kernelry_gpu.kernels.table import NUMBERS, Task, kernel
from kernelry_gpu.layout import FLOAT16, FLOAT32, DType, Shape, View
from kernelry_gpu.sources import c_type

OPS = {*(name for name, _ in CHOICES), "Gelu", "Cast", "Select", "Quantize", "Dequantize"}
_CALL = re.compile(r"\b(?:[a-z]\w*|SIGMOID|ELU|EACH_LANE)\(")


def held(dtype: DType) -> str:
    """The type in which a value is held between lines."""
    return c_type(FLOAT32 if dtype == FLOAT16 else dtype)


class Formula:
    """Its operands are all seen with `shape`."""

    def __init__(self, encoder: Encoder, shape: Shape) -> None:
        self._encoder, self._shape = encoder, shape
        self.operands: dict[str, View] = {}
        self.scalars: dict[str, np.generic] = {}
        self._lines: list[str] = []
        # By the identity of a task's input or output.
        self.names: dict[int, str] = {}

    @property
    def lines(self) -> str:
        return " ".join(self._lines)

    @property
    def is_short(self) -> bool:
        """Whether to repeat it for each of a tile's sums costs little code."""
        return len(self._lines) <= 3 and not _CALL.search(self.lines)

    def operand(self, given: Operand, seen_as: Shape) -> str:
        """`given` is broadcast to `seen_as`, which has the formula's size."""
        if id(given) in self.names:
            return self.names[id(given)]
        view = self._encoder.strided(given).broadcast(seen_as)
        view = reshaped(self._encoder, view, self._shape)
        name = next((name for name, known in self.operands.items() if known == view), None)
        self.operands[name := name or f"in{len(self.operands)}"] = view
        return name

    def number(self, value: np.generic) -> str:
        self.scalars[name := f"number{len(self.scalars)}"] = value
        return name

    def line(self, expression: str, dtype: DType, declarations: str = "") -> str:
        name = f"v{len(self._lines)}"
        expression = f"rounded_to_half({expression})" if dtype == FLOAT16 else expression
        self._lines.append(
            f"WIDE({held(dtype)}) {name}; {{ {declarations} {name} = {expression}; }}"
        )
        return name

    def level(self, steps: str, source: DType, zero: str, dtype: DType, *bounds: int) -> str:
        """`steps` rounded, plus `zero`, within `bounds` and the dtype. NaN gives the lowest."""
        source, limits = FLOAT32 if source == FLOAT16 else source, np.iinfo(dtype)
        ends = np.clip(bounds or (limits.min, limits.max), limits.min, limits.max).astype(source)
        low, high = (f"(WIDE({held(source)}))({self.number(x)})" for x in ends)
        level = self.line(f"rint({steps}) + CONVERT({held(source)}, {zero})", source)
        bounded = f"{level} > {high} ? {high} : {level} >= {low} ? {level} : {low}"
        return self.line(f"CONVERT({held(dtype)}, {bounded})", dtype)

    def extend(self, tasks: Iterable[Task], last: str = "") -> str:
        """Gives the name of the last result."""
        for task in tasks:
            seen_as = task.inputs["x"].shape if task.name == "Reshape" else task.output.shape
            given = {name: self.operand(x, seen_as) for name, x in task.inputs.items()}
            last = given["x"] if task.name == "Reshape" else self._applied(task, given)
            self.names[id(task.output)] = last
        return last

    def _applied(self, task: Task, given: Mapping[str, str]) -> str:
        op, result = task.name, task.output.dtype
        types = {name: x.dtype for name, x in task.inputs.items()}
        source, wanted = types.get("a", next(iter(types.values()))), held(result)
        if op == "Quantize":
            steps = self.line(f"{given['x']} / {given['scale']}", source)
            return self.level(steps, source, given["zero"], result)
        if op == "Dequantize":
            x, zero = (f"CONVERT({wanted}, {given[name]})" for name in ("x", "zero"))
            return self.line(f"({x} - {zero}) * {given['scale']}", result)
        if op == "Cast" and result.kind == "f":
            return self.line(f"CONVERT({wanted}, {given['x']})", result)
        declarations, is_wide = "", source.kind == result.kind == "f" and op not in PERIODIC
        if op in ("Cast", "Select"):
            text, is_wide = (
                conversion(source, result) if op == "Cast" else "condition ? a : b",
                False,
            )
        else:
            choice, numbers = spelling(task, source)
            text = choice.expressions[choice.chosen]
            text = text.replace("WRAPPING", "ulong" if source.itemsize == 8 else "uint")
            declarations = "".join(f"const T {n} = {self.number(x)}; " for n, x in numbers.items())
        declarations = f"typedef {held(source)} T; {declarations}"
        if is_wide:
            declarations += f"typedef WIDE({held(source)}) V; "
            declarations += "".join(f"const V {name} = {x}; " for name, x in given.items())
            return self.line(text, result, declarations)
        # Integers and conditions mean something else on vectors, so these go lane by lane.
        own = ""
        for name, x in given.items():
            declarations += f"{held(types[name])} {name}_s[LANES]; TO_LANES({x}, {name}_s); "
            own += f"const {held(types[name])} {name} = {name}_s[lane]; "
        declarations += f"typedef T V; {wanted} results[LANES]; "
        declarations += f"EACH_LANE(lane) {{ {own} results[lane] = ({wanted})({text}); }}"
        return self.line("FROM_LANES(results)", result, declarations)


@kernel("Quantize", "Dequantize", dtypes=NUMBERS, replaceable=True)
def computed(encoder: Encoder, task: Task) -> View:
    """An elementwise task and those after it, in one launch."""
    y = encoder.empty(task.result.shape, task.result.dtype)
    if not y.size:
        return y
    formula = Formula(encoder, y.shape)
    result = formula.extend((task, *task.then))
    return map_into(encoder, y, result, formula.operands, formula.scalars, lines=formula.lines)
