"""Putting an export on disk whole or not at all."""

import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from kernelry.engine.errors import ModelError

_WEIGHTS = "weights.bin"


def check_folder(folder: Path, name: str) -> None:
    if folder.exists() and not folder.is_dir():
        raise ModelError("it is a file. Name a folder.")
    if (folder / _WEIGHTS).exists() and not any(
        (folder / f"{name}.{suffix}").exists() for suffix in ("mjs", "h")
    ):
        raise ModelError(
            f"it holds a {_WEIGHTS} that belongs to no export named {name!r}. "
            "Give each model a folder of its own."
        )


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """A new folder appears by one rename. In an existing one, other files stay."""
    exists = folder.exists()
    folder.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".kernelry-", dir=folder if exists else folder.parent))
    try:
        (staged := scratch / "new").mkdir()
        for name, data in files.items():
            if (folder / name).is_dir():
                raise ModelError(f"it holds a folder named {name!r}. Move that.")
            (staged / name).write_bytes(data)
        if not exists:
            staged.rename(folder)
            return
        with ExitStack() as undo:
            for name in files:
                if (folder / name).exists():
                    undo.callback((folder / name).rename(scratch / name).replace, folder / name)
                undo.callback((staged / name).rename(folder / name).unlink)
            undo.pop_all()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
