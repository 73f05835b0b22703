"""The walkthrough's mixer does what the page says."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from hydralm.cli import main
from tests.support.docs import python_examples

PAGE = (Path(__file__).parents[2] / "docs" / "walkthrough.md").read_text(encoding="utf-8")


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Saves the mixer, without a part of its source, and runs the page's command."""
    (source,) = python_examples("walkthrough.md")
    (command,) = re.findall(r"^hydralm (check .*)", PAGE, re.MULTILINE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("hydralm.checking.suite.check_case", lambda *_: ())  # the built-in ops

    def run(without=""):
        assert without in source
        (tmp_path / "short_conv.py").write_text(source.replace(without, ""), encoding="utf-8")
        main(shlex.split(command))

    yield run
    del sys.modules["short_conv"]


def test_the_mixer_passes_check(check, capsys):
    check()
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("short_conv_C")]
    assert {row[1] for row in rows if "ok" in row} == {"causality", "isolation", "decoding", "gradients"}


def test_without_its_mask_it_leaks(check, capsys):
    with pytest.raises(SystemExit):
        check(without=re.search(r"Remove\s+`(.*?)`", PAGE)[1])
    assert "an output depends on another document" in capsys.readouterr().out
