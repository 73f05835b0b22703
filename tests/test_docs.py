import re
from pathlib import Path

import pytest

from hydralm.config.overrides import flatten
from hydralm.config.schema import RunConfig
from tests.support.docs import python_examples

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def documents(manual, key):
    """Whether `manual` gives the whole key, or its last part where the rest is plain from the context."""
    prefix, _, leaf = (re.escape(part) for part in key.rpartition("."))
    if not prefix:
        return bool(re.search(rf"`{leaf}[`=]", manual))
    whole = rf"(?<![\w.]){prefix}\.{leaf}\b"
    after_a_sibling = rf"`{prefix}\.\w+`(?:(?:,| and) `\.\w+`)*(?:,| and) `\.{leaf}`"  # `a.b`, `.c` and `.d`
    return bool(re.search(f"{whole}|{after_a_sibling}", manual)) or any(
        re.search(rf"`{prefix}(\.\*?)?`", section) and re.search(f"`{leaf}`", section)
        for section in re.split(r"^#+ ", manual, flags=re.MULTILINE)
    )


def test_the_manual_names_every_setting():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [key for key in flatten(RunConfig()) if not documents(manual, key)] == []


@pytest.mark.parametrize(
    ("manual", "expected"),
    [
        ("Set `model.mlp.width=8`.", True),
        ("`model.mlp.gate`, `.bias` and `.width`", True),
        ("## MLP\nUnder `model.mlp`:\n\n| `width` | the hidden width |", True),
        ("`model.width` and `model.moe.width`", False),
        ("`model.mlp.gate`; `model.moe.experts`, `.width`", False),
        ("## MLP\nSee `model.mlp`.\n## Experts\nUnder `model.moe`: `width`", False),
    ],
)
def test_a_setting_is_not_documented_by_a_namesake(manual, expected):
    assert documents(manual, "model.mlp.width") == expected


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
