"""Token files without an index: nanoGPT's bare array of ids, and llm.c's, which has a header."""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hydralm.common.errors import UserError
from hydralm.data.indexed import read_chunks

# llm.c's header is 256 int32s, of which the first three are magic, version and the number of tokens.
_HEADER = struct.Struct("<3i1012x")
_TYPE_OF_HEADER = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_TYPE_OF_NAME = {"uint16": "<u2", "uint32": "<u4"}
# Without separators, a file is cut into about this many passages, so that some can be held out.
_PASSAGES, _SHORTEST_PASSAGE, _LONGEST_PASSAGE = 200, 64, 16_384


class FlatFile:
    """As `IndexedFile`. It is one document until `bounds` is set to what `find_bounds` gives."""

    def __init__(self, path: Path, key: str, dtype: str | None) -> None:
        self.bin_path = path
        try:
            with path.open("rb") as file:
                head = file.read(1 << 16)
            size = path.stat().st_size
            self.dtype, self._offset = _layout(head, size, key, dtype)
            if size == self._offset:
                raise ValueError("there are no tokens")
            self.tokens = np.asarray(np.memmap(path, self.dtype, "r", self._offset))
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error
        except ValueError as error:
            raise UserError(f"{path} has no .idx, and is not a nanoGPT or llm.c file: {error}.") from error
        self.bounds = np.array([0, len(self.tokens)])

    def chunks(self) -> Iterator[np.ndarray]:
        with self.bin_path.open("rb") as file:
            yield from read_chunks(file, self.dtype, self._offset)

    def find_bounds(self, eod: int) -> np.ndarray:
        """A document ends after each `eod`. One that opens the file, as in llm.c, ends none."""
        ends, start = [], 0
        for chunk in self.chunks():
            ends.append(start + 1 + np.flatnonzero(chunk == eod))
            start += len(chunk)
        count = len(self.tokens)
        first = int(self.tokens[0] == eod and count > 1)
        bounds = np.unique(np.concatenate([[first], *ends, [count]]))
        if len(bounds) > 2:
            return bounds
        passage = min(max(count // _PASSAGES, _SHORTEST_PASSAGE), _LONGEST_PASSAGE)
        return np.append(np.arange(first, count, passage), count)


def _layout(head: bytes, size: int, key: str, named_type: str | None) -> tuple[np.dtype, int]:
    """The tokens' type, and the bytes before them."""
    magic, version, count = _HEADER.unpack_from(head.ljust(_HEADER.size, b"\0"))
    if any(magic == known for known, _ in _TYPE_OF_HEADER):
        if (magic, version) not in _TYPE_OF_HEADER:
            raise ValueError(f"its header has the unknown version {version}")
        dtype = np.dtype(_TYPE_OF_HEADER[magic, version])
        expected = _HEADER.size + count * dtype.itemsize
        if size != expected:
            raise ValueError(f"its header describes {expected:,} bytes, and it has {size:,}")
        return dtype, _HEADER.size

    dtype = np.dtype(_TYPE_OF_NAME[named_type or "uint16"])
    if head.startswith((b"PK\x03\x04", b"\x93NUMPY", b"version https://git-lfs")):
        raise ValueError("it is a zip archive, a NumPy file or a Git LFS pointer")
    if size % dtype.itemsize:
        raise ValueError(f"its {size:,} bytes are not a whole number of {dtype.name} ids")
    if named_type is None and size and size % 4 == 0:
        # Read as uint16, wider ids would have a 0, or little more, in every second place.
        low, high = np.frombuffer(head, dtype).reshape(-1, 2).max(axis=0)
        if len(head) >= 64 and high < min(low // 8, 16):
            raise ValueError(
                f"its ids seem to have 32 bits. Restore the .idx if it had one, or set {key}.dtype=uint32"
            )
    return dtype, 0
