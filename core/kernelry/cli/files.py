"""Writing files that appear whole or not at all, and never over what a command reads."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kernelry.engine.errors import ArgumentError


def check_destination(option: str, path: Path, sources: Iterable[tuple[str, Path]]) -> None:
    """Before the model runs, so that no work is lost to a slip."""
    if not path.parent.is_dir():
        raise ArgumentError(f"{option}: the folder {str(path.parent)!r} does not exist.")
    if path.exists() and not path.is_file():
        raise ArgumentError(f"{option}: {str(path)!r} is not a plain file. Name a file.")
    for what, source in sources if path.exists() else ():
        if source.exists() and path.samefile(source):
            raise ArgumentError(f"{option}: {str(path)!r} is {what}. Name another file.")


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """A file to write, which replaces `path` if the block ends well."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".kernelry-{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(target)
    except OSError as error:
        raise ArgumentError(f"Cannot write {str(path)!r}: {error.strerror or error}.") from None
    finally:
        partial.unlink(missing_ok=True)
