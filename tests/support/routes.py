"""The route that a kernel must take on each backend, so that forwarding cannot hide a fault."""

import math

import numpy as np

import kernelry as kr
from kernelry.engine.registry.backends import device_of
from kernelry.engine.registry.ops import list_ops, op_named

PRODUCTS = {
    *("BatchMatMul", "Conv2D", "DepthwiseConv2dNative"),
    *("_FusedMatMul", "FusedConv2D", "FusedDepthwiseConv2D"),
}
POOLS = {"MaxPool", "AvgPool"}
BUILT_IN = {name for name in list_ops() if op_named(name).traits.built_in}
FLOAT32_FAMILIES = {
    *("Add", "Sub", "Multiply", "RealDiv", "Pow", "Maximum", "Minimum", "ClipByValue"),
    *("Abs", "Neg", "Square", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Tanh", "Floor"),
    *("Relu", "Relu6", "Elu", "Prelu", "LeakyRelu", "Sigmoid", "FusedBatchNorm", "Softmax"),
    *("Ceil", "Trunc", "Round", "Sign", "Erf", "SquaredDifference", "SelectGreater"),
    *("Sum", "Mean", "Max", "Min"),
    *("Reshape", "Transpose", "BroadcastTo", "Slice", "PadV2", "Concat", "GatherV2"),
    "Resample",
}
TRIGONOMETRY = {"Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Atan2", "Sinh", "Cosh"}
SELECTING = {"Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual", "Select", "Cast"}
ALSO_GENERATED = {
    *("Asinh", "Acosh", "Atanh", "Log2", "Log10", "LogAddExp", "Hypot", "FloorDiv", "Mod"),
    *("CopySign", "NextAfter", "SignBit", "IsInf", "IsFinite", "Conj", "Real", "Imag"),
    *("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "LeftShift", "RightShift"),
    *("Prod", "All", "Any", "ArgMax", "ArgMin", "Cumsum", "Cumprod", "Scatter"),
}
# The kernels that each backend must run itself, on float32 arrays that are not empty.
NATIVE = {"reference": BUILT_IN, "cpu": PRODUCTS | POOLS}
NATIVE["wasm"] = PRODUCTS | POOLS | FLOAT32_FAMILIES | SELECTING | TRIGONOMETRY | ALSO_GENERATED
NATIVE["gpu"] = PRODUCTS | POOLS | FLOAT32_FAMILIES | SELECTING | TRIGONOMETRY | {"Prod"}
NATIVE["wasm"] |= {"Gelu"}
QUANTIZED = {"IntegerMatMul", "QuantizedMatMul", "QuantizedConv2D", "QuantizedDepthwiseConv2D"}
QUANTIZED |= {"MatMulNBits"}
NATIVE["cpu"] |= QUANTIZED
NATIVE["wasm"] |= QUANTIZED | {"Quantize", "Dequantize"}
NATIVE["gpu"] |= {"Gelu", "LayerNorm", "RMSNorm", "Attention", "Quantize", "Dequantize", *QUANTIZED}
# And those that it must take into a compiled plan.
COMPILED = dict.fromkeys(["cpu", "wasm"], NATIVE["wasm"] | {"TopK"}) | {"gpu": NATIVE["gpu"]}


def run(kernel, function, *args, **kwargs):
    """`function(*args, **kwargs)` as an array, after checking the route that `kernel` took."""
    with kr.profile() as profile:
        result = function(*args, **kwargs)
    assert result.device == kr.get_backend()
    records = [record for record in profile.records if record.name == kernel]
    if kernel == "Reshape" and not records and kernel not in NATIVE.get(result.device, ()):
        assert kernel not in kr.list_kernels(result.device)  # so the engine made a view
        return result.numpy()
    assert records, f"{kernel} did not run:\n{profile}"
    given = [*args, *kwargs.values()]
    arrays = [x for x in given if isinstance(x, np.ndarray | kr.Tensor)] or [result]
    usual = any(x.dtype == np.float32 for x in arrays) and all(x.size for x in (*arrays, result))
    # cpu leaves products of one row and one column to NumPy.
    is_dot = "MatMul" in kernel and math.prod(result.shape[-2:]) == 1
    if (
        usual
        and (result.dtype != np.float64 or device_of(result.device).backend.has_float64)
        and not (is_dot and result.device == "cpu")
        and not any(x.dtype in (np.float64, np.complex64) for x in arrays)
    ):
        assert_route(records[0])
    return result.numpy()


def run_jitted(kernel, function, *args):
    """The same under `jit`, where the optimizer may put one product in another's place."""
    with kr.profile() as profile:
        result = kr.jit(function)(*args)
    records = [record for record in profile.records if record.name in PRODUCTS]
    assert records or kernel not in PRODUCTS, f"no product ran:\n{profile}"
    for record in records:
        assert_route(record)
    return result.numpy()


def assert_compiled(record):
    backend = kr.get_backend()
    if record.name in COMPILED.get(backend, ()):
        assert (record.backend, record.reason) == (backend, "compiled"), record
    else:
        assert_route(record)


def assert_route(record):
    backend = kr.get_backend()
    if kr.flags.small_route and record.route == "small":
        assert record.backend != backend
    elif record.name in NATIVE.get(backend, ()):
        assert (record.route, record.backend) == ("native", backend), record
    else:
        assert record.route != "small", record
        assert (record.backend != backend) == (record.route == "forwarded"), record
