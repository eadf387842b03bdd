"""The command line. Each command is a module with `add_arguments(parser)` and `run(options)`."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import kernelry as kr
from kernelry.cli import backends, demo, run

_COMMANDS = {"demo": demo, "run": run, "backends": backends}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"kernelry: error: {message}. See: {self.prog} --help\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="kernelry", description=kr.__doc__)
    parser.add_argument("--version", action="version", version=f"kernelry {kr.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    options = parser.parse_args(arguments)
    try:
        status: int = _COMMANDS[options.command].run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has left, and the flush at exit must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (kr.KernelryError, OSError, MemoryError) as error:
        message = " ".join(str(error).split()) or type(error).__name__
        print(f"kernelry: error: {message}", file=sys.stderr)
        return 1
    return status
