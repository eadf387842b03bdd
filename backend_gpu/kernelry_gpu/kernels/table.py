"""The table of kernels, which serves single calls and plans alike."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import kernelry as kr
from kernelry_gpu.encoder import Encoder, Operand
from kernelry_gpu.kernels.mapping import converted, widened
from kernelry_gpu.kernels.walks import MAX_RANK
from kernelry_gpu.layout import FLOAT16, FLOAT32, FLOAT64, DType, Shape, View
from kernelry_gpu.sources import C_TYPES

ALL = tuple(map(np.dtype, C_TYPES))
FLOATS = (FLOAT16, FLOAT32, FLOAT64)
NUMBERS = tuple(dtype for dtype in ALL if dtype.kind in "fiu")
LEVELS = tuple(map(np.dtype, ("int8", "uint8", "int32", "float32")))
ORDERED = tuple(dtype for dtype in ALL if dtype.kind != "c")


class Task(NamedTuple):
    """A kernel call or a graph's node. `output` has a shape and a dtype."""

    name: str
    inputs: Mapping[str, Any]
    attrs: Mapping[str, Any]
    output: Any
    # Elementwise tasks that the same launch goes on with. Only the last one's result is stored.
    then: tuple["Task", ...] = ()
    # The order of the result's axes that its reader would like best.
    order: Shape | None = None

    @staticmethod
    def of_call(call: kr.Call) -> "Task":
        return Task(str(call.name), call.inputs, call.attrs, call.outputs[0])

    @staticmethod
    def of_node(node: Any) -> "Task":
        return Task(str(node.op), node.inputs, node.attrs, node.output)

    def operands(self) -> Iterator[Operand]:
        for given in self.inputs.values():
            yield from given if type(given) is tuple else (given,)

    @property
    def result(self) -> Any:
        return (self, *self.then)[-1].output

    @property
    def signature(self) -> Hashable:
        """What is given up together when a program does not build."""
        return self.name, *(x.dtype for x in self.operands())


Function: TypeAlias = Callable[[Encoder, Task], View]


@dataclass(frozen=True)
class BuiltinKernel:
    function: Function
    dtypes: tuple[DType, ...]
    accepts: Callable[[Task], bool] | None = None
    # If so, it is given float16 as float32, and its result is rounded.
    widens: bool = False
    # If so, its result is a view of its input, and a plan launches nothing.
    views: bool = False
    # An input of indices, which are checked even if the result is empty.
    checks: str | None = None
    # Whether the host must do that, so that a plan takes them only as a constant.
    reads: bool = False
    # For a name that a user may have had a kernel for before this one came.
    replaceable: bool = False

    def supports(self, task: Task, backend: Any) -> bool:
        lacking = set() if backend.runtime.limits.has_int64 else {"int64", "uint64"}
        lacking |= set() if backend.has_float64 else {"float64"}
        for x in (*task.operands(), task.output):
            if x.dtype not in self.dtypes or x.dtype.name in lacking:
                return False
            if len(x.shape) > MAX_RANK and sum(length > 1 for length in x.shape) > MAX_RANK:
                return False
        is_broken = task.signature in backend._broken
        return not is_broken and (self.accepts is None or self.accepts(task))

    def compiles(self, node: Any, backend: Any) -> bool:
        is_checked = self.checks is None or node.inputs[self.checks].is_constant
        is_checked = is_checked or (not self.reads and node.output.size > 0)
        return is_checked and self.supports(Task.of_node(node), backend)


KERNELS: dict[str, BuiltinKernel] = {}


def kernel(*names: str, dtypes: tuple[DType, ...], **traits: Any) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        KERNELS.update(dict.fromkeys(names, BuiltinKernel(function, dtypes, **traits)))
        return function

    return add


def encode(encoder: Encoder, task: Task) -> View:
    """Launch or record the task's kernels, and return its result, which may have any strides."""
    entry, (shape, dtype) = KERNELS[task.name], (task.result.shape, task.result.dtype)
    if 0 in shape and entry.checks is None:
        return encoder.empty(shape, dtype)
    if not entry.widens or all(x.dtype != FLOAT16 for x in task.operands()):
        return entry.function(encoder, task)
    inputs = {name: widened(encoder, encoder.strided(x)) for name, x in task.inputs.items()}
    wide = kr.Spec(shape, FLOAT32 if dtype == FLOAT16 else dtype)
    result = entry.function(encoder, Task(task.name, inputs, task.attrs, wide))
    return converted(encoder, result, dtype)
