"""What some tests need from outside the repository."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

import kernelry as kr

SHARED = Path(__file__).resolve().parents[3] / "shared"


def missing(reason):
    """Skip the running test, or fail it in CI, where nothing may be missing."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def shared_file(name):
    """Other people's models, which a clone lacks. With their folder, none may be missing."""
    if not SHARED.exists():
        pytest.skip(f"needs ../shared/{name}, which is not part of the repository")
    if not (SHARED / name).exists():
        pytest.fail(f"{SHARED} is there, but has no {name}")
    return SHARED / name


def require_backend(name):
    try:
        with kr.use_backend(name):
            pass
    except kr.BackendError as error:
        missing(str(error))


def require_symbolic_links():
    """Windows makes them only with a privilege, and Wine only claims to."""
    with tempfile.TemporaryDirectory() as folder, suppress(OSError):
        (link := Path(folder, "link")).symlink_to(__file__)
        if link.is_symlink():
            return
    pytest.skip("needs symbolic links")


def for_backends(names):
    """Parametrizes `name` and marks each case, for a test that starts its backend itself."""
    cases = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in names]
    return pytest.mark.parametrize("name", cases)


def program(name, package):
    return shutil.which(name) or missing(f"needs {name}, from Debian's {package}")
