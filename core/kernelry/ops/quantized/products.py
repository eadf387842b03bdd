"""Products of levels: a matmul, a convolution and a depthwise one.

    sums = product(x - x_zero, filter - filter_zero) + bias                in int32
    y = clip(round(float32(sums) * multiplier) + y_zero, low, high)

Without `multiplier` and `y_zero`, the result is the sums. Padding counts as `x_zero`. Each kernel
decomposes into itself in int8, into IntegerMatMul, and last of all into its float kernel.
"""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from typing import Any

import numpy as np

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dtypes import DType, float32, int8, int32, require_dtype, uint8
from kernelry.engine.data.spec import Attrs, Inputs, Shape, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, DTypeError, ShapeError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.names import NewName
from kernelry.engine.registry.ops import Decomposition, register_op
from kernelry.ops import windows
from kernelry.ops.convolution import convolved_shape, grouped_patches, grouped_weights
from kernelry.ops.manipulation import operand_as, pad, permute_dims, reshape
from kernelry.ops.matmul import batch_product_shape
from kernelry.ops.promotion import cast
from kernelry.ops.quantized.integer_matmul import (
    EXACT_TERMS,
    INTEGER_MATMUL,
    PAIRS,
    TRANSPOSES,
    Pair,
    centred_product,
    exact_product,
    matmul_samples,
)
from kernelry.ops.quantized.levels import BYTES, flipped, random_levels, saturated
from kernelry.ops.sample_data import Rng

QUANTIZED_MATMUL = NewName("QuantizedMatMul")
QUANTIZED_CONV = NewName("QuantizedConv2D")
QUANTIZED_DEPTHWISE = NewName("QuantizedDepthwiseConv2D")
NO_BOUNDS: Attrs = {"low": -128, "high": 255}


@dataclass(frozen=True)
class QuantizedProduct:
    name: str
    # Its float kernel, and the names and attributes that it has from that.
    plain: str
    data: str
    weights: str
    geometry: Attrs

    @property
    def inputs(self) -> tuple[str, ...]:
        optional = (f"{self.data}_zero", f"{self.weights}_zero", "bias", "multiplier", "y_zero")
        return self.data, self.weights, *(f"{name}?" for name in optional)

    def __call__(self, given: Inputs, attrs: Attrs) -> Tensor:
        """`given` is in any order, with None for what is absent."""
        names = (name.removesuffix("?") for name in self.inputs)
        inputs = {name: given[name] for name in names if given.get(name) is not None}
        return dispatch(self.name, inputs, {**self.geometry, **NO_BOUNDS, **attrs})

    def operands(self, inputs: Inputs) -> tuple[Any, ...]:
        """The data, the weights and their zero points."""
        return tuple(inputs.get(name.removesuffix("?")) for name in self.inputs[:4])

    def shape(self, inputs: Inputs, attrs: Attrs) -> Shape:
        if self.data == "a":
            return batch_product_shape(self.name, inputs, attrs)
        return convolved_shape(self.name, inputs, attrs)


MATMUL = QuantizedProduct(QUANTIZED_MATMUL, "BatchMatMul", "a", "b", TRANSPOSES)
CONV = QuantizedProduct(
    QUANTIZED_CONV, "Conv2D", "x", "filter", {**windows.DEFAULT_ATTRS, "groups": 1}
)
DEPTHWISE = QuantizedProduct(
    QUANTIZED_DEPTHWISE, "DepthwiseConv2dNative", "x", "filter", windows.DEFAULT_ATTRS
)
QUANTIZED_PRODUCTS = (MATMUL, CONV, DEPTHWISE)
BY_NAME = {op.name: op for op in QUANTIZED_PRODUCTS}


