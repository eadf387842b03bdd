"""Reading weights from the files that a manifest lists."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO

import numpy as np

from kernelry.engine.data.dtypes import Array, DType
from kernelry.engine.data.weights import Grid
from kernelry.engine.errors import ModelError
from kernelry.formats.limits import refuse_oversized
from kernelry.formats.tfjs.compression import GZIP_START, MAX_UNPACKED_TEXT, stored_as, unpacked
from kernelry.formats.tfjs.nodes import DTYPES
from kernelry.formats.weight_files import weight_file

_DECODED = {dtype.name: dtype for dtype in DTYPES}
_QUANTIZED = {
    "uint8": ("float32", "int32"),
    "uint16": ("float32", "int32"),
    "float16": ("float32",),
}
_FLOAT32_END = 2**128
_STRING_LENGTH = np.dtype("<u4")


@dataclass(frozen=True)
class _Weight:
    """`dtype` is None for strings, which are skipped: only their lengths are read."""

    name: str
    shape: tuple[int, ...]
    dtype: DType | None
    stored: DType
    scale_and_min: tuple[float, float] | None = None

    @property
    def least_bytes(self) -> int:
        return math.prod(self.shape) * self.stored.itemsize


def read_weights(manifest: Any, model_file: Path | None) -> dict[str, Array | None]:
    """Each weight by its name; None for one of strings."""
    if not isinstance(manifest, list):
        raise ModelError("it has no list called weightsManifest. Convert the model again.")
    arrays: dict[str, Array | None] = {}
    for group in manifest:
        paths, entries = (isinstance(group, dict) and group.get(k) for k in ("paths", "weights"))
        if not isinstance(paths, list) or not isinstance(entries, list):
            raise ModelError("a group in its weightsManifest lacks a list of paths or of weights.")
        weights = [_declared(entry) for entry in entries]
        data, start = _joined(paths, model_file, weights), 0
        for weight in weights:
            if weight.name in arrays:
                raise ModelError(f"the weight {weight.name!r} is listed twice.")
            end = _end_of(weight, data, start)
            _require_size(paths, end, min(end, len(data)))
            arrays[weight.name], start = _decoded(weight, data[start:end]), end
        _require_size(paths, start, len(data))
    return arrays


def grids_of(manifest: Any) -> dict[str, Grid]:
    """For the floats that a valid manifest stores as levels."""
    weights = (_declared(entry) for group in manifest for entry in group["weights"])
    return {
        x.name: (x.stored, *x.scale_and_min)
        for x in weights
        if x.scale_and_min and x.scale_and_min[0] and x.dtype == np.float32
    }


def _declared(entry: Any) -> _Weight:
    if not isinstance(entry, dict) or not isinstance(name := entry.get("name"), str):
        raise ModelError(f"its weightsManifest lists {str(entry)[:200]}, which has no name.")
    shape, dtype = entry.get("shape"), str(entry.get("dtype"))
    if isinstance(shape, list):  # JavaScript does not tell 3.0 from 3
        shape = [int(n) if type(n) is float and n.is_integer() else n for n in shape]
    if not isinstance(shape, list) or not all(type(n) is int and n >= 0 for n in shape):
        raise ModelError(f"the weight {name!r} has the invalid shape {shape}.")
    refuse_oversized(f"the weight {name!r}", shape)
    if dtype == "string":
        return _Weight(name, tuple(shape), None, _STRING_LENGTH)
    if dtype not in _DECODED:
        valid = ", ".join(_DECODED)
        raise ModelError(f"the weight {name!r} has the dtype {dtype}. Valid choices: {valid}.")
    if entry.get("quantization") is None:
        return _Weight(name, tuple(shape), _DECODED[dtype], _DECODED[dtype])
    return _Weight(name, tuple(shape), _DECODED[dtype], *_quantized(name, dtype, entry))


def _quantized(
    name: str, dtype: str, entry: Mapping[str, Any]
) -> tuple[DType, tuple[float, float] | None]:
    given = entry["quantization"] if isinstance(entry["quantization"], dict) else {}
    stored = str(given.get("dtype"))
    if dtype not in _QUANTIZED.get(stored, ()):
        valid = ", ".join(kind for kind, decoded in _QUANTIZED.items() if dtype in decoded)
        raise ModelError(
            f"the {dtype} weight {name!r} is quantized as {stored}. "
            f"Valid choices: {valid or 'none'}."
        )
    if stored == "float16":
        return np.dtype(stored), None
    numbers = given.get("scale"), given.get("min")
    if not all(isinstance(n, int | float) and abs(n) < _FLOAT32_END for n in numbers):
        raise ModelError(
            f"the weight {name!r} is quantized as {stored}, but has no scale and min "
            "that float32 can hold."
        )
    return np.dtype(stored), (float(given["scale"]), float(given["min"]))


def _joined(paths: Sequence[Any], model_file: Path | None, weights: Sequence[_Weight]) -> Array:
    files = [_located(path, model_file) for path in paths]
    needed = sum(weight.least_bytes for weight in weights)
    exact = all(weight.dtype is not None for weight in weights)
    contents = _gzipped_contents(paths, files, needed, exact)
    sizes = [len(contents[file]) if file in contents else file.stat().st_size for file in files]
    if sum(sizes) < needed or exact:
        _require_size(paths, needed, sum(sizes))
    data, start = np.empty(sum(sizes), np.uint8), 0
    for file, size in zip(files, sizes, strict=True):
        with io.BytesIO(contents[file]) if file in contents else file.open("rb") as stream:
            start += stream.readinto(data.data[start : start + size])
    return data[:start]


def _gzipped_contents(
    paths: Sequence[str], files: Sequence[Path], needed: int, exact: bool
) -> dict[Path, bytes]:
    """Plain weights may begin as gzip does, so its checksum and the group's size decide."""
    room = needed if exact else needed + MAX_UNPACKED_TEXT
    contents, faults = {}, []
    for path, file in zip(paths, files, strict=True):
        with file.open("rb") as stream:
            if not stream.peek(len(GZIP_START)).startswith(GZIP_START):
                continue
            try:
                contents[file] = _unpacked_shard(path, stream, room)
                room -= len(contents[file])
            except ModelError as error:
                faults.append(error)
    sizes = [file.stat().st_size for file in files]
    found = sum(len(contents[f]) if f in contents else n for f, n in zip(files, sizes, strict=True))
    if exact and found == needed:
        return contents
    if exact and sum(sizes) == needed:
        return {}
    if faults:
        raise faults[0]
    for path, file in zip(paths, files, strict=True):
        if contents.get(file, b"").startswith(GZIP_START):
            raise ModelError(f"the shard {path!r} is gzipped twice. Unpack it with gunzip first.")
    return contents


