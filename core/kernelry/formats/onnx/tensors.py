"""ONNX's element types, and the ways in which it stores a tensor."""

import io
import math
from pathlib import Path
from typing import Any

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.conversion import borrow
from kernelry.engine.data.dtypes import Array, DType
from kernelry.engine.data.spec import Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.limits import refuse_oversized
from kernelry.formats.onnx.messages import Span, require_text
from kernelry.formats.program import OptionalInfo, OptionalSequenceInfo, SequenceInfo, TensorInfo
from kernelry.formats.weight_files import weight_file

# TensorProto.DataType: our dtype, and the field that lists elements with that field's dtype.
DTYPES: dict[int, tuple[DType, str, DType]] = {
    1: (dtypes.float32, "float_data", dtypes.float32),
    2: (dtypes.uint8, "int32_data", dtypes.int32),
    3: (dtypes.int8, "int32_data", dtypes.int32),
    4: (dtypes.uint16, "int32_data", dtypes.int32),
    5: (dtypes.int16, "int32_data", dtypes.int32),
    6: (dtypes.int32, "int32_data", dtypes.int32),
    7: (dtypes.int64, "int64_data", dtypes.int64),
    9: (dtypes.bool_, "int32_data", dtypes.int32),
    10: (dtypes.float16, "int32_data", dtypes.int32),
    11: (dtypes.float64, "double_data", dtypes.float64),
    12: (dtypes.uint32, "uint64_data", dtypes.uint64),
    13: (dtypes.uint64, "uint64_data", dtypes.uint64),
    14: (dtypes.complex64, "float_data", dtypes.float32),
    15: (dtypes.complex128, "double_data", dtypes.float64),
}
BFLOAT16 = 16
# Types that only weights may have: the dtype that holds their values, and a `Weight.encoding`.
ENCODED = {
    BFLOAT16: (dtypes.float32, "bfloat16"),
    21: (dtypes.uint8, "4-bit"),
    22: (dtypes.int8, "4-bit"),
}
FOUR_BIT_TYPES = tuple(code for code, (_, encoding) in ENCODED.items() if encoding == "4-bit")
_EXTERNAL = 1
_INFOS: dict[tuple[str, ...], type[TensorInfo]] = {
    (): TensorInfo,
    ("sequence",): SequenceInfo,
    ("optional",): OptionalInfo,
    ("optional", "sequence"): OptionalSequenceInfo,
}


def dtype_of(number: int, owner: str, message: Any) -> DType:
    """The dtype of element type `number`. Any `message` of the model leads to the types' names."""
    if number not in DTYPES:
        known = message.DESCRIPTOR.file.pool.FindEnumTypeByName("onnx.TensorProto.DataType")
        name = getattr(known.values_by_number.get(number), "name", str(number)).lower()
        valid = ", ".join(entry[0].name for entry in DTYPES.values())
        raise ModelError(f"{owner} has the unsupported type {name}. Valid choices: {valid}.")
    return DTYPES[number][0]


def tensor_info(value: Any, role: str) -> TensorInfo:
    require_text(value.name)
    owner, declared, layers = f"the {role} {value.name!r}", value.type, []
    while (kind := declared.WhichOneof("value")) not in ("tensor_type", None):
        layers.append(kind.removesuffix("_type"))
        if (*layers,) not in _INFOS:
            raise ModelError(
                f"{owner} is of the kind {' of '.join(layers)}. "
                "Only tensors, sequences of them, and optionals of either are supported."
            )
        declared = getattr(declared, kind).elem_type
    tensor = declared.tensor_type
    # Exporters spell a free length as a name, as nothing, as -1 or as 0.
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    dtype = dtype_of(tensor.elem_type, owner, value) if tensor.elem_type else None
    return _INFOS[*layers,](value.name, shape if tensor.HasField("shape") else None, dtype)


def read_tensor(proto: Any, model_file: Path | None, raw: Span | None = None) -> Tensor:
    """A TensorProto's value. `raw` stands for its `raw_data`."""
    require_text(proto.name, *(entry.value for entry in proto.external_data))
    owner = f"the tensor {proto.name!r}"
    shape, (dtype, encoding) = tuple(proto.dims), ENCODED.get(proto.data_type, (None, ""))
    if any(length < 0 for length in shape):
        raise ModelError(f"{owner} has the negative shape {shape}.")
    refuse_oversized(owner, shape)
    if encoding == "4-bit":
        owner = f"{owner}, with two of {shape} in a byte,"
        spec = Spec(((math.prod(shape) + 1) // 2,), dtypes.uint8)
    else:
        spec = Spec(shape, dtypes.uint16 if encoding else dtype_of(proto.data_type, owner, proto))
    if raw is None and proto.HasField("raw_data"):
        data = proto.raw_data
        raw = Span(io.BytesIO(data), 0, len(data))
    if proto.data_location == _EXTERNAL:
        array = _read_external(proto, model_file, spec, owner)
    elif raw is not None:
        array = _read_raw(raw, spec, owner)
    else:
        array = _read_listed(proto, spec, owner)
    if encoding == "4-bit":
        nibbles = np.stack([array << 4, array], axis=1).view(np.dtype(dtype)) >> 4
        array = nibbles.ravel()[: math.prod(shape)]
    elif encoding:
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return borrow("load", array.reshape(shape))


def _require_size(owner: str, spec: Spec, found: int) -> None:
    if found != spec.nbytes:
        raise ModelError(
            f"{owner} is {spec}, which takes {spec.nbytes} bytes, but {found} are stored."
        )


def _read_raw(raw: Span, spec: Spec, owner: str) -> Array:
    _require_size(owner, spec, raw.length)
    data = np.empty(raw.length, np.uint8)
    raw.stream.seek(raw.start)
    _require_size(owner, spec, raw.stream.readinto(data))  # type: ignore[attr-defined]
    return data != 0 if spec.dtype == bool else data.view(spec.dtype.newbyteorder("<"))


def _read_listed(proto: Any, spec: Spec, owner: str) -> Array:
    _, field, stored = DTYPES.get(proto.data_type, (None, "int32_data", dtypes.int32))
    items = np.array(getattr(proto, field), stored)
    per_element = 2 if spec.dtype.kind == "c" else 1
    _require_size(owner, spec, math.ceil(items.size * spec.dtype.itemsize / per_element))
    if spec.dtype == np.float16:
        return items.astype(np.uint16).view(spec.dtype)
    return items.view(spec.dtype) if per_element == 2 else items.astype(spec.dtype, copy=False)


def _read_external(proto: Any, model_file: Path | None, spec: Spec, owner: str) -> Array:
    entries = {entry.key: entry.value for entry in proto.external_data}
    location = Path(entries.get("location", ""))
    owner = f"{owner}, kept in {str(location)!r},"
    try:
        with weight_file(owner, location, model_file).open("rb") as stream:
            start, length = int(entries.get("offset", 0)), int(entries.get("length", spec.nbytes))
            length = min(length, max(0, stream.seek(0, io.SEEK_END) - start))
            return _read_raw(Span(stream, start, length), spec, owner)
    except ModelError:
        raise
    except (OSError, ValueError) as error:
        raise ModelError(f"{owner} cannot be read ({error}). Put it beside the model.") from None
