import re
import subprocess
import sys
from pathlib import Path

import pytest

import hydralm
from hydralm import layers, ops
from tests.support.docs import python_examples

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")


def test_the_examples_run(run, tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "first").symlink_to(run)
    monkeypatch.chdir(tmp_path)
    examples, names = python_examples("api.md"), {"__name__": "examples"}
    assert examples
    for example in examples:
        exec(compile(example, "docs/api.md", "exec"), names)


@pytest.mark.parametrize("module", [hydralm, layers, ops])
def test_every_public_name_exists_and_is_documented(module):
    for name in module.__all__:
        assert callable(getattr(module, name)) and name in dir(module)
        assert re.search(rf"[`( ]{name}[`(]", PAGE), name
    assert not hasattr(module, "no_such_name")


def test_imports_take_only_what_they_need():
    script = """
import sys, hydralm
assert "torch" not in sys.modules
import hydralm.layers, hydralm.ops
assert not {"megatron", "hydra", "datasets"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
