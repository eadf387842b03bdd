"""Telling what a source holds, and handing it to the reader of that format."""

import io
import os
from pathlib import Path
from typing import BinaryIO

from kernelry.engine.backends import device_of
from kernelry.engine.errors import ModelError
from kernelry.formats.program import Program
from kernelry.model.model import Model

_LFS_POINTER = b"version https://git-lfs"
_TFJS = "TF.js models are not supported yet. Pass an ONNX file."


def load(
    source: str | os.PathLike[str] | bytes, *, optimize: bool = True, backend: str | None = None
) -> Model:
    """The model in an ONNX file, given as a path or as its bytes.

    With `backend=None` it runs on whichever backend is current at each call.
    """
    if backend is not None:
        device_of(backend)
    in_memory = isinstance(source, bytes | bytearray | memoryview)
    if not in_memory and not isinstance(source, str | os.PathLike):
        raise ModelError(
            f"load: got a {type(source).__name__}. Pass the path of a model, or its bytes, "
            "such as SerializeToString() gives."
        )
    name = "the model's bytes" if in_memory else repr(os.fspath(source))
    try:
        if isinstance(source, str | os.PathLike):
            program = _read_path(Path(source))
        else:
            program = _read(io.BytesIO(source), None)
    except ModelError as error:
        raise ModelError(f"Cannot load {name}: {error}") from None
    except OSError as error:
        raise ModelError(f"Cannot load {name}: {error.strerror or error}.") from None
    return Model(program, optimize=optimize, backend=backend)


def _read_path(path: Path) -> Program:
    if path.is_dir():
        has_model = (path / "model.json").exists()
        raise ModelError(_TFJS if has_model else "it is a folder. Pass the path of an ONNX file.")
    with path.open("rb") as stream:
        return _read(stream if stream.seekable() else io.BytesIO(stream.read()), path.parent)


def _read(stream: BinaryIO, folder: Path | None) -> Program:
    from kernelry.formats.onnx.reader import read_onnx  # not paid for by `import kernelry`

    start = stream.read(64)
    if not start:
        raise ModelError("it is empty. Copy or export it again.")
    if start.startswith(_LFS_POINTER):
        raise ModelError("it is a Git LFS pointer, not the model. Fetch that with: git lfs pull")
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
        raise ModelError(f"it is JSON, and {_TFJS}")
    return read_onnx(stream, folder)
