"""From a file's bytes to its lines: decompression and decoding."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, cast

from hydralm.common.errors import UserError
from hydralm.data.readers.reading import Reading

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".zip")

# UTF-32 first: its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Control characters other than those of white space, and of a terminal's output: backspace and escape.
_NOT_IN_TEXT = re.compile(r"[\x01-\x07\x0b\x0e-\x1a\x1c-\x1f]")
_BLOCK = 1 << 16


class _Metered(io.FileIO):
    """Reports its bytes as they are read."""

    reading: Reading | None = None

    def readinto(self, buffer: Any) -> int | None:
        count = super().readinto(buffer)
        if self.reading is not None and count:
            self.reading.advance(count)
        return count


@contextmanager
def open_bytes(path: Path, reading: Reading | None = None) -> Iterator[IO[bytes]]:
    """The decompressed bytes. A file's first bytes say how it is compressed, whatever its name."""
    with ExitStack() as stack:
        raw = _Metered(path)
        raw.reading = reading
        file = stack.enter_context(io.BufferedReader(raw, _BLOCK))
        magic = file.peek(10)
        stream: Any = file
        if magic.startswith(b"\x1f\x8b"):
            stream = gzip.GzipFile(fileobj=file)
        elif magic.startswith(b"BZh") and magic[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
            stream = bz2.BZ2File(file)
        elif magic.startswith(b"\xfd7zXZ\0"):
            stream = lzma.LZMAFile(file)  # noqa: SIM115 (entered below)
        elif magic.startswith(b"\x28\xb5\x2f\xfd"):
            import pyarrow

            stream = io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))
        elif magic.startswith(b"PK\x03\x04"):
            archive = stack.enter_context(zipfile.ZipFile(file))
            stream = archive.open(_only_member(path, archive))
        yield cast(IO[bytes], stack.enter_context(stream))


def inner_name(path: Path) -> str:
    """The name that says a file's format: in a zip archive, that of the file inside."""
    if path.suffix.lower() != ".zip":
        return path.name
    with zipfile.ZipFile(path) as archive:
        return _only_member(path, archive).filename


def _only_member(path: Path, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    members = [m for m in archive.infolist() if not m.is_dir() and not m.filename.startswith("__MACOSX/")]
    if "[Content_Types].xml" in archive.namelist():
        raise UserError(f"{path} is an Office document. Save it as CSV or plain text.")
    if len(members) != 1 or members[0].flag_bits & 1:
        raise UserError(f"{path} holds several files or has a password. Unpack it, and name the folder.")
    return members[0]


def read_lines(path: Path, reading: Reading, longest: int) -> Iterator[str]:
    """Lines that end in LF whatever the file has. Those over `longest` characters come in pieces."""
    encoding = _encoding_of(path, reading.config.encoding)
    line = 1
    with open_bytes(path, reading) as stream, io.TextIOWrapper(stream, encoding) as text:
        try:
            while piece := text.readline(longest):
                if "\0" in piece:
                    raise UserError(
                        f"{path}, line {line} has NUL bytes, so the file is binary or damaged. If it is "
                        f"UTF-16 text, set {reading.key}.encoding=utf-16-le (or utf-16-be)."
                    )
                yield piece
                line += piece.endswith("\n")
        except UnicodeDecodeError as error:
            # The error holds a block that begins within the current line.
            line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
            raise UserError(
                f"{path}, line {line} is not valid {encoding.removesuffix('-sig').upper()} (byte "
                f"0x{error.object[error.start]:02X}). Save the file as UTF-8, or name its encoding: "
                f"{reading.key}.encoding=cp1252 is Western European Windows."
            ) from error


def whole_lines(path: Path, reading: Reading) -> Iterator[str]:
    longest = reading.max_record_characters
    for number, line in enumerate(read_lines(path, reading, longest), 1):
        if len(line) == longest:
            raise reading.too_large(f"{path}, line {number}")
        yield line


def _encoding_of(path: Path, named: str | None) -> str:
    """Unicode is recognised. Code pages cannot be told apart with certainty, so they must be named."""
    with open_bytes(path) as stream:
        head = stream.read(4096)
    if head[257:263] in (b"ustar\0", b"ustar "):
        raise UserError(f"{path} is a tar archive. Unpack it, and name the folder.")
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Fetch that with `git lfs pull`.")
    encoding = _marked_encoding(head)
    if encoding is None:
        if ".bin" in map(str.lower, path.suffixes) and b"\0" in head:
            raise _binary(path)
        encoding = _unmarked_utf16(head)
    if encoding is None:
        encoding = "utf-8" if named is None or _is_utf8_beyond_ascii(path) else named
    text = head.decode(encoding, "replace")
    # An array of token ids decodes as UTF-16, and anything decodes as Latin-1.
    if len(_NOT_IN_TEXT.findall(text)) > max(4, len(text) // (100 if encoding.startswith("utf-16-") else 20)):
        raise _binary(path)
    return encoding


def _binary(path: Path) -> UserError:
    return UserError(f"{path} is a binary file, not text. If it holds token ids, use data=indexed.")


def _marked_encoding(head: bytes) -> str | None:
    return next((encoding for mark, encoding in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)


def _unmarked_utf16(head: bytes) -> str | None:
    """In UTF-16, spaces, line ends and Latin letters all have their zero byte on the same side."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(4 * min(even, odd), len(head) // 25):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _is_utf8_beyond_ascii(path: Path) -> bool:
    """Text in another encoding is next to never valid UTF-8 too, so a folder may mix the two."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    beyond_ascii = False
    with open_bytes(path) as stream:
        try:
            while block := stream.read(_BLOCK):
                beyond_ascii |= not decoder.decode(block).isascii()
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return False
    return beyond_ascii
