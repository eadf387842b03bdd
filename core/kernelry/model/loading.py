"""Telling what a source holds, and handing it to the reader of that format."""

import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from kernelry.engine.errors import ModelError
from kernelry.engine.registry.backends import device_of
from kernelry.formats.program import Program
from kernelry.formats.run_errors import as_model_error
from kernelry.formats.tfjs.compression import GZIP_START, json_text, stored_as, unpacked
from kernelry.formats.weight_files import refuse_lfs_pointer
from kernelry.graph.optimizer import Pass
from kernelry.model.model import Model


def load(
    source: str | os.PathLike[str] | bytes,
    *,
    optimize: bool | Sequence[str | Pass] = True,
    backend: str | None = None,
    passes: Sequence[str | Pass] = (),
) -> Model:
    """The model in an ONNX file or its bytes, or in a TF.js model.json or its folder.

    With `backend=None` it runs on whichever backend is current at each call. `passes` run after
    the optimizer's, on the graph of every shape, as does a list that is given for `optimize`.
    """
    if backend is not None:
        backend = device_of(backend).name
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
    except MemoryError as error:
        raise as_model_error(error, f"Cannot load {name}: it") from None
    except OSError as error:
        raise ModelError(f"Cannot load {name}: {error.strerror or error}.") from None
    return Model(program, optimize=optimize, backend=backend, passes=passes)


def _read_path(path: Path) -> Program:
    if path.is_dir():
        path = stored_as(path / "model.json")
        if not path.exists():
            raise ModelError("it is a folder with no model.json. Pass the path of a model file.")
    with path.open("rb") as stream:
        return _read(stream if stream.seekable() else io.BytesIO(stream.read()), path)


def _is_json(start: bytes) -> bool:
    return start.decode(json.detect_encoding(start), "ignore").lstrip().startswith(("{", "["))


def _is_tar(start: bytes) -> bool:
    return start[257:265] in (b"ustar\x0000", b"ustar  \x00")


def _read(stream: BinaryIO, model_file: Path | None) -> Program:
    start = stream.read(1024)
    if not start:
        raise ModelError("it is empty. Copy or export it again.")
    refuse_lfs_pointer("it", start)
    if gzipped := start.startswith(GZIP_START):
        stream.seek(0)
        start = unpacked("it", stream, 1024)
    if _is_tar(start):
        raise ModelError("it is a tar archive. Unpack it with tar -xf, and pass the model in it.")
    # The readers are not paid for by `import kernelry`.
    if _is_json(start):
        from kernelry.formats.tfjs.reader import read_tfjs

        stream.seek(0)
        return read_tfjs(json_text(stream.read()), model_file)
    if gzipped:
        raise ModelError(
            "it is gzipped, and holds no model.json. Only TF.js files are read in that form, so "
            "unpack it with gunzip first."
        )
    from kernelry.formats.onnx.reader import read_onnx

    return read_onnx(stream, model_file)
