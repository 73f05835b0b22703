"""Plain text, as one document or divided into several."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from hydralm.data.readers.reading import Reading
from hydralm.data.readers.streams import read_lines

# Passages grow with the text before them, so that a short file still gives enough to hold some out.
_SHORTEST_PASSAGE, _LONGEST_PASSAGE, _PASSAGE_GROWTH = 1_000, 64_000, 16
# Up to and including a space, if there is one.
_PART_OF_A_LINE = re.compile(r".{1,500}(?:\s|\Z)|.{1,500}", re.DOTALL)


def read_text(path: Path, reading: Reading, unit: str, alone: bool) -> Iterator[str]:
    limit = reading.max_document_bytes
    lines = read_lines(path, reading, limit + 2)
    if unit != "passage":
        yield from _documents(path, reading, unit, lines)
        return
    passages = _documents(path, reading, unit, _with_long_lines_broken(lines, limit))
    first = list(islice(passages, 2))
    if alone and len(first) == 1:  # it has too few line ends to hold any of it out
        yield from _documents(path, reading, unit, _PART_OF_A_LINE.findall(first[0]))
    else:
        yield from first
        yield from passages


def _with_long_lines_broken(lines: Iterable[str], limit: int) -> Iterator[str]:
    breaking = False
    for line in lines:
        if breaking or len(line.encode()) > limit:
            yield from _PART_OF_A_LINE.findall(line)
            breaking = not line.endswith("\n")
        else:
            yield line


def _documents(path: Path, reading: Reading, unit: str, pieces: Iterable[str]) -> Iterator[str]:
    """A document ends only between `pieces`, which are lines or parts of lines."""
    kept: list[str] = []
    size = size_before = first_line = 0
    next_line = 1
    for piece in pieces:
        line, next_line = next_line, next_line + piece.endswith("\n")
        blank = piece.isspace()
        if not kept:
            if blank:
                continue
            first_line = line
        kept.append(piece)
        size += len(piece)
        if size > reading.max_document_bytes + 1:
            fix = "Break the line" if unit == "passage" else f"Set {reading.key}.text_unit=passage"
            raise reading.too_large(f"{path}, line {first_line}", fix)
        if _ends_document(unit, blank, size, size_before):
            yield from reading.records(str(path), "line", [(first_line, "".join(kept))])
            kept, size, size_before = [], 0, size_before + size
    if kept or not size_before:
        yield from reading.records(str(path), "line", [(first_line, "".join(kept))])


def _ends_document(unit: str, blank: bool, size: int, size_before: int) -> bool:
    if unit == "passage":
        enough = min(max(size_before // _PASSAGE_GROWTH, _SHORTEST_PASSAGE), _LONGEST_PASSAGE)
        return size >= (enough if blank else 2 * enough)
    return unit == "line" or (unit == "paragraph" and blank)
