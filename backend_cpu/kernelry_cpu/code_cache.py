"""Object files kept on disk. Whatever goes wrong with the cache costs time only."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import kernelry as kr
import kernelry_cpu.cache_folder  # noqa: F401 - defines the flag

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
        stored = path.read_bytes()
        # LLVM crashes on a damaged object.
        if stored[:_DIGEST_BYTES] == _digest(name, stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    code = build()
    with suppress(OSError):
        _write(path, _digest(name, code) + code)
    return code


def _digest(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


@cache
def _generator_version() -> bytes:
    import llvmlite

    here = Path(__file__).parent
    sources = sorted([*here.glob("simd/*.py"), *here.glob("kernels/*.py")])
    versions = f"{kr.__version__} {llvmlite.__version__}".encode()
    return hashlib.sha256(versions + b"".join(path.read_bytes() for path in sources)).digest()


def _private_folder() -> Path | None:
    """None if there is no cache, or if another user could put code into it."""
    if not kr.flags.cache_dir:
        return None
    folder = Path(os.path.expanduser(kr.flags.cache_dir), "kernels")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, ValueError):
        return None
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        return None
    return folder


def _write(path: Path, contents: bytes) -> None:
    descriptor, temporary = tempfile.mkstemp(_SUFFIX, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(contents)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    # Names are random, so this trims after one write in sixteen.
    if path.name.startswith("0"):
        trim(path.parent)


def trim(folder: Path, max_bytes: int = MAX_BYTES) -> None:
    """Delete the oldest objects until the rest fit."""
    files = [(path.stat(), path) for path in folder.glob(f"*{_SUFFIX}")]
    total = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        total += status.st_size
        if total > max_bytes:
            path.unlink(missing_ok=True)