def _infer(op: QuantizedProduct, inputs: Inputs, attrs: Attrs) -> Spec:
    for name in (op.data, op.weights, "y_zero"):
        require_dtype(f"{op.name} ({name})", inputs.get(name, inputs[op.data]).dtype, BYTES)
    shape = op.shape(inputs, attrs)
    wanted = {
        f"{op.data}_zero": Spec((), inputs[op.data].dtype),
        f"{op.weights}_zero": Spec(shape[-1:], inputs[op.weights].dtype),
        "bias": Spec(shape[-1:], int32),
        "multiplier": Spec(shape[-1:], float32),
        "y_zero": Spec((), inputs["y_zero"].dtype if "y_zero" in inputs else int32),
    }
    for name, spec in wanted.items():
        if name in inputs and (given := inputs[name]).shape != spec.shape:
            raise ShapeError(f"{op.name}: {name} is {given.shape}. Pass one of shape {spec.shape}.")
        if name in inputs and given.dtype != spec.dtype:
            raise DTypeError(f"{op.name}: {name} is {given.dtype}. Pass {spec.dtype}.")
    if ("multiplier" in inputs) != ("y_zero" in inputs):
        raise ArgumentError(f"{op.name}: pass both multiplier and y_zero, or neither for the sums.")
    low, high = attrs["low"], attrs["high"]
    if not (type(low) is type(high) is int and -128 <= low <= high <= 255):
        raise ArgumentError(
            f"{op.name}: low is {low!r} and high {high!r}. Use rising ints from -128 to 255."
        )
    return Spec(shape, wanted["y_zero"].dtype)


def _finished(sums: Tensor, inputs: Inputs, attrs: Attrs) -> Tensor:
    sums = sums + cast(inputs["bias"], sums.dtype) if "bias" in inputs else sums
    if "multiplier" not in inputs:
        return sums
    steps = cast(sums, float32) * inputs["multiplier"]
    return saturated(steps, inputs["y_zero"], attrs["low"], attrs["high"])


def _operands_as(op: QuantizedProduct, pair: Pair, inputs: Inputs, attrs: Attrs) -> Inputs:
    moved, shapes = dict(inputs), ((), op.shape(inputs, attrs)[-1:])
    for name, shape, dtype in zip((op.data, op.weights), shapes, pair, strict=True):
        if (x := inputs[name]).dtype != dtype:
            zero = inputs.get(f"{name}_zero")
            zero = _filled(0, shape, x.dtype) if zero is None else zero
            moved |= {name: flipped(x, dtype), f"{name}_zero": flipped(zero, dtype)}
    return moved


def _filled(number: int, shape: Shape, dtype: DType) -> Tensor:
    return as_tensor("full", np.full(shape, number, dtype))


def _in_int8(op: QuantizedProduct, inputs: Inputs, attrs: Attrs) -> Tensor:
    signed = _operands_as(op, (int8, int8), inputs, attrs)
    if "y_zero" not in inputs or inputs["y_zero"].dtype == int8:
        return op(signed, attrs)
    bounds = {name: max(attrs[name], 0) - 128 for name in NO_BOUNDS}
    y = op({**signed, "y_zero": flipped(inputs["y_zero"], int8)}, {**attrs, **bounds})
    return flipped(y, uint8)


def _as_matrices(op: QuantizedProduct, inputs: Inputs, attrs: Attrs) -> tuple[Tensor, Tensor]:
    """A convolution's patches and weights, with its groups as the batch."""
    x, filter, zero, _ = op.operands(inputs)
    shape, groups = op.shape(inputs, attrs), attrs.get("groups", max(x.shape[3], 1))
    if op is DEPTHWISE:
        filter = operand_as(filter, (*filter.shape[:2], min(x.shape[3], 1), shape[3]))
    if attrs["padding"] != windows.NO_PADDING and zero is not None:
        # Bytes wrap around, so this pads with the zero point, whatever that turns out to be.
        x = pad(x - zero, ((0, 0), *attrs["padding"], (0, 0))) + zero
        attrs = {**attrs, "padding": windows.NO_PADDING}
    return grouped_patches(x, filter.shape, shape, attrs, groups), grouped_weights(filter, groups)


