"""Object files kept on disk. Whatever goes wrong with the cache costs time only."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import kernelry as kr
import kernelry_cpu.runtime.cache_folder  # noqa: F401 - defines the flag

MAX_BYTES = 64 << 20
_SUFFIX = ".kernel"
_DIGEST_BYTES = 32


def cached_object(key: str, build: Callable[[], bytes]) -> bytes:
    """The result of `build`, which must depend only on `key` and on the generator's source."""
    folder = _private_folder()
    if folder is None:
        return build()
    name = hashlib.sha256(_generator_version() + key.encode()).hexdigest()
    path = folder / (name + _SUFFIX)
    with suppress(OSError):
        if (stored := _read(path)) is not None:
            return stored
    code = build()
    with suppress(OSError):
        _write(path, _digest(path, code) + code)
    return code


def _digest(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.stem.encode() + code).digest()


def _digest_of_sources(package: Path) -> bytes:
    digests = (hashlib.sha256(path.read_bytes()).digest() for path in sorted(package.rglob("*.py")))
    return hashlib.sha256(b"".join(digests)).digest()


# Read with the modules themselves: by the first compile, an upgrade may have replaced the files.
_SOURCES = _digest_of_sources(Path(__file__).parents[1])


@cache
def _generator_version() -> bytes:
    import llvmlite

    return _SOURCES + f"{kr.__version__} {llvmlite.__version__} ".encode()


def _is_private(status: os.stat_result) -> bool:
    """Whether no other user could have put code there."""
    if not hasattr(os, "getuid"):
        return True
    return status.st_uid == os.getuid() and not status.st_mode & 0o022


def _private_folder() -> Path | None:
    if not kr.flags.cache_dir:
        return None
    folder = Path(os.path.expanduser(kr.flags.cache_dir), "kernels")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder if _is_private(folder.stat()) else None
    except (OSError, ValueError):
        return None


def _read(path: Path) -> bytes | None:
    with path.open("rb") as file:
        # The owner of a folder further up could have exchanged ours since it was checked.
        if not _is_private(os.fstat(file.fileno())):
            return None
        digest, code = file.read(_DIGEST_BYTES), file.read(MAX_BYTES)
    # LLVM crashes on a damaged object.
    if digest != _digest(path, code):
        return None
    with suppress(OSError):
        os.utime(path)  # so that it is not the next to be trimmed
    return code


def _write(path: Path, contents: bytes) -> None:
    # Named like an object, so that one which a killed process leaves behind is trimmed too.
    descriptor, temporary = tempfile.mkstemp(_SUFFIX, path.name[0], path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(contents)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    _trim(path.parent, path.name[0])


def _trim(folder: Path, digit: str) -> None:
    """Of the objects whose names start with `digit`, keep the last used that fit its share.

    Names are evenly spread, so a write need look at only a sixteenth of the files.
    """
    files = []
    for name in os.listdir(folder):
        if name[0] == digit and name.endswith(_SUFFIX):
            with suppress(FileNotFoundError):  # another process trimmed it
                status = os.stat(folder / name)
                files.append((status.st_mtime_ns, status.st_size, name))
    total = 0
    for _, size, name in sorted(files, reverse=True):
        if total + size > MAX_BYTES // 16:
            (folder / name).unlink(missing_ok=True)
        else:
            total += size
