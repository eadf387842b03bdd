"""Parsing an ONNX file's protobuf messages, with its weights left where they are."""

import importlib.util
import io
import sys
from collections.abc import Iterator
from functools import cache
from importlib.machinery import PathFinder
from typing import Any, BinaryIO, NamedTuple

from kernelry.engine.errors import ModelError

_SCHEMA = "onnx.onnx_ml_pb2"
# ModelProto.graph, GraphProto.initializer, TensorProto.raw_data
_WEIGHT_FIELDS = (7, 5, 9)
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_DAMAGED = "it is not an ONNX model, or it is damaged."
_TOO_DEEP = "its subgraphs nest deeper than protobuf reads, which is about 30."
_CUT_OFF = "it ends too early, so it was cut off or is not an ONNX model. Copy or export it again."


class Span(NamedTuple):
    """Some bytes of a file."""

    stream: BinaryIO
    start: int
    length: int


def parse_model(stream: BinaryIO) -> tuple[Any, list[Span | None]]:
    """The ModelProto, and for each initializer the place of the raw data that it now lacks.

    Through protobuf every weight would be copied three times, which is most of a load's time.
    """
    schema = _schema()
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    spans: list[Span | None] = []
    try:
        model = schema.ModelProto.FromString(_without_weights(stream, size, _WEIGHT_FIELDS, spans))
    except DecodeError as error:
        raise ModelError(_TOO_DEEP if "depth" in str(error).lower() else _DAMAGED) from None
    if not model.HasField("graph"):
        raise ModelError("it holds no graph, so it was cut off or is not an ONNX model.")
    return model, spans


def require_text(*names: str | bytes) -> None:
    """Protobuf gives bytes for a string that is not UTF-8."""
    if bytes in map(type, names):
        name = next(name for name in names if isinstance(name, bytes))
        raise ModelError(f"the name {name!r} is not UTF-8, so the model is damaged.")


@cache
def _schema() -> Any:
    """onnx's generated message classes, without the second that importing its package takes.

    Protobuf keeps one class for each message, so an `import onnx` gets these same classes.
    This relies on the name of onnx's generated file, for the sake of benchmarks/first_result.py.
    """
    if _SCHEMA in sys.modules:
        return importlib.import_module(_SCHEMA)
    try:
        package = importlib.util.find_spec("onnx")
        spec = package and PathFinder.find_spec(_SCHEMA, package.submodule_search_locations)
        if spec is None or spec.loader is None:
            return importlib.import_module(_SCHEMA)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise ModelError(
            f"reading ONNX needs the onnx package ({error}). "
            "Install it with: pip install 'kernelry[onnx]'"
        ) from None
    return module


def _without_weights(
    stream: BinaryIO, end: int, path: tuple[int, ...], spans: list[Span | None]
) -> bytes:
    """The message up to `end`, without the fields at `path`, which go into `spans`."""
    parts = []
    if len(path) == 1:
        spans.append(None)
    for key, start, stop in _fields(stream, end):
        if key != path[0] << 3 | _SIZED:
            stream.seek(start)
            parts.append(stream.read(stop - start))
        elif len(path) == 1:
            spans[-1] = Span(stream, stream.tell(), stop - stream.tell())
        else:
            inner = _without_weights(stream, stop, path[1:], spans)
            parts += [_encode_varint(key), _encode_varint(len(inner)), inner]
    return b"".join(parts)


def _fields(stream: BinaryIO, end: int) -> Iterator[tuple[int, int, int]]:
    """Each field's key, start and end. The stream is at a sized field's payload."""
    while (start := stream.tell()) < end:
        key = _read_varint(stream)
        kind = key & 7
        if key < 8 or kind not in (_VARINT, _SIZED, *_FIXED_BYTES):
            raise ModelError(_DAMAGED)
        number = _FIXED_BYTES.get(kind) or _read_varint(stream)
        stop = stream.tell() + (0 if kind == _VARINT else number)
        if stop > end:
            raise ModelError(_CUT_OFF)
        yield key, start, stop
        stream.seek(stop)


def _read_varint(stream: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)
        if not byte:
            raise ModelError(_CUT_OFF)
        number |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return number
    raise ModelError(_DAMAGED)


def _encode_varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    return bytes([*encoded, number])
