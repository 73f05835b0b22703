"""What all formats share: finding the text in a record, cleaning it, and counting what is skipped."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hydralm.common.errors import UserError
from hydralm.data.config import SourceConfig

_AROUND_A_NAME = ' \t\xa0\ufeff"'
_LEADING_BLANKS = re.compile(r"\s*\n")
# After this many records without the column, its name is taken to be wrong.
_RECORDS_TO_SEARCH = 1_000


def plain_name(name: str) -> str:
    return name.strip(_AROUND_A_NAME).casefold()


def describe_skipped(skipped: Mapping[str, int]) -> str:
    counts = ", ".join(f"{reason}: {count:,}" for reason, count in sorted(skipped.items()))
    return f" Skipped {counts}." if counts else ""


@dataclass(frozen=True)
class Reading:
    """One pass over a source. `key` is its config key, for messages; `advance` takes the bytes read."""

    key: str
    config: SourceConfig
    skipped: Counter[str]
    advance: Callable[[float], None]

    @property
    def max_document_bytes(self) -> int:
        return math.ceil(self.config.max_document_mb * 1e6)

    @property
    def max_record_characters(self) -> int:
        """Room for a document at the limit with its escapes, and for the record's other fields."""
        return 3 * self.max_document_bytes + 1_000_000

    def too_large(self, place: str, fix: str = "Divide it") -> UserError:
        return UserError(
            f"{place}: a document is over the limit of {self.config.max_document_mb:g} MB. "
            f"{fix}, or raise {self.key}.max_document_mb."
        )

    def is_column(self, name: str) -> bool:
        return plain_name(name) == self.config.column.strip().casefold()

    def find_column(self, place: str, names: Iterable[str]) -> str | None:
        """The name as it is spelled here. Case and spaces around it matter only to break a tie."""
        matches = [name for name in names if self.is_column(name)]
        if len(matches) <= 1:
            return matches[0] if matches else None
        if matches.count(self.config.column) == 1:
            return self.config.column
        raise UserError(f"{place}: the columns {listed(matches)} all match {self.key}.column. Rename one.")

    def columns(self, place: str, names: Iterable[str]) -> list[str]:
        """Those of a table's columns that have to be read."""
        names = list(names)
        column = self.find_column(place, names)
        if column is None:
            raise self.missing_column(place, names)
        return [column]

    def missing_column(self, place: str, names: Iterable[str]) -> UserError:
        return UserError(
            f"{place} has no column {self.config.column!r}. It has: {listed(names) or 'none'}. "
            f"Set {self.key}.column to the one with the text."
        )

    def unwrapped(self, place: str, value: dict[str, Any]) -> list[object]:
        """Opens JSON's {"data": [record, …]}, {"text": [text, …]} and pandas' {"text": {"0": text, …}}."""
        column = self.find_column(place, value)
        if column is None:
            lists = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
            return lists[0] if len(lists) == 1 else [value]
        texts = value[column]
        if isinstance(texts, dict) and all(key.isdigit() for key in texts):
            return list(texts.values())
        return texts if isinstance(texts, list) else [value]

    def records(self, name: str, unit: str, records: Iterable[tuple[int, object]]) -> Iterator[str]:
        """The documents in numbered records: mappings that hold the column, or the texts themselves."""
        found, lacking = False, 0
        other_columns: dict[str, None] = {}
        for number, record in records:
            place = f"{name}, {unit} {number}"
            if isinstance(record, dict):
                column = self.config.column
                spelled = column if column in record else self.find_column(place, record)
                if spelled is None:
                    self.skipped[f"records without {column!r}"] += 1
                    if not found:
                        other_columns |= dict.fromkeys(record)
                        lacking += 1
                        if lacking == _RECORDS_TO_SEARCH:
                            break
                    continue
                record = record[spelled]
            found = True
            if text := self.document(place, record):
                yield text
        if lacking and not found:
            raise self.missing_column(name, other_columns)

    def document(self, place: str, value: object) -> str | None:
        """The text with LF line ends and no blank edges, or None if the record is skipped."""
        if value is None:
            self.skipped["null records"] += 1
            return None
        if not isinstance(value, str):
            raise UserError(
                f"{place}: expected text, and found the {type(value).__name__} {repr(value)[:60]}. "
                f"Each record needs one string in {self.key}.column={self.config.column}."
            )
        text = value.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip()
        if blanks := _LEADING_BLANKS.match(text):
            text = text[blanks.end() :]
        if not text:
            self.skipped["empty records"] += 1
            return None
        return text if self.is_usable(place, text) else None

    def is_usable(self, place: str, text: str) -> bool:
        try:
            size = len(text) if text.isascii() else len(text.encode())
        except UnicodeEncodeError:
            self.skipped["records with half a surrogate pair"] += 1
            return False
        if size > self.max_document_bytes:
            raise self.too_large(place)
        return True


def listed(names: Iterable[str]) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown[:30]) + (", …" if len(shown) > 30 else "")
