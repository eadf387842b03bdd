"""Calls on shapes, as exporters spell them out, done on the formulas of free lengths."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelry.engine.data.dims import Dim, Numbers, dims_in, has_dims, map_dims
from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import Inputs, Shape, each_input, map_inputs
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tables import LONGEST_SHAPE, Table, is_shape, shape_tensor
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.routing import Request
from kernelry.graph import constants


def _sliced(x: Array, begin: Shape, size: Numbers, strides: Shape) -> Array:
    for axis, (first, count, step) in enumerate(zip(begin, size, strides, strict=True)):
        x = x.take(np.arange(count) * step + first, axis)
    return x


_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Multiply": operator.mul,
}
_BINARY |= {"FloorDiv": operator.floordiv, "Mod": operator.mod, "Less": operator.lt}
_BINARY |= {"Equal": operator.eq, "NotEqual": operator.ne, "Greater": operator.gt}
_BINARY |= {"Minimum": Dim.min, "Maximum": Dim.max}
# Each takes its kernel's inputs, as arrays of objects, and then its attributes.
_KERNELS: dict[str, Callable[..., Any]] = {
    "Reshape": lambda x, shape: x.reshape(shape),
    "Transpose": lambda x, perm: x.transpose(perm),
    "Concat": lambda tensors, axis: np.concatenate(tensors, axis),
    "GatherV2": lambda x, indices, axis: x.take(indices.astype(np.int64), axis),
    "Slice": _sliced,
    "Cast": lambda x, dtype: x,
    "Select": lambda condition, a, b: np.where(condition.astype(bool), a, b),
    **{name: np.frompyfunc(function, 2, 1) for name, function in _BINARY.items()},
}


def on_shapes(request: Request, storages: Inputs) -> Tensor | None:
    """The result of a call on constants and tables, if it is such arithmetic."""
    name, (shape, dtype), given = request.op.name, request.outputs[0], [*each_input(storages)]
    # Lengths may be cast to floats, as for a Range's limit, but are not computed with as such.
    if name not in _KERNELS or dtype.kind not in ("if" if name == "Cast" else "ib"):
        return None
    if any(x.spec.dtype.kind == "f" or (isinstance(x, Table) and not is_shape(x)) for x in given):
        return None
    specs = (*(x.spec for x in given), *request.outputs)
    if any(has_dims(spec.shape) or spec.size > LONGEST_SHAPE for spec in specs):
        return None
    arrays = map_inputs(lambda x: np.fromiter(x.items(), object).reshape(x.spec.shape), storages)
    result = _KERNELS[name](*arrays.values(), **request.attrs)
    items = tuple(result.flat if isinstance(result, np.ndarray) else [result])
    if dtype.kind != "b":
        most = 1 << np.finfo(dtype).nmant + 1 if dtype.kind == "f" else np.iinfo(dtype).max
        if not all(-most - (dtype.kind == "i") <= item <= most for item in items):
            return None
    return shape_tensor(items, dtype, shape)


def deferred(request: Request, storages: Inputs) -> list[Storage]:
    """The results of any other call on constants and tables, as tables of all their lengths."""
    tables = (x.lengths for x in each_input(storages) if isinstance(x, Table))
    dims = tuple(dict.fromkeys(dims_in((*request.attrs.values(), *tables))))

    def output(index: int) -> Table:
        def make(*numbers: int) -> Array:
            convert = dict(zip(dims, numbers, strict=True)).__getitem__
            inputs = map_inputs(
                lambda x: x.converted(convert) if isinstance(x, Table) else x, storages
            )
            attrs = {name: map_dims(convert, given) for name, given in request.attrs.items()}
            call = Request(request.op.name, map_inputs(lambda x: x.spec, inputs), attrs)
            return constants.fold(call.op.name, inputs, attrs, call.outputs)[index].read()

        return Table(make, dims, request.outputs[index])

    return [*map(output, range(len(request.outputs)))]
