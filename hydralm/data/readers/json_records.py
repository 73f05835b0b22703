"""JSON Lines and JSON, a record at a time.

pyarrow's reader, and so that of `datasets`, fails on records over 1 MB and turns "007" into 7.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from hydralm.common.errors import UserError
from hydralm.data.readers.reading import Reading
from hydralm.data.readers.streams import read_lines, whole_lines

# Numbers stay as they are written, like the cells of a CSV file. NaN is how Python writes a missing value.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
_SPACE = re.compile(r"[\s\ufeff]*")
_BLOCK = 1 << 16


def read_json_lines(path: Path, reading: Reading) -> Iterator[str]:
    return reading.records(str(path), "line", _line_values(path, reading))


def read_json(path: Path, reading: Reading) -> Iterator[str]:
    return reading.records(str(path), "line", _json_values(path, reading))


def _line_values(path: Path, reading: Reading) -> Iterator[tuple[int, object]]:
    for number, line in enumerate(whole_lines(path, reading), 1):
        line = line.rstrip().lstrip("\ufeff")  # files joined with `cat` keep their byte-order marks
        if not line:
            continue
        try:
            yield number, _DECODER.decode(line)
        except (json.JSONDecodeError, RecursionError) as error:
            hint = f" If records span lines, set {reading.key}.format=json." if line in ("[", "{") else ""
            raise UserError(f"{path}, line {number} is not valid JSON: {_reason(error)}.{hint}") from error


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        rest = error.doc[error.pos : error.pos + 30].partition("\n")[0]
        return f"{error.msg.removesuffix(' at')} at {repr(rest) if rest else 'the end of the line'}"
    return "it nests too deeply"


def _json_values(path: Path, reading: Reading) -> Iterator[tuple[int, object]]:
    """The items of top-level arrays, and top-level objects with the records that they wrap."""
    scanner = _Scanner(path, reading)
    while scanner.peek():
        if scanner.take("["):
            while not scanner.take("]"):
                yield scanner.value()
                if not scanner.take(",") and scanner.peek() != "]":
                    raise scanner.invalid("expected , or ]")
        else:
            line, value = scanner.value()
            records = reading.unwrapped(str(path), value) if isinstance(value, dict) else [value]
            yield from ((line, record) for record in records)


class _Scanner:
    """Parses one value at a time, holding little more of the file than that value."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path = path
        self.reading = reading
        self.pieces = read_lines(path, reading, _BLOCK)
        self.buffer = ""
        self.position = 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        while True:
            space = _SPACE.match(self.buffer, self.position)
            assert space is not None
            self._move_to(space.end())
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.position += found
        return found

    def value(self) -> tuple[int, object]:
        """The next value, and the line on which it starts."""
        self.peek()
        line = self.line
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.position)
            except RecursionError as error:
                raise self.invalid(_reason(error)) from error
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated string") or self._near_end(error.pos)
                if cut_off and self._read_more():
                    continue
                self._move_to(error.pos)
                raise self.invalid(_reason(error)) from error
            if not (self._near_end(end) and self._read_more()):
                self._move_to(end)
                return line, value

    def invalid(self, reason: str) -> UserError:
        return UserError(f"{self.path}, line {self.line} is not valid JSON: {reason}.")

    def _near_end(self, position: int) -> bool:
        """Whether a number, a word or an escape that starts about here may go on after the buffer."""
        return position + len(r"\ud83d\ude00") >= len(self.buffer)

    def _move_to(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        """Doubles what is unparsed, so that parsing a long value again and again stays linear."""
        unparsed = self.buffer[self.position :]
        if len(unparsed) > self.reading.max_record_characters:
            fix = "If it wraps many records, save them as an array or as JSON Lines"
            raise self.reading.too_large(f"{self.path}, line {self.line}", fix)
        added, size = [], 0
        while size < max(len(unparsed), _BLOCK) and (piece := next(self.pieces, "")):
            added.append(piece)
            size += len(piece)
        if added:
            self.buffer, self.position = unparsed + "".join(added), 0
        return bool(added)