def _by_integer_matmul(
    op: QuantizedProduct, pair: Pair | None, inputs: Inputs, attrs: Attrs
) -> Tensor:
    shape = op.shape(inputs, attrs)
    inputs = _operands_as(op, pair, inputs, attrs) if pair else inputs
    a, b, *zeros = op.operands(inputs)
    a_zero, b_zero = (None if zero is None else cast(zero, int32) for zero in zeros)
    if op is MATMUL:
        return _finished(centred_product(a, b, a_zero, b_zero, attrs), inputs, attrs)
    a, b = _as_matrices(op, inputs, attrs)
    b_zero = None if b_zero is None else operand_as(b_zero, (b.shape[0], 1, b.shape[2]))
    sums = centred_product(a, b, a_zero, b_zero, TRANSPOSES)
    sums = sums if b.shape[0] == 1 else permute_dims(sums, (1, 0, 2))
    return _finished(reshape(sums, shape), inputs, attrs)


def _by_quantized_matmul(inputs: Inputs, attrs: Attrs) -> Tensor:
    if attrs["groups"] > 1:
        return _by_integer_matmul(CONV, None, inputs, attrs)
    a, b = _as_matrices(CONV, inputs, attrs)
    renamed = {"a": a, "b": b, "a_zero": inputs.get("x_zero"), "b_zero": inputs.get("filter_zero")}
    y = MATMUL({**inputs, **renamed}, {name: attrs[name] for name in NO_BOUNDS})
    return reshape(y, CONV.shape(inputs, attrs))


def _centred(op: QuantizedProduct, inputs: Inputs, attrs: Attrs) -> tuple[Tensor, Tensor]:
    x, w, x_zero, w_zero = op.operands(inputs)
    x = cast(x, float32) if x_zero is None else cast(x, float32) - cast(x_zero, float32)
    w = cast(w, float32)
    if w_zero is not None:
        columns = (w.shape[1], 1) if attrs.get("transpose_b") else w.shape[-1 - (op is DEPTHWISE) :]
        w = w - operand_as(cast(w_zero, float32), columns)
    return x, w


def float_sums(op: QuantizedProduct, inputs: Inputs, attrs: Attrs) -> Tensor:
    """Without the bias, and rounded as any float32 product is."""
    operands = dict(zip((op.data, op.weights), _centred(op, inputs, attrs), strict=True))
    return dispatch(op.plain, operands, {name: attrs[name] for name in op.geometry})


def _in_floats(op: QuantizedProduct, inputs: Inputs, attrs: Attrs) -> Tensor:
    """Sums that are the result must be exact. For levels, float32's rounding is of no account."""
    if "multiplier" in inputs:
        return _finished(float_sums(op, inputs, attrs), inputs, attrs)
    (x, w), geometry = _centred(op, inputs, attrs), {name: attrs[name] for name in op.geometry}
    sums = exact_product(x, w, attrs) if op is MATMUL else _exact_convolution(op, x, w, geometry)
    return _finished(sums, inputs, attrs)


def _exact_convolution(op: QuantizedProduct, x: Tensor, w: Tensor, geometry: Attrs) -> Tensor:
    terms, inputs = math.prod(w.shape[: 2 if op is DEPTHWISE else 3]), {"x": x, "filter": w}
    if terms <= EXACT_TERMS:
        return cast(dispatch(op.plain, inputs, geometry), int32)
    most = EXACT_TERMS // math.prod(w.shape[:2])
    if most and geometry["groups"] == 1:
        runs = (slice(i, i + most) for i in range(0, w.shape[2], most))
        parts = (_exact_convolution(op, x[..., run], w[:, :, run], geometry) for run in runs)
        return reduce(operator.add, parts)
    sums = exact_product(*_as_matrices(op, inputs, geometry), TRANSPOSES)
    return reshape(permute_dims(sums, (1, 0, 2)), op.shape(inputs, geometry))


