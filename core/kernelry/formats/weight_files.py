"""What every format checks before it reads stored weights."""

from pathlib import Path, PurePath

from kernelry.engine.errors import ModelError

_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(owner: str, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise ModelError(
            f"{owner} is a Git LFS pointer, not the data. Fetch that with: git lfs pull"
        )


def weight_file(owner: str, location: PurePath, model_file: Path | None) -> Path:
    """The file that a model names. `model_file` is None for a model that was given as bytes."""
    if location.anchor or ".." in location.parts:
        raise ModelError(
            f"{owner} lies outside the model's folder, so it is not read. "
            "Move it there, and mend its path in the model."
        )
    if model_file is None:
        raise ModelError(f"{owner} cannot be found from the model's bytes. Pass its path.")
    file = model_file.parent.joinpath(*location.parts)
    if not file.is_file():
        raise ModelError(f"{owner} is missing. Put it in {str(model_file.parent)!r}.")
    # Download caches make each file, the model's included, a link into one store.
    folders = model_file.parent.resolve(), model_file.resolve().parent
    if not any(map((target := file.resolve()).is_relative_to, folders)):
        raise ModelError(
            f"{owner} is a link to {str(target)!r}, outside the model's folder, so it is not read. "
            "Replace the link with a copy."
        )
    with target.open("rb") as stream:
        refuse_lfs_pointer(owner, stream.read(len(_LFS_POINTER)))
    return target
