"""The attributes that an importer need not take. A node with any other is refused."""

from collections.abc import Sequence
from typing import Any

from kernelry.engine.data import dtypes

# The types and counts of the inputs, which those tell themselves, and hints about speed.
_ON_ANY_OP = """
    T Ta Tb TArgs TI T_threshold Taxis Tblock_shape Tcrops Tdim Tidx Tindex Tindices Tk Tlen
    Tmultiples Tpaddings Tparams Tperm Tshape U Index SrcT dtype N num_args num_host_args
    use_cudnn_on_gpu useCudnnOnGpu grad_a grad_b grad_x grad_y element_dtype shape_type
"""
_ON_SOME_OPS = {
    # Counts of outputs.
    "num": "Unpack",
    "num_split": "SplitV",
    # Checks and messages. An index or a shape that does not fit is an error whatever they say.
    "bad_indices_policy": "GatherNd ScatterNd TensorScatterUpdate",
    "incompatible_shape_error": "Equal NotEqual",
    "validate_indices": "Gather GatherV2 SparseToDense",
    "shape": "EnsureShape PlaceholderWithDefault",
    "message": "CheckNumerics PreventGradient Print",
    "first_n": "Print",
    "summarize": "Print",
    **dict.fromkeys(
        ("clear_after_read", "identical_element_shapes", "tensor_array_name"), "TensorArrayV3"
    ),
    # False allows any order.
    "sorted": "TopKV2",
    # It chooses how to round to a shorter float, and all floats are float32.
    "Truncate": "Cast",
    # For a fused batch norm and for running statistics, both of which are refused.
    "epsilon": "_FusedConv2D _FusedMatMul FusedDepthwiseConv2dNative",
    "exponential_avg_factor": "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
    # A tool that fuses products of every kind may give these to one that has no window.
    **dict.fromkeys(("padding", "strides"), "_FusedMatMul"),
    # TF.js skips the whole op.
    **dict.fromkeys(("min", "max", "num_bits", "narrow_range"), "FakeQuantWithMinMaxVars"),
}
# With these values, an attribute asks for what the op does without it.
_NEUTRAL: dict[str, Sequence[Any]] = {
    "data_format": ("NHWC",),
    "dilations": ((), (1,) * 4, (1,) * 5),
    "explicit_paddings": ((),),
    "Tcomplex": (dtypes.complex64,),
    "Treal": (dtypes.float32,),
    **dict.fromkeys(
        ("Targmax", "index_type", "out_idx", "out_type", "output_type"), (dtypes.int32,)
    ),
}
_RESULT_TYPES = {
    **dict.fromkeys(("ComplexAbs", "Imag", "Real"), dtypes.float32),
    "Complex": dtypes.complex64,
}
# A converter that folds a node away makes it one of these, and may leave its attributes.
_EMPTIED = ("Identity", "Snapshot")
_EVERYWHERE = frozenset(_ON_ANY_OP.split())


def changes_nothing(op: str, name: str, value: Any) -> bool:
    if op in _EMPTIED or name in _EVERYWHERE or op in _ON_SOME_OPS.get(name, "").split():
        return True
    neutral = (_RESULT_TYPES.get(op),) if name == "Tout" else _NEUTRAL.get(name, ())
    # NumPy would try to make a dtype of whatever one is compared with.
    return any(type(value) is type(each) and value == each for each in neutral)
