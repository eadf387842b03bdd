"""The table of kernels, which serves single calls and plans alike."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import kernelry as kr
from kernelry_gpu.encoder import Encoder, Operand
from kernelry_gpu.kernels.mapping import converted
from kernelry_gpu.kernels.walks import MAX_RANK
from kernelry_gpu.layout import FLOAT16, FLOAT32, FLOAT64, DType, View
from kernelry_gpu.sources import C_TYPES

ALL = tuple(map(np.dtype, C_TYPES))
FLOATS = (FLOAT16, FLOAT32, FLOAT64)
NUMBERS = tuple(dtype for dtype in ALL if dtype.kind in "fiu")
ORDERED = tuple(dtype for dtype in ALL if dtype.kind != "c")


class Task(NamedTuple):
    """A kernel call or a graph's node. `output` has a shape and a dtype."""

    name: str
    inputs: Mapping[str, Any]
    attrs: Mapping[str, Any]
    output: Any

    @staticmethod
    def of_call(call: kr.Call) -> "Task":
        return Task(str(call.name), call.inputs, call.attrs, call.outputs[0])

    @staticmethod
    def of_node(node: Any) -> "Task":
        return Task(str(node.op), node.inputs, node.attrs, node.output)

    def arrays(self) -> Iterator[Operand]:
        for given in (*self.inputs.values(), self.output):
            yield from given if type(given) is tuple else (given,)


Function: TypeAlias = Callable[[Encoder, Task], View]


@dataclass(frozen=True)
class BuiltinKernel:
    function: Function
    dtypes: tuple[DType, ...]
    accepts: Callable[[Task], bool] | None = None
    # False if the kernel only moves elements. Otherwise float16 is computed as float32.
    computes: bool = True
    # The input that a product keeps in a layout of its own.
    weights: str | None = None
    # An input whose data the host reads, so that a plan takes it only as a constant.
    reads: str | None = None
    # For a name that a user may have had a kernel for before this one came.
    replaceable: bool = False

    def supports(self, task: Task, backend: Any) -> bool:
        lacking = set() if backend.runtime.limits.has_int64 else {"int64", "uint64"}
        lacking |= set() if backend.has_float64 else {"float64"}
        for x in task.arrays():
            if x.dtype not in self.dtypes or x.dtype.name in lacking:
                return False
            if sum(length > 1 for length in x.shape) > MAX_RANK:
                return False
        return self.accepts is None or self.accepts(task)

    def compiles(self, node: Any, backend: Any) -> bool:
        known = self.reads is None or node.inputs[self.reads].is_constant
        return known and self.supports(Task.of_node(node), backend)


KERNELS: dict[str, BuiltinKernel] = {}


def kernel(*names: str, dtypes: tuple[DType, ...], **traits: Any) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        KERNELS.update(dict.fromkeys(names, BuiltinKernel(function, dtypes, **traits)))
        return function

    return add


class _Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType


def encode(encoder: Encoder, task: Task) -> View:
    """Launch or record the task's kernels, and return its result."""
    entry, (shape, dtype) = KERNELS[task.name], (task.output.shape, task.output.dtype)
    if 0 in shape and entry.reads is None:
        return encoder.empty(shape, dtype)
    if not entry.computes or all(x.dtype != FLOAT16 for x in task.arrays()):
        return entry.function(encoder, task)
    inputs = {
        name: x if name == entry.weights else converted(encoder, encoder.view(x), FLOAT32)
        for name, x in task.inputs.items()
    }
    wide = _Result(shape, FLOAT32 if dtype == FLOAT16 else dtype)
    result = entry.function(encoder, Task(task.name, inputs, task.attrs, wide))
    return converted(encoder, result, dtype)
