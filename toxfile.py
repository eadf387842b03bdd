"""Lets tox's environments share one installation, and skips those of gpu without a driver."""

import os
import subprocess

from tox.plugin import impl
from tox.tox_env.errors import Skip
from tox.tox_env.info import Info
from tox.tox_env.python.virtual_env.runner import VirtualEnvRunner


class NamelessInfo(Info):
    """tox would rebuild the installation for each new name."""

    def compare(self, value, section, sub_section=None):
        if section == "ToxEnv":
            value = {**value, "name": "shared"}
        return super().compare(value, section, sub_section)


class SharedRunner(VirtualEnvRunner):
    @staticmethod
    def id():
        return "shared"

    @property
    def cache(self):
        return NamelessInfo(self.env_dir)


@impl
def tox_register_tox_env(register):
    register.add_run_env(SharedRunner)


@impl
def tox_before_run_commands(tox_env):
    """Without a driver the gpu tests skip, which tox would report as a success. In CI they fail."""
    if tox_env.name.startswith("gpu") and os.environ.get("CI") != "true":
        start = [tox_env.env_python(), "-c", "import kernelry; kernelry.set_backend('gpu')"]
        if subprocess.run(start, capture_output=True, text=True).returncode:
            raise Skip("gpu cannot start; `kernelry backends` says why")
