"""Gzipped files. A download keeps the file's name, and `gzip` adds .gz to it."""

import gzip
import io
import os
import zlib
from pathlib import Path
from typing import BinaryIO

from kernelry.engine.errors import ModelError

GZIP_START = b"\x1f\x8b\x08"
# For JSON and for weights of strings, whose sizes no manifest gives.
MAX_UNPACKED_TEXT = 256 << 20
_CHUNK = 4 << 20


def stored_as(path: Path) -> Path:
    """`path`, unless only its gzipped form is there."""
    packed = path.parent / f"{path.name}.gz"
    return packed if not os.path.lexists(path) and os.path.isfile(packed) else path


def unpacked(owner: str, stream: BinaryIO, most: int) -> bytes:
    """Up to `most` bytes, so that a small file cannot fill the memory."""
    data = io.BytesIO()
    try:
        with gzip.GzipFile(fileobj=stream) as source:
            while chunk := source.read(min(_CHUNK, most - data.tell())):
                data.write(chunk)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ModelError(
            f"{owner} is gzipped, but was cut off or is damaged ({error}). Copy it again."
        ) from None
    return data.getvalue()


def json_text(data: bytes) -> bytes:
    """The text in the bytes of a JSON file, gzipped or not."""
    if not data.startswith(GZIP_START):
        return data
    text = unpacked("it", io.BytesIO(data), MAX_UNPACKED_TEXT + 1)
    if len(text) > MAX_UNPACKED_TEXT:
        raise ModelError(
            f"it is gzipped JSON of more than {MAX_UNPACKED_TEXT >> 20} MiB, which is the most "
            "that is unpacked. Unpack it with gunzip first."
        )
    return text
