import re
from pathlib import Path

import pytest

from hydralm.config.overrides import flatten
from hydralm.config.schema import RunConfig
from tests.support.docs import python_examples

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_manual_names_every_setting():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    names = {key: key.rpartition(".")[2] for key in flatten(RunConfig())}
    assert [key for key, name in names.items() if not re.search(rf"[`.]{name}\b", manual)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", ["kernels/mamba3.md", "kernels/m2rnn.md", "kernels/mhc.md"])
def test_the_kernel_pages_examples_run(page):
    (example,) = python_examples(page)
    names = {}
    exec(compile(example, page, "exec"), names)
    assert names["streams" if "mhc" in page else "y"].isfinite().all()
