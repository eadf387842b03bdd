"""Write an installable backend package, with one kernel and its tests."""

import argparse
import os
import re
import tempfile
from importlib.resources import files
from pathlib import Path
from string import Template

import kernelry as kr
from kernelry.cli.options import add_json_argument, print_json
from kernelry.engine.errors import ArgumentError

# Each file, and the template that it is made from.
_FILES = {
    "pyproject.toml": "pyproject.toml.in",
    "README.md": "README.md.in",
    "$module/__init__.py": "backend.py.in",
    "tests/test_$identifier.py": "test_backend.py.in",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="of the backend, and of the new folder")
    add_json_argument(parser)


def run(options: argparse.Namespace) -> int:
    name = options.name
    _check_name(name)
    identifier = _identifier(name)
    words = {
        "name": name,
        "identifier": identifier,
        "module": f"kernelry_{identifier}",
        "Class": identifier.title().replace("_", "") + "Backend",
    }
    templates = files("kernelry.cli") / "backend_template"
    contents = {
        Template(path).substitute(words): Template(
            (templates / source).read_text(encoding="utf-8")
        ).substitute(words)
        for path, source in _FILES.items()
    }
    _write_folder(Path(name), contents)
    written = [f"{name}/{path}" for path in contents]
    steps = [
        f"pip install -e './{name}[test]'",
        f"pytest {name}",
        f"kernelry check --backend {name}",
    ]
    if options.json:
        print_json(options, {"backend": name, "files": written, "next": steps})
    else:
        print("Wrote:", *written, sep="\n  ")
        print("Next:", *steps, f"kernelry profile MODEL --backend {name}", sep="\n  ")
    return 0


def _identifier(name: str) -> str:
    return name.lower().replace("-", "_")


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name):
        raise ArgumentError(
            f"new-backend: {name!r} cannot name a package. Start with a letter, and use letters "
            "and digits with single - or _ between them, as in my_npu."
        )
    if os.path.lexists(name):
        raise ArgumentError(f"new-backend: ./{name} already exists. Move it, or use another name.")
    if _identifier(name) in map(_identifier, kr.list_backends()):
        raise ArgumentError(f"new-backend: there already is a backend {name!r}. Use another name.")


def _write_folder(folder: Path, contents: dict[str, str]) -> None:
    """The folder appears whole or not at all."""
    try:
        with tempfile.TemporaryDirectory(prefix=".kernelry-", dir=folder.parent) as scratch:
            partial = Path(scratch, folder.name)  # the scratch folder itself is private
            for path, text in contents.items():
                (partial / path).parent.mkdir(parents=True, exist_ok=True)
                (partial / path).write_text(text, encoding="utf-8")
            partial.rename(folder)
    except OSError as error:
        raise ArgumentError(f"Cannot write ./{folder}: {error.strerror or error}.") from None
