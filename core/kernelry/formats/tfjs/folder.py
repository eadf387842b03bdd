"""Putting a model on disk whole or not at all."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from kernelry.engine.data.dtypes import Array
from kernelry.engine.errors import ModelError
from kernelry.formats.tfjs.compression import json_text, stored_as
from kernelry.formats.tfjs.nodes import is_layers_model

# Browsers cache files up to this size.
_SHARD_BYTES = 4 << 20
_SHARD_NAME = re.compile(r"group\d+-shard\d+of\d+\.bin")
_MODEL = "model.json"


def write_folder(folder: Path, document: dict[str, Any], weights: Sequence[Array]) -> None:
    """A new folder appears by one rename. In an existing one, replacing model.json is that step."""
    exists = folder.exists()
    if exists and not folder.is_dir():
        raise ModelError("it is a file. Name a folder.")
    outdated = _shards_of_earlier_model(folder)
    total = -(-sum(array.nbytes for array in weights) // _SHARD_BYTES)
    choices = ([f"group{g}-shard{i + 1}of{total}.bin" for i in range(total)] for g in count(1))
    names = next(each for each in choices if not any(stored_as(folder / n).exists() for n in each))
    manifest = [{**group, "paths": names} for group in document["weightsManifest"] if weights]
    try:
        text = json.dumps({**document, "weightsManifest": manifest}, allow_nan=False)
    except ValueError:
        raise ModelError(
            "its metadata or attributes hold NaN or infinity, which JSON lacks."
        ) from None
    folder.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".kernelry-", dir=folder if exists else folder.parent))
    try:
        (staged := scratch / "model").mkdir()
        for name, data in zip(names, _shards(weights), strict=True):
            (staged / name).write_bytes(data)
        (staged / _MODEL).write_text(text, encoding="utf-8")
        if exists:
            _move_in(staged, folder, names)
        else:
            staged.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    for name in outdated.difference(names):
        (folder / name).unlink(missing_ok=True)


def _shards(weights: Sequence[Array]) -> Iterator[bytes]:
    pending = bytearray()
    for array in weights:
        pending += np.asarray(array, array.dtype.newbyteorder("<")).tobytes()
        while len(pending) >= _SHARD_BYTES:
            yield bytes(pending[:_SHARD_BYTES])
            del pending[:_SHARD_BYTES]
    if pending:
        yield bytes(pending)


def _move_in(staged: Path, folder: Path, shards: Sequence[str]) -> None:
    with ExitStack() as undo:
        for name in shards:
            undo.callback((staged / name).rename(folder / name).unlink)
        (staged / _MODEL).replace(folder / _MODEL)
        undo.pop_all()


def _shards_of_earlier_model(folder: Path) -> set[str]:
    """Those that may be removed: all that no other JSON file names."""
    if not (folder / _MODEL).exists():
        return set()
    try:
        document = json.loads(json_text((folder / _MODEL).read_bytes()))
        manifest, layers = document["weightsManifest"], is_layers_model(document)
        paths = {
            path for group in manifest for path in group["paths"] if _SHARD_NAME.fullmatch(path)
        }
    except (LookupError, ModelError, RecursionError, TypeError, ValueError):
        raise ModelError(
            f"it holds a {_MODEL} that is not a TF.js model. Move that, or name another folder."
        ) from None
    if layers:
        raise ModelError("it holds a TF.js layers model. Move that, or name another folder.")
    for other in (*folder.glob("*.json"), *folder.glob("*.json.gz")):
        if other.name != _MODEL and other.is_file():
            try:
                data = json_text(other.read_bytes())
            except ModelError:  # it may name any of them
                return set()
            paths -= set(_SHARD_NAME.findall(data.decode(json.detect_encoding(data), "ignore")))
    return paths
