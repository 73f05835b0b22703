"""CSV and TSV.

Cells are never converted. pandas, and so `datasets`, would turn NA into a null and 007 into 7.0.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from hydralm.common.errors import UserError
from hydralm.data.readers.reading import Reading
from hydralm.data.readers.streams import whole_lines

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"  # not a character
_LINES_TO_FIND_HEADER_IN = 30
_LINES_FROM_TITLE_TO_HEADER = 3
_FENCE = re.compile(r"\s*(```+|~~~+)\w*\s*")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_NUMBER = re.compile(r"[\W\d]*\d[\W\d]*")


class _Row(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def read_delimited(path: Path, reading: Reading, usual_delimiter: str) -> Iterator[str]:
    return reading.records(str(path), "line", _records(path, reading, usual_delimiter))


def _records(path: Path, reading: Reading, usual_delimiter: str) -> Iterator[tuple[int, dict[str, str]]]:
    # The module's limit is global, and 128 KB unless it is raised.
    csv.field_size_limit(max(csv.field_size_limit(), min(reading.max_record_characters, 2**31 - 1)))
    lines = whole_lines(path, reading)
    top = list(islice(lines, _LINES_TO_FIND_HEADER_IN))
    if not "".join(top).strip():
        reading.skipped["empty files"] += 1
        return
    header = _find_header(path, reading, top, reading.config.delimiter or usual_delimiter + _DELIMITERS)
    columns = {name: header.cells.index(name) for name in reading.columns(str(path), header.cells)}
    if titles := sum(bool(line.strip(_DELIMITERS + " \n")) for line in top[: header.line - 1]):
        reading.skipped["lines above a header"] += titles

    rows = _rows(path, reading, header, chain(top[header.line :], lines))
    if any(map(_FENCE.fullmatch, top[: header.line - 1])):
        rows = _inside_fences(rows, reading)
    row = next(rows, None)
    while row is not None:
        following = next(rows, None)
        if row.cells == header.cells:
            reading.skipped["repeated headers"] += 1
        elif following is None and _is_total(row):
            reading.skipped["total rows"] += 1
        # A short row at the end is a footer, or what is left of a file that was cut.
        elif len(row.cells) <= max(columns.values()) or (
            following is None and len(row.cells) < header.filled
        ):
            reading.skipped["incomplete rows"] += 1
        else:
            yield row.line, {name: row.cells[index] for name, index in columns.items()}
        row = following


def _inside_fences(rows: Iterable[_Row], reading: Reading) -> Iterator[_Row]:
    """The rows of a table that was copied with its Markdown code fence and the text around it."""
    inside = True
    for row in rows:
        fence = len(row.cells) == 1 and _FENCE.fullmatch(row.cells[0]) is not None
        inside ^= fence
        if inside and not fence:
            yield row
        else:
            reading.skipped["lines outside a code fence"] += 1


def _is_total(row: _Row) -> bool:
    """As a spreadsheet ends a table: a label, and then nothing but numbers."""
    cells = [cell.strip() for cell in row.cells if cell.strip()]
    return len(cells) > 1 and bool(_TOTAL.fullmatch(cells[0])) and all(map(_NUMBER.fullmatch, cells[1:]))


def _rows(path: Path, reading: Reading, header: _Row, lines: Iterable[str]) -> Iterator[_Row]:
    """The rows below the header, without blank lines."""
    width = len(header.cells)
    reader = csv.reader(
        lines,
        delimiter=header.delimiter if width > 1 else _NO_DELIMITER,
        quoting=csv.QUOTE_MINIMAL if reading.config.quoted else csv.QUOTE_NONE,
        skipinitialspace=width > 1 and all(name.startswith(" ") for name in header.cells[1:]),
        strict=True,
    )
    line = header.line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[width:]):
                raise UserError(
                    f"{path}, line {line} has {len(cells)} cells, and the header has {width}. Put quotes "
                    f"around text that holds {header.delimiter!r}, or set {reading.key}.delimiter."
                )
            if len(cells) > 1 or "".join(cells).strip():
                yield _Row(line, header.delimiter, cells)
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise reading.too_large(f"{path}, line {line}", "Look for a quote that is not closed") from error
        raise UserError(
            f"{path}, line {line} has a quote that is not closed or not doubled. "
            f"If quotes are ordinary text in this file, set {reading.key}.quoted=false."
        ) from error


def _find_header(path: Path, reading: Reading, top: list[str], delimiters: str) -> _Row:
    """The first line that names the column, under whichever delimiter makes it do so."""
    rows = [
        _Row(number, delimiter, next(csv.reader([line], delimiter=delimiter), []))
        for number, line in enumerate(top, 1)
        for delimiter in dict.fromkeys(delimiters)
    ]
    candidates = [row for row in rows if any(map(reading.is_column, row.cells))]
    if not candidates:
        filled = [row for row in rows if row.filled > 1] or [row for row in rows if row.filled] or rows
        raise reading.missing_column(str(path), filled[0].cells)

    # A line with nothing but the column's name may be a title above the header.
    nearby = [row for row in candidates if row.line <= candidates[0].line + _LINES_FROM_TITLE_TO_HEADER]
    header = next((row for row in nearby if row.filled > 1), candidates[0])
    # Below a line of the same shape it is data, such as a `type` whose value is "text".
    above = [row for row in rows if row.delimiter == header.delimiter][: header.line]
    for row, following in pairwise(above):
        if len(row.cells) == len(header.cells) and row.filled >= header.filled > 1 and following.filled:
            raise reading.missing_column(str(path), row.cells)
    return header
