"""The command line. Each command is a module with `add_arguments(parser)` and `run(options)`."""

import argparse
import errno
import io
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from typing import NoReturn

from typing_extensions import override

import kernelry as kr
from kernelry.cli import (
    backends,
    check,
    compare,
    convert,
    demo,
    export,
    imports,
    kernels,
    new_backend,
    profile,
    run,
)
from kernelry.testing.blame import described, origin

_COMMANDS = {
    "demo": demo,
    "run": run,
    "backends": backends,
    "kernels": kernels,
    "check": check,
    "profile": profile,
    "compare": compare,
    "convert": convert,
    "export": export,
    "new-backend": new_backend,
}


class _Parser(argparse.ArgumentParser):
    @override
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"kernelry: error: {message}. See: {self.prog} --help\n")


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Names come from files, and a console may lack their letters. stderr does this already.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _Parser(prog="kernelry", description=kr.__doc__)
    parser.add_argument("--version", action="version", version=f"kernelry {kr.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        imports.add_import_argument(command)
    options = parser.parse_args(arguments)
    try:
        status = _run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except (kr.KernelryError, OSError, MemoryError) as error:
        if _is_closed_pipe(error):
            # The flush at exit must not fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        message = " ".join(str(error).split()) or type(error).__name__
        print(f"kernelry: error: {message}", file=sys.stderr)
        return 1
    except Exception as error:
        if origin(error) is None:
            raise  # a fault of ours, whose report needs the traceback
        print(f"kernelry: error: {described(error)}", file=sys.stderr)
        return 1
    return status


def _is_closed_pipe(error: Exception) -> bool:
    """Windows reports one as an invalid argument. A bad path is too, but comes with its name."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None
    return isinstance(error, BrokenPipeError)


def _run(options: argparse.Namespace) -> int:
    options.stdout = sys.stdout
    # What a user's kernels print must not end up in the JSON.
    with redirect_stdout(sys.stderr) if getattr(options, "json", False) else nullcontext():
        options.added_backends = imports.import_all(options.imports)
        status: int = _COMMANDS[options.command].run(options)
    return status
