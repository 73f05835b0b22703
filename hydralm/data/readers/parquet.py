"""Parquet, of which only the columns with the text are read."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from hydralm.common.errors import UserError
from hydralm.data.readers.reading import Reading
from hydralm.data.readers.streams import open_bytes

_ROWS_AT_ONCE = 64


def read_parquet(path: Path, reading: Reading) -> Iterator[str]:
    return reading.records(str(path), "row", enumerate(_records(path, reading), 1))


def _records(path: Path, reading: Reading) -> Iterator[object]:
    import pyarrow
    import pyarrow.parquet

    binary = pyarrow.binary(), pyarrow.large_binary()
    with ExitStack() as stack:
        file = stack.enter_context(open_bytes(path))
        if not isinstance(getattr(file, "raw", None), io.FileIO):  # Parquet is read from its end
            stream, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, file)
        try:
            # With a buffer, a row group is streamed and not read whole.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            columns = reading.columns(str(path), table.schema_arrow.names)
            bytes_per_row = path.stat().st_size / max(table.metadata.num_rows, 1)
            for batch in table.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False):
                values = [
                    (column.cast(pyarrow.large_string()) if column.type in binary else column).to_pylist()
                    for column in map(batch.column, columns)
                ]
                # In a record of its own, a struct is refused as it should be, and not searched for the text.
                yield from (dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True))
                reading.advance(bytes_per_row * len(batch))
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise UserError(f"{path} is not a readable Parquet file: {error}") from error
