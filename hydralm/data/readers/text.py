"""Plain text, as one document or divided into several."""

from collections.abc import Iterator
from pathlib import Path

from hydralm.data.readers.reading import Reading
from hydralm.data.readers.streams import read_lines

# Passages grow with the text before them, so that a short file still gives enough to hold some out.
_SHORTEST_PASSAGE, _LONGEST_PASSAGE, _PASSAGE_GROWTH = 1_000, 64_000, 16


def read_text(path: Path, reading: Reading, unit: str) -> Iterator[str]:
    limit = reading.max_document_bytes
    lines: list[str] = []
    size = size_before = first_line = 0
    for number, line in enumerate(read_lines(path, reading, limit + 2), 1):
        blank = line.isspace()
        if not lines:
            if blank:
                continue
            first_line = number
        lines.append(line)
        size += len(line)
        if size > limit + 1:
            fix = (
                f"Set {reading.key}.text_unit=passage" if unit in ("file", "paragraph") else "Break the line"
            )
            raise reading.too_large(f"{path}, line {first_line}", fix)
        if _ends_document(unit, blank, size, size_before):
            yield from reading.records(str(path), "line", [(first_line, "".join(lines))])
            lines, size, size_before = [], 0, size_before + size
    if lines or not size_before:
        yield from reading.records(str(path), "line", [(first_line, "".join(lines))])


def _ends_document(unit: str, blank: bool, size: int, size_before: int) -> bool:
    if unit == "passage":
        enough = min(max(size_before // _PASSAGE_GROWTH, _SHORTEST_PASSAGE), _LONGEST_PASSAGE)
        return size >= (enough if blank else 2 * enough)
    return unit == "line" or (unit == "paragraph" and blank)
