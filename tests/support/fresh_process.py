"""Running code where nothing has been imported or started yet."""

import os
import subprocess
import sys
import textwrap


def output_of(code, **environment):
    """What `code` prints. It must exit with 0."""
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(code)]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
