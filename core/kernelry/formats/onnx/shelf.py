"""Taking tensors out of an ONNX message, so that keeping the message does not double them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelry.engine.data.tensor import Tensor
from kernelry.engine.data.weights import Overflow, Weight
from kernelry.formats.onnx.messages import Span
from kernelry.formats.onnx.tensors import DTYPES, ENCODED, read_tensor

# Pickles hold this key.
_KEY = "kernelry_shelf"
_DATA_FIELDS = {"raw_data", "external_data", *(field for _, field, _ in DTYPES.values())}


class Shelf:
    """Reads each TensorProto once, and leaves a key of `tensors` in place of its data."""

    def __init__(self, model_file: Path | None, tensors: Mapping[str, Tensor]) -> None:
        self._model_file = model_file
        self.tensors = dict(tensors)
        self._overflow = Overflow()

    def read(self, proto: Any, raw: Span | None = None) -> Tensor:
        for entry in proto.external_data:
            if entry.key == _KEY and entry.value in self.tensors:
                return self._as_weight(entry.value, proto)
        key = str(len(self.tensors))
        self.tensors[key] = read_tensor(proto, self._model_file, raw)
        for field in _DATA_FIELDS:
            proto.ClearField(field)
        proto.external_data.add(key=_KEY, value=key)
        return self._as_weight(key, proto)

    def _as_weight(self, key: str, proto: Any) -> Tensor:
        if not isinstance((tensor := self.tensors[key])._storage, Weight):
            encoding = ENCODED.get(proto.data_type, (None, ""))[1]
            weight = Weight(tensor._storage.read(), self._overflow, encoding)
            self.tensors[key] = Tensor(weight, tensor.device)
        return self.tensors[key]
