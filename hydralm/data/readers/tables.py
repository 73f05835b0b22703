"""CSV, TSV and Parquet.

CSV cells are never converted. pandas, and so `datasets`, would turn NA into a null and 007 into 7.0.
"""

import csv
import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from hydralm.data.readers.reading import Reading
from hydralm.data.readers.streams import open_bytes, whole_lines
from hydralm.errors import UserError

_DELIMITERS = ",;\t|"
_LINES_TO_FIND_HEADER_IN = 30
_PARQUET_ROWS_AT_ONCE = 64


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]

    @property
    def named(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


def read_delimited(path: Path, reading: Reading, usual_delimiter: str) -> Iterator[str]:
    return reading.records(str(path), "line", _cells(path, reading, usual_delimiter))


def _cells(path: Path, reading: Reading, usual_delimiter: str) -> Iterator[tuple[int, str]]:
    # The module's limit is global, and 128 KB unless it is raised.
    csv.field_size_limit(max(csv.field_size_limit(), min(reading.max_record_characters, 2**31 - 1)))
    lines = whole_lines(path, reading)
    top = list(islice(lines, _LINES_TO_FIND_HEADER_IN))
    if not "".join(top).strip():
        reading.skipped["empty files"] += 1
        return
    header = _find_header(path, reading, top, reading.config.delimiter or usual_delimiter + _DELIMITERS)
    column = header.names.index(reading.require_column(str(path), header.names))
    if titles := sum(bool(line.strip(_DELIMITERS + " \n")) for line in top[: header.line - 1]):
        reading.skipped["lines above a header"] += titles

    rows = csv.reader(chain(top[header.line :], lines), _dialect(reading, header.delimiter), strict=True)
    line = header.line + 1
    try:
        for row in rows:
            if any(cell.strip() for cell in row[len(header.names) :]):
                raise UserError(
                    f"{path}, line {line} has {len(row)} cells, and the header has {len(header.names)}. Put "
                    f"quotes around text that holds {header.delimiter!r}, or set {reading.key}.delimiter."
                )
            if row == header.names:
                reading.skipped["repeated headers"] += 1
            elif column < len(row):
                yield line, row[column]
            elif "".join(row).strip():
                reading.skipped["rows that end before the text"] += 1
            line = header.line + rows.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise reading.too_large(f"{path}, line {line}", "Look for a quote that is not closed") from error
        raise UserError(
            f"{path}, line {line} has a quote that is not closed or not doubled ({error}). "
            f"If quotes are ordinary text in this file, set {reading.key}.quoted=false."
        ) from error


def _dialect(reading: Reading, delimiter: str) -> csv.Dialect:
    dialect = csv.excel()
    dialect.delimiter = delimiter
    dialect.quoting = csv.QUOTE_MINIMAL if reading.config.quoted else csv.QUOTE_NONE
    return dialect


def _find_header(path: Path, reading: Reading, top: list[str], delimiters: str) -> _Header:
    """The first line that names the column, under whichever delimiter makes it do so."""
    parses = [
        _Header(number, delimiter, next(csv.reader([line], _dialect(reading, delimiter)), []))
        for number, line in enumerate(top, 1)
        for delimiter in delimiters
    ]
    candidates = [parse for parse in parses if any(map(reading.is_column, parse.names))]
    if not candidates:
        first_of_each = (parse for parse in parses if parse.named > 1)
        likely = next(first_of_each, None) or next((parse for parse in parses if parse.named), parses[0])
        raise reading.missing_column(str(path), likely.names)
    # A line with nothing but the column's name may be a title above the header.
    return next((candidate for candidate in candidates if candidate.named > 1), candidates[0])


def read_parquet(path: Path, reading: Reading) -> Iterator[str]:
    return reading.records(str(path), "row", enumerate(_parquet_values(path, reading), 1))


def _parquet_values(path: Path, reading: Reading) -> Iterator[object]:
    import pyarrow
    import pyarrow.parquet

    with ExitStack() as stack:
        file = stack.enter_context(open_bytes(path))
        if not isinstance(getattr(file, "raw", None), io.FileIO):  # Parquet is read from its end
            stream, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, file)
        try:
            # With a buffer, a row group is streamed and not read whole.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            column = reading.require_column(str(path), table.schema_arrow.names)
            bytes_per_row = path.stat().st_size / max(table.metadata.num_rows, 1)
            for batch in table.iter_batches(_PARQUET_ROWS_AT_ONCE, columns=[column], use_threads=False):
                values = batch.column(0)
                if pyarrow.types.is_binary(values.type) or pyarrow.types.is_large_binary(values.type):
                    values = values.cast(pyarrow.large_string())
                # In a record of its own, a struct is refused as it should be, and not searched for the text.
                yield from ({column: value} for value in values.to_pylist())
                reading.advance(bytes_per_row * len(values))
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise UserError(f"{path} is not a readable Parquet file: {error}") from error
