"""Saying on stderr what a long command is doing."""

import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Seconds between updates: of one line on a terminal, and of a new line each in a log.
TERMINAL_INTERVAL, LOG_INTERVAL = 0.25, 3.0
_CLEAR = "\r\x1b[K"


@contextmanager
def progress(task: str) -> Iterator[Callable[[str], None]]:
    """Gives a function that names the current step. Quick work shows nothing.

    A thread does the showing, so the time runs on while one kernel is slow.
    """
    stream, start, done, step = sys.stderr, time.monotonic(), threading.Event(), [""]
    terminal = stream.isatty()

    def show() -> None:
        while not done.wait(TERMINAL_INTERVAL if terminal else LOG_INTERVAL):
            line = f"{task}: {step[0]} ({time.monotonic() - start:.0f} s)"
            width = shutil.get_terminal_size().columns - 1
            stream.write(_CLEAR + line[:width] if terminal else line + "\n")
            stream.flush()

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield lambda text: step.__setitem__(0, text)
    finally:
        done.set()
        thread.join()
        if terminal:
            print(_CLEAR, end="", file=stream, flush=True)


def note(text: str) -> None:
    """For something that the user may not expect, but that stops nothing."""
    print(f"kernelry: note: {text}.", file=sys.stderr)
