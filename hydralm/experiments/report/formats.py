"""Tables as HTML, Markdown, CSV and plain text. Names and settings come from files, and stay text in each."""

import base64
import csv
import io
import re
from collections.abc import Sequence
from importlib import resources

import jinja2

from hydralm.experiments.report.plots import Image
from hydralm.experiments.report.tables import Cell, Number, Table

# A spreadsheet runs a cell that starts with one of these as a formula.
FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")
MARKDOWN_SYNTAX = re.compile(r"[\\`*|<>\[\]&~$#]|(?<![^\W_])_|_(?![^\W_])")


def to_html(title: str, caveats: Sequence[str], tables: Sequence[Table], images: Sequence[Image]) -> str:
    source = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.from_string(source).render(title=title, caveats=caveats, tables=tables, images=images)


def to_markdown(title: str, caveats: Sequence[str], tables: Sequence[Table], images: Sequence[Image]) -> str:
    blocks = [f"# {_markdown(title)}", *(f"> {_markdown(caveat)}" for caveat in caveats)]
    for table in tables:
        columns = table.columns
        lines = [
            [_markdown(column) for column in columns],
            ["---:" if table.is_numeric(column) else "---" for column in columns],
            *([_markdown(row[column]) for column in columns] for row in table.rows),
        ]
        grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        blocks += [f"## {table.title}", _markdown(table.note), grid]
    if images:
        blocks += ["## Plots", *(f"![{image.caption}]({image.name}.svg)" for image in images)]
    return "\n\n".join(blocks) + "\n"


def _markdown(cell: Cell) -> str:
    return "" if cell is None else MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(str(cell).split()))


def to_text(table: Table) -> str:
    """For a terminal. The first column comes last, where its long names push nothing aside."""
    columns = [*table.columns[1:], table.columns[0]]
    lines = [columns, *([str(row[column] or "") for column in columns] for row in table.rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def to_csv(table: Table) -> str:
    """Numbers are written in full, and not as the page rounds them."""
    text, columns = io.StringIO(), table.columns
    writer = csv.writer(text)
    writer.writerow(map(_csv, columns))
    writer.writerows([_csv(row[column]) for column in columns] for row in table.rows)
    return text.getvalue()


def _csv(cell: Cell) -> float | str | None:
    if isinstance(cell, Number):
        return cell.value
    return f"'{cell}" if cell and FORMULA_START.match(cell) else cell
