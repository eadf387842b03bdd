from types import SimpleNamespace

import pytest

from kernelry.cli import main


@pytest.fixture
def kernelry(capsys, tmp_path, monkeypatch):
    """Runs the command line in a temporary folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