def _convolution_samples(op: QuantizedProduct, rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    same = {"padding": ((1, 1), (1, 1))}
    # x's shape, the window, the outputs for each group or channel, and the attributes
    cases: tuple[tuple[Shape, Shape, int, Attrs], ...] = (
        ((1, 4, 4, 8), (1, 1), 5, {}),
        ((2, 7, 19, 3), (3, 3), 1, {"strides": (2, 2), "padding": ((0, 1), (1, 1))}),
        ((1, 6, 5, 36), (3, 3), 1, same),
        ((1, 9, 10, 6), (3, 2), 3, {"dilations": (2, 3), "padding": ((2, 0), (0, 4)), "groups": 2}),
        ((1, 2, 2, 67), (2, 1), 1, {"strides": (1, 2)}),
        ((0, 4, 4, 2), (2, 2), 1, {}),
    )
    for kinds, (shape, window, outputs, attrs) in product(product(BYTES, BYTES), cases):
        attrs = {name: given for name, given in attrs.items() if name in op.geometry}
        groups = attrs.get("groups", 1)
        last = outputs if op is DEPTHWISE else groups * (outputs if outputs > 1 else 19)
        filter = random_levels(rng, (*window, shape[3] // groups, last), kinds[1])
        if shape[0] or kinds == (int8, int8):
            yield {"x": random_levels(rng, shape, kinds[0]), "filter": filter}, attrs


def _samples(op: QuantizedProduct, rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    bare = matmul_samples(rng) if op is MATMUL else _convolution_samples(op, rng)
    for i, (given, attrs) in enumerate(bare):
        inputs, (x, w) = dict(given), given.values()
        channels = op.shape(inputs, {**op.geometry, **attrs})[-1:]
        if i % 4 != 3:
            inputs[f"{op.data}_zero"] = random_levels(rng, (), x.dtype)
            inputs["bias"] = rng.integers(-9999, 9999, channels, int32)
        if i % 3 == 2 or (w.dtype == uint8 and i % 2):
            inputs[f"{op.weights}_zero"] = random_levels(rng, channels, w.dtype)
        if i % 7 != 4:
            # Most results are then within the range, and some beyond each end.
            spread = 200 * math.sqrt(max(w.size, 1) / channels[0]) * (1 + 9 * (x.dtype == uint8))
            inputs["multiplier"] = (rng.uniform(0.5, 2, channels) / spread).astype(float32)
            inputs["y_zero"] = random_levels(rng, (), x.dtype) // 2
            attrs = {**attrs, **({"low": 3, "high": 100} if i % 5 == 1 else {})}
        yield inputs, attrs


def _declare(op: QuantizedProduct, *by_matmul: Callable[..., Tensor]) -> None:
    ways: list[tuple[Any, str]] = [(partial(_in_int8, op), op.name)]
    ways += [(way, QUANTIZED_MATMUL) for way in by_matmul]
    ways += [(partial(_by_integer_matmul, op, pair), INTEGER_MATMUL) for pair in (None, *PAIRS)]
    register_op(
        op.name,
        op.inputs,
        {**op.geometry, **NO_BOUNDS},
        infer=partial(_infer, op),
        decompositions=[
            *(Decomposition(way, (needed,), direct=True) for way, needed in ways),
            Decomposition(partial(_in_floats, op), (op.plain,)),
        ],
        samples=partial(_samples, op),
        doc=f"{op.plain} of int8 or uint8, less their zero points, plus an int32 bias. The result "
        "is those int32 sums, or clip(round(float32(sums) * multiplier) + y_zero, low, high), "
        f"within the dtype of y_zero. {op.data}_zero and y_zero are scalars, and the others have "
        "one for each channel." + f" Padding counts as {op.data}_zero." * (op is not MATMUL),
        kind="product",
        weights=(op.weights,),
        properties=["quantizes"],
    )


_declare(MATMUL)
_declare(CONV, _by_quantized_matmul)
_declare(DEPTHWISE)
