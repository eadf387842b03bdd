"""Packages from npm, which are installed once, outside the repository."""

import os
import subprocess
from pathlib import Path

from support.requirements import missing, program


def installed(name, packages):
    """The node_modules of the set with this `name`."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "kernelry-tests" / name
    record = folder / "installed.txt"
    if not record.exists() or record.read_text().split() != list(packages):
        folder.mkdir(parents=True, exist_ok=True)
        install = [program("npm", "npm"), "install", "--ignore-scripts", "--no-audit", "--no-fund"]
        done = subprocess.run([*install, "--prefix", folder, *packages], capture_output=True)
        if done.returncode:
            missing(f"needs {' and '.join(packages)} from npm: {done.stderr.decode()[-300:]}")
        record.write_text(" ".join(packages))
    return folder / "node_modules"
