"""How each family of ops takes a batch. An op's traits name its family, or else `_BY_NAME` does."""

from collections.abc import Callable
from functools import partial
from typing import Any

from kernelry.batching import products
from kernelry.batching.operands import BatchCall, Rule, merged, moved, parted
from kernelry.engine.data.dtypes import int64
from kernelry.engine.data.spec import Attrs, map_inputs
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.registry.ops import Op
from kernelry.ops.creation import numbered
from kernelry.ops.elementwise import where
from kernelry.ops.layers.attention import ATTENTION
from kernelry.ops.layers.top_k import TOP_K
from kernelry.ops.layers.trees import TREE_ENSEMBLE
from kernelry.ops.manipulation import broadcast_to
from kernelry.ops.pooling import MAX_POOL_GRAD
from kernelry.ops.promotion import cast
from kernelry.ops.stop_gradient import STOP_GRADIENT


def rule_for(op: Op) -> Rule | None:
    if op.traits.built_in and op.name in _BY_NAME:
        return _BY_NAME[op.name]
    if "rowwise" in op.traits.properties:
        return _leading
    return {"elementwise": _elementwise, "reduction": _reduction}.get(op.traits.kind or "")


def _elementwise(call: BatchCall) -> Any:
    return call.again(**map_inputs(lambda x: x.aligned(call.outputs[0].ndim), call.inputs))


def _batch_norm(call: BatchCall) -> Any:
    """Its first input does not broadcast."""
    x = call.inputs["x"]._replace(data=call.inputs["x"].whole(call.size), varies=True)
    return _elementwise(call._replace(inputs={**call.inputs, "x": x}))


def _reduction(call: BatchCall) -> Any:
    return call.again({"axes": tuple(axis + 1 for axis in call.attrs["axes"])})


def _leading(call: BatchCall) -> Any:
    """For an op that works on the last axes of its first input."""
    return call.again() if call.varies_only_in(next(iter(call.inputs))) else None


def _along_axis(call: BatchCall) -> Any:
    return call.again({"axis": call.attrs["axis"] + 1}) if call.varies_only_in("x") else None


def _with_first(entries: Callable[[Any], Attrs], call: BatchCall) -> Any:
    """For attributes that have an entry for each axis."""
    return call.again({name: (x, *call.attrs[name]) for name, x in entries(call.size).items()})


def _transpose(call: BatchCall) -> Any:
    return call.again({"perm": (0, *(axis + 1 for axis in call.attrs["perm"]))})


def _broadcast(call: BatchCall) -> Any:
    shape = call.attrs["shape"]
    return broadcast_to(call.inputs["x"].aligned(len(shape)), (call.size, *shape))


def _concat(call: BatchCall) -> Any:
    tensors = tuple(x.whole(call.size) for x in call.inputs["tensors"])
    return call.again({"axis": call.attrs["axis"] + 1}, tensors=tensors)


def _gather(call: BatchCall) -> Any:
    x, indices, axis = call.inputs["x"], call.inputs["indices"], call.attrs["axis"]
    if not indices.varies:
        return _along_axis(call)
    if x.varies:
        return moved(call.again(x=merged(x.data, axis), indices=_merged_indices(call)), axis, 0)
    return moved(call.again(), axis, 0)


def _scatter(call: BatchCall) -> Any:
    x, updates = (call.inputs[name].whole(call.size) for name in ("x", "updates"))
    axis = call.attrs["axis"]
    if not call.inputs["indices"].varies:
        return call.again({"axis": axis + 1}, x=x, updates=updates)
    y = call.again(
        x=merged(x, axis), indices=_merged_indices(call), updates=moved(updates, 0, axis)
    )
    return parted(y, call.size, call.outputs[0].shape, axis)


def _merged_indices(call: BatchCall) -> Tensor:
    """Into the merged `x`. One that is out of range stays so, and reaches no other example."""
    length, given = call.inputs["x"].shape[call.attrs["axis"]], call.inputs["indices"].data
    indices = cast(given, int64)
    if given.dtype.kind == "i":
        indices = where(indices < 0, indices + length, indices)
    starts = numbered((call.size, *[1] * (indices.ndim - 1))) * length
    return where((indices >= 0) & (indices < length), indices + starts, call.size * length)


def _solve(call: BatchCall) -> Any:
    a, b = call.inputs["a"], call.inputs["b"]
    if a.varies:
        return call.again(b=b.whole(call.size))
    last = len(b.shape) - 1  # as further columns, so that `a` is factorized once
    return parted(call.again(b=merged(b.data, last)), call.size, b.shape, last)


def _search(call: BatchCall) -> Any:
    return call.again() if call.varies_only_in("queries") else None


def _attention(call: BatchCall) -> Any:
    inputs = {name: x for name, x in call.inputs.items() if name != "sinks"}
    if not (call.varies_only_in(*inputs) and inputs["key"].varies and inputs["value"].varies):
        return None  # the pieces need no copies of keys that all examples share
    count, own = inputs["query"].shape[0], {}
    for name, x in inputs.items():
        if name != "mask" or x.varies or x.shape[0] != 1:
            shape = (call.size, count, *x.shape[1:])
            whole = x.whole(call.size)
            own[name] = merged(whole if whole.shape == shape else broadcast_to(whole, shape))
    return call.batch_of(call.again(**own))


_BY_NAME: dict[str, Rule] = {
    **dict.fromkeys(("Cholesky", "Det", "SlogDet", "Eigh", "Eig", "Qr", "Svd"), _leading),
    **dict.fromkeys((STOP_GRADIENT, TOP_K), _leading),
    **dict.fromkeys(("Softmax", "Cumsum", "Cumprod", "Sort", "ArgSort"), _along_axis),
    **dict.fromkeys(("FFT", "Resample"), _along_axis),
    **dict.fromkeys(("MaxPool", "AvgPool", TREE_ENSEMBLE), partial(products.as_more_rows, ["x"])),
    MAX_POOL_GRAD: partial(products.as_more_rows, ["x", "dy"]),
    "FusedBatchNorm": _batch_norm,
    "Reshape": partial(_with_first, lambda size: {"shape": size}),
    "PadV2": partial(_with_first, lambda size: {"paddings": (0, 0)}),
    "Slice": partial(_with_first, lambda size: {"begin": 0, "size": size, "strides": 1}),
    "Transpose": _transpose,
    "BroadcastTo": _broadcast,
    "Concat": _concat,
    "GatherV2": _gather,
    "Scatter": _scatter,
    "Solve": _solve,
    "SearchSorted": _search,
    ATTENTION: _attention,
    **products.RULES,
}
