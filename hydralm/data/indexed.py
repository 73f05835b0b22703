"""Megatron's indexed token format: a .bin of tokens, and an .idx that says where documents lie.

Megatron's own builder keeps Python objects for every document, and its reader takes seconds to
import and checks its input with assertions. The tests hold these two against both.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from hydralm.common.errors import UserError

# Magic, version, the code of the tokens' type, the number of sequences, the number of documents + 1.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_TYPE_OF_CODE = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CODE_OF_TYPE = {np.dtype(name): code for code, name in _TYPE_OF_CODE.items()}
_CHUNK = 1 << 18


def token_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<i4")


class IndexedFile:
    """Document i is `tokens[bounds[i] : bounds[i + 1]]`. The tokens stay on disk."""

    def __init__(self, prefix: Path) -> None:
        self.bin_path, self.idx_path = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
        try:
            self.dtype, self.bounds = _read_index(self.idx_path)
            size = self.bin_path.stat().st_size
            expected = int(self.bounds[-1]) * self.dtype.itemsize
            if size != expected:
                raise ValueError(f"the index describes {expected:,} bytes, and the .bin has {size:,}")
            self.tokens = np.asarray(np.memmap(self.bin_path, self.dtype, "r"))
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
        except ValueError as error:
            raise UserError(f"{prefix}.bin and .idx are not usable Megatron token files: {error}.") from error

    def chunks(self) -> Iterator[np.ndarray]:
        """All the tokens, read so that they do not stay in memory as mapped pages would."""
        with self.bin_path.open("rb") as file:
            yield from read_chunks(file, self.dtype)


def _read_index(path: Path) -> tuple[np.dtype, np.ndarray]:
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise ValueError("the index does not start with MMIDIDX")
        _, version, code, sequences, documents = _HEADER.unpack(header)
        if version != 1:
            raise ValueError(f"the index has version {version}, not 1")
        if code not in _TYPE_OF_CODE:
            raise ValueError("the tokens are not integers")
        if path.stat().st_size < _HEADER.size + 12 * sequences + 8 * documents:
            raise ValueError("the index is cut short")
        dtype = np.dtype(_TYPE_OF_CODE[code])
        lengths = np.fromfile(file, "<i4", sequences)
        starts = np.zeros(sequences + 1, np.int64)
        np.cumsum(lengths, out=starts[1:])
        if starts[-1] == 0:
            raise ValueError("there are no tokens")
        if lengths.min() < 0 or (np.fromfile(file, "<i8", sequences) // dtype.itemsize != starts[:-1]).any():
            raise ValueError("the sequences do not follow one another")
        first_sequences = np.fromfile(file, "<i8", documents)
    in_order = documents > 1 and (first_sequences[1:] >= first_sequences[:-1]).all()
    if not in_order or first_sequences[0] != 0 or first_sequences[-1] != sequences:
        raise ValueError("the documents do not cover the sequences")
    bounds = starts[first_sequences]
    return dtype, bounds[np.append(True, bounds[1:] > bounds[:-1])]  # without empty documents


def write_index(path: Path, lengths: BinaryIO, dtype: np.dtype) -> None:
    """Write the .idx for one sequence per document, from a file of their int32 lengths."""
    count = lengths.seek(0, 2) // 4
    with path.open("wb") as index:
        index.write(_HEADER.pack(_MAGIC, 1, _CODE_OF_TYPE[dtype], count, count + 1))
        for chunk in read_chunks(lengths, np.dtype("<i4")):
            index.write(chunk.tobytes())
        tokens_before = 0
        for chunk in read_chunks(lengths, np.dtype("<i4")):
            ends = tokens_before + np.cumsum(chunk, dtype="<i8")
            index.write(((ends - chunk) * dtype.itemsize).tobytes())
            tokens_before = int(ends[-1])
        for start in range(0, count + 1, _CHUNK):
            index.write(np.arange(start, min(start + _CHUNK, count + 1), dtype="<i8").tobytes())


def read_chunks(file: BinaryIO, dtype: np.dtype, offset: int = 0) -> Iterator[np.ndarray]:
    file.seek(offset)
    while block := file.read(_CHUNK * dtype.itemsize):
        yield np.frombuffer(block, dtype)
