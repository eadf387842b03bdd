"""The C function through which a plan calls a numba function.

    def entry(table):       # for x: float32[2, 3] and y: float32[2], table is [&x, 2, 3, &y, 2]
        try:
            function(*arrays_in(table), *attributes)
        except Exception:
            return 1
        return 0

It is compiled for ranks, dtypes and attributes, so other lengths reuse it.
"""

from collections.abc import Callable, Hashable, Iterator
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numba
from numba import types
from numba.core.errors import NumbaError
from numba.np.arrayobj import populate_array

import kernelry as kr
from kernelry_cpu.numba_kernel import NumbaKernel


class Entry(NamedTuple):
    """`code` keeps `address` valid."""

    name: str
    address: int
    code: object


_entries = WeakKeyDictionary[NumbaKernel, dict[Hashable, Any]]()


def entry_for(kernel: NumbaKernel, call: kr.Call) -> Entry | None:
    """None if only Python can make this call, or say why it fails."""
    if numba.config.DISABLE_JIT:
        return None
    try:
        inputs = [_type_of(given, readonly=True) for given in call.all_inputs]
        arrays = types.Tuple([*inputs, *(_type_of(y, readonly=False) for y in call.outputs)])
        attributes = tuple(call.attrs.values())
        attribute_types = tuple(map(numba.typeof, attributes))
    except (NumbaError, NotImplementedError, ValueError):
        return None
    known = _entries.setdefault(kernel, {})
    key = (arrays, attribute_types, repr(attributes))
    if key not in known:
        try:
            known[key] = _entry(kernel.function, arrays, attributes)
        except (NumbaError, NotImplementedError):
            known[key] = None
    return known[key] and Entry(call.name, known[key].address, known[key])


def _type_of(given: Any, readonly: bool) -> Any:
    if given is None:
        return types.none
    if type(given) is tuple:
        return types.Tuple([_type_of(each, readonly) for each in given])
    return types.Array(numba.from_dtype(given.dtype), len(given.shape), "C", readonly)


def _entry(function: Callable[..., Any], arrays: Any, attributes: tuple[Any, ...]) -> Any:
    def typed(typing_context: Any, table: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            places = (builder.gep(arguments[0], [_word(context, i)]) for i in count())
            return _read(context, builder, arrays, map(builder.load, places))

        return arrays(table), emit

    arrays_in = numba.extending.intrinsic(typed)

    def entry(table: Any) -> int:
        try:
            return int(function(*(arrays_in(table) + attributes)) is not None)
        except Exception:
            return 1

    return numba.cfunc(types.intp(types.CPointer(types.intp)))(entry)


def _word(context: Any, number: int) -> Any:
    return context.get_constant(types.intp, number)


def _read(context: Any, builder: Any, kind: Any, words: Iterator[Any]) -> Any:
    if kind is types.none:
        return context.get_dummy_value()
    if isinstance(kind, types.BaseTuple):
        items = [_read(context, builder, item, words) for item in kind]
        return context.make_tuple(builder, kind, items)
    array = context.make_array(kind)(context, builder)
    data = builder.inttoptr(next(words), array.data.type)
    shape = [next(words) for _ in range(kind.ndim)]
    strides = [_word(context, context.get_abi_sizeof(context.get_data_type(kind.dtype)))]
    for length in reversed(shape):
        strides.insert(0, builder.mul(strides[0], length))
    populate_array(array, data, shape, strides[1:], strides[-1], meminfo=None)
    return array._getvalue()