def _unpacked_shard(path: str, stream: BinaryIO, room: int) -> bytes:
    # Enough beyond the room to tell a second layer of gzip, which has a message of its own.
    data = unpacked(f"the shard {path!r}", stream, max(room, 0) + len(GZIP_START))
    if len(data) > room and not data.startswith(GZIP_START):
        raise ModelError(
            f"the shard {path!r} is gzipped, and unpacks to more than the {room} bytes that are "
            "left for it. Copy the model again, all of it from one conversion."
        )
    return data


def _located(path: Any, model_file: Path | None) -> Path:
    if not isinstance(path, str) or "\0" in path:
        raise ModelError(f"its weightsManifest lists {path!r}, which is not a path.")
    if "://" in path:
        raise ModelError(f"the shard {path!r} is a URL outside the model's folder. Put it there.")
    location = PureWindowsPath(path)
    if model_file is not None and location.name and not location.anchor:
        location = location.with_name(stored_as(model_file.parent.joinpath(*location.parts)).name)
    return weight_file(f"the shard {path!r}", location, model_file)


def _require_size(paths: Sequence[str], needed: int, found: int) -> None:
    if found != needed:
        shards = "the shard" + "s" * (len(paths) != 1) + "".join(f" {p!r}," for p in paths)[:-1]
        verb, fault = "are" if len(paths) != 1 else "is", "short" if found < needed else "long"
        raise ModelError(
            f"{shards} {verb} too {fault}: {found} bytes, where the weights take {needed}. "
            "Copy the model again, all of it from one conversion."
        )


def _end_of(weight: _Weight, data: Array, start: int) -> int:
    if weight.dtype is not None:
        return start + weight.least_bytes
    for _ in range(math.prod(weight.shape)):
        start += 4 + int.from_bytes(data[start : start + 4].tobytes(), "little")
    return start


def _decoded(weight: _Weight, raw: Array) -> Array | None:
    if weight.dtype is None:
        return None
    array = raw != 0 if weight.dtype == bool else raw.view(weight.stored.newbyteorder("<"))
    if weight.scale_and_min is not None:
        array = array * weight.scale_and_min[0] + weight.scale_and_min[1]
        # Halves go up, as in JavaScript.
        array = np.floor(array + 0.5) if weight.dtype.kind == "i" else array
    with np.errstate(all="ignore"):
        return np.require(array, weight.dtype, "A").reshape(weight.shape)
