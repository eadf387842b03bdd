"""The option --import, for backends, ops and kernels that are not yet a package."""

import argparse
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from kernelry.engine.errors import ArgumentError
from kernelry.engine.registry.backends import registered_backends
from kernelry.testing.blame import described


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        type=Path,
        metavar="FILE.py",
        help="import this file or package folder first, to register a backend; repeatable",
    )


def import_all(paths: list[Path]) -> list[str]:
    """Import each path, and name the backends that they added."""
    before = registered_backends()
    for path in paths:
        _import(path)
    return sorted(registered_backends() - before)


def as_code(path: Path) -> str:
    """A line of Python that does what --import does."""
    file, home = _locate(path)
    if file.suffix != ".py" or not home.stem.isidentifier():
        return f"import runpy; runpy.run_path({str(file)!r})"
    return f"import sys; sys.path.append({str(home.parent)!r}); import {home.stem}"


def _locate(path: Path) -> tuple[Path, Path]:
    """The file to run, and the file or folder that gives the module its name."""
    file = (path / "__init__.py" if path.is_dir() else path).resolve()
    return file, file.parent if file.name == "__init__.py" else file


def _import(path: Path) -> None:
    file, home = _locate(path)
    if not file.is_file():
        raise ArgumentError(
            f"--import: {str(path)!r} is neither a file nor a folder with an __init__.py."
        )
    name = home.stem.replace(".", "_")
    while name in sys.modules or name in sys.stdlib_module_names:
        if getattr(sys.modules.get(name), "__file__", None) == str(file):
            return
        name += "_"
    loader = SourceFileLoader(name, str(file))
    spec = spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    sys.path.append(str(home.parent))  # for its neighbours
    module = sys.modules[name] = module_from_spec(spec)
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise ArgumentError(f"--import {path} failed: {described(error)}") from None
