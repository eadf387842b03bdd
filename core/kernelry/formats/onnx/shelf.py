"""Taking tensors out of an ONNX message, so that keeping the message does not double them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelry.engine.data.tensor import Tensor
from kernelry.formats.onnx.messages import Span
from kernelry.formats.onnx.tensors import DTYPES, read_tensor

# Pickles hold this key.
_KEY = "kernelry_shelf"
_DATA_FIELDS = {"raw_data", "external_data", *(field for _, field, _ in DTYPES.values())}


class Shelf:
    """Reads each TensorProto once, and leaves a key of `tensors` in place of its data."""

    def __init__(self, model_file: Path | None, tensors: Mapping[str, Tensor]) -> None:
        self._model_file = model_file
        self.tensors = dict(tensors)

    def read(self, proto: Any, raw: Span | None = None) -> Tensor:
        for entry in proto.external_data:
            if entry.key == _KEY and entry.value in self.tensors:
                return self.tensors[entry.value]
        key = str(len(self.tensors))
        self.tensors[key] = read_tensor(proto, self._model_file, raw)
        for field in _DATA_FIELDS:
            proto.ClearField(field)
        proto.external_data.add(key=_KEY, value=key)
        return self.tensors[key]
