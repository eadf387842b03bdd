"""Where compiled code is kept between processes."""

import os
import sys

import kernelry as kr


def _user_cache() -> str:
    if sys.platform == "win32":
        return os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/AppData/Local")
    if sys.platform == "darwin":
        return os.path.expanduser("~/Library/Caches")
    return os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")


_folder = os.path.join(_user_cache(), "kernelry")
# Without a home folder the path is relative, and would litter the working folder.
kr.flags.define(
    "cache_dir", _folder if os.path.isabs(_folder) else "", "Compiled code; empty for none."
)
