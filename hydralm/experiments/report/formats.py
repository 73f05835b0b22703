"""Tables as HTML, Markdown, CSV and plain text. Names and settings come from files, and stay text in each."""

import base64
import csv
import io
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import NamedTuple

import jinja2

from hydralm.common.console import printable
from hydralm.experiments.report.plots import Image
from hydralm.experiments.report.tables import Cell, Number, Table

# A spreadsheet runs a cell that starts with one of these as a formula.
FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")
MARKDOWN_SYNTAX = re.compile(r"[\\`*|<>\[\]&~$#]|(?<![^\W_])_|_(?![^\W_])")
# The tables that come before the plots. On a ladder, the laws say more than each arm's difference.
LEADING = {"arms", "differences"}
LEADING_ON_A_LADDER = {"arms", "scaling_laws", "savings", "predictions"}


class Page(NamedTuple):
    title: str
    findings: list[str]
    caveats: list[str]
    tables: list[Table]
    images: list[Image]


def to_html(page: Page) -> str:
    source = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    leading = LEADING_ON_A_LADDER if any(table.name == "scaling_laws" for table in page.tables) else LEADING
    return _shown(environment.from_string(source).render(leading=leading, **page._asdict()))


def _shown(text: str) -> str:
    return "\n".join(line if line.isprintable() else printable(line, keep="") for line in text.split("\n"))


def to_markdown(page: Page) -> str:
    blocks = [f"# {_markdown(page.title)}", *map(_markdown, page.findings)]
    blocks += [f"> {_markdown(caveat)}" for caveat in page.caveats]
    for table in page.tables:
        columns = table.columns
        lines = [
            [_markdown(column) for column in columns],
            ["---:" if table.is_numeric(column) else "---" for column in columns],
            *([_markdown(row[column]) for column in columns] for row in table.rows),
        ]
        grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        blocks += [f"## {table.title}", _markdown(table.note), grid]
    if page.images:
        blocks += ["## Plots", *(f"![{image.caption}]({image.name}.svg)" for image in page.images)]
    return "\n\n".join(blocks) + "\n"


def _markdown(cell: Cell) -> str:
    return "" if cell is None else MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(" ".join(str(cell).split())))


def to_text(table: Table) -> str:
    """For a terminal. The first column comes last, where its long names push nothing aside."""
    columns = [*table.columns[1:], table.columns[0]]
    lines = [
        columns,
        *([printable(str(row[column] or ""), keep="") for column in columns] for row in table.rows),
    ]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def to_csv(table: Table) -> str:
    """Numbers are written in full, and not as the page rounds them."""
    columns = table.columns
    return rows_to_csv([columns, *([row[column] for column in columns] for row in table.rows)])


def rows_to_csv(rows: Iterable[Sequence[Cell | float]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_csv, row) for row in rows)
    return text.getvalue()


def _csv(cell: Cell | float) -> float | str | None:
    if not isinstance(cell, str):
        return cell.value if isinstance(cell, Number) else cell
    return _shown(f"'{cell}" if FORMULA_START.match(cell) else cell)
