"""The rows of a Hugging Face data set, streamed so that an outage loses none of them."""

import tempfile
import time
from collections.abc import Iterator
from datetime import timedelta
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.data.hub import quiet_datasets, summary
from hydralm.data.readers.reading import Reading

# The pauses between attempts, which start again with each new row: about half an hour in all.
_PAUSES_IN_SECONDS = (5, 10, 20, 40, *[60] * 29)
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# By name, because the HTTP library depends on the hub client's version.
_CONNECTION_ERRORS = {"ConnectionError", "TimeoutError", "TransportError", "Timeout", "ChunkedEncodingError"}


def dataset_rows(name: str, folder: Path | None, reading: Reading) -> Iterator[object]:
    """`folder` holds the data set if it is local."""
    try:
        with quiet_datasets() as datasets, tempfile.TemporaryDirectory() as scratch:
            if folder is not None and (saved := saved_folder(folder, reading.config.split)):
                rows = datasets.load_from_disk(str(saved))
                yield from rows.select_columns(reading.columns(name, rows.column_names))
            else:
                path = name if folder is None else str(folder.resolve())
                yield from _streamed(datasets, name, path, reading, scratch)
    except UserError:
        raise
    except Exception as error:  # `datasets` passes on those of its file systems and parsers
        raise UserError(f"Cannot read the data set {name}: {summary(error)}") from error


def saved_folder(folder: Path, split: str) -> Path | None:
    """Where `save_to_disk` put the split, if it wrote this folder."""
    if (folder / "dataset_dict.json").exists():
        return folder / split
    return folder if (folder / "state.json").exists() else None


def _streamed(datasets: ModuleType, name: str, path: str, reading: Reading, scratch: str) -> Iterator[object]:
    """After an outage, goes on in the same shard of the same commit, from the row that it had reached."""
    rows = None
    shard = rows_read = 0
    pauses = iter(_PAUSES_IN_SECONDS)
    while rows is None or shard < rows.num_shards:
        try:
            if rows is None:
                rows = _open(datasets, name, path, reading, scratch)
            for row in islice(rows.shard(rows.num_shards, shard), rows_read, None):
                rows_read, pauses = rows_read + 1, iter(_PAUSES_IN_SECONDS)
                yield row
            shard, rows_read = shard + 1, 0
        except Exception as error:
            # A hub that has never answered is more likely to be out of reach than to be down.
            trouble = _passing_trouble(error, has_answered=rows is not None)
            pause = next(pauses, None)
            if trouble is None:
                raise
            if pause is None:
                waited = timedelta(seconds=sum(_PAUSES_IN_SECONDS))
                raise UserError(f"Gave up on {name} after waiting {waited}: {trouble}. Try later.") from error
            console.print(f"Waiting {pause} s to go on with {name}: {trouble}.")
            time.sleep(pause)


def _open(datasets: ModuleType, name: str, path: str, reading: Reading, scratch: str) -> Any:
    from datasets.packaged_modules.arrow.arrow import ArrowConfig
    from datasets.packaged_modules.json.json import JsonConfig
    from datasets.packaged_modules.parquet.parquet import ParquetConfig

    config = reading.config
    builder = datasets.load_dataset_builder(path, config.config, revision=config.revision, cache_dir=scratch)
    rows = builder.as_streaming_dataset(config.split)
    if not rows.column_names:
        return rows
    columns = reading.columns(name, rows.column_names)
    # The builder casts every shard to the first one's schema, and fails on columns that we never read.
    if isinstance(builder.config, JsonConfig | ArrowConfig):
        builder.info.features = rows.info.features = None
        return rows
    if isinstance(builder.config, ParquetConfig):
        builder.config.columns = columns
        builder.info.features = rows.info.features = datasets.Features({c: rows.features[c] for c in columns})
    return rows.select_columns(columns)  # the others may need decoders that are not installed


def _passing_trouble(error: BaseException | None, has_answered: bool) -> str | None:
    """What went wrong, if waiting may mend it."""
    trouble = None
    while error is not None:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status == 429:
            return "the hub limits the rate of requests (HTTP 429), and does so less after `hf auth login`"
        if status is not None:
            return f"the hub answers with HTTP {status}" if status in _PASSING_STATUSES else None
        if has_answered and any(kind.__name__ in _CONNECTION_ERRORS for kind in type(error).__mro__):
            trouble = "the connection to the hub is lost"
        error = error.__cause__
    return trouble
