import shutil
import sys

import pytest

from hydralm.cli import main
from tests.release.support import STORED


@pytest.fixture
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))


@pytest.fixture
def command(in_a_copy, monkeypatch, capsys):
    """Runs `hydralm ARGUMENTS` in this process, and returns its standard output."""
    monkeypatch.setattr(sys, "argv", ["hydralm"])  # Hydra reads its arguments from there

    def run(*arguments):
        capsys.readouterr()
        try:
            main(list(arguments))
        except SystemExit as stop:
            assert not stop.code, f"exit code {stop.code}: {capsys.readouterr().err}"
        return capsys.readouterr().out

    return run
