"""Which documents are held out.

Each document has a pseudo-random 64-bit key, and the lowest keys are held out. The key of a text
is its hash, so the split depends on neither seed, tokenizer nor order, and copies stay together.
"""

import hashlib

import numpy as np

KEY_TYPE = np.dtype("<u8")
# Holding out more documents for validation's sake stops at this share of a source.
LARGEST_RAISED_FRACTION = 0.1


def text_key(text: str) -> int:
    return bytes_key(text.encode())


def bytes_key(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def position_keys(count: int) -> np.ndarray:
    """Keys for documents that come without text: multiples of the golden ratio spread evenly."""
    return np.arange(1, count + 1, dtype=KEY_TYPE) * np.uint64(0x9E3779B97F4A7C15)


def last_held_out_key(lowest: int, highest: int, fraction: float) -> int:
    """Holds out about `fraction` of the keys in a range, and leaves neither side empty by chance."""
    if fraction == 1:
        return highest
    return min(max(int(fraction * 2**64), lowest), max(highest - 1, 0))


def raised_fraction(fraction: float, wanted: int, documents: int) -> float:
    """The fraction at which about `wanted` of the `documents` are held out, if `fraction` gives fewer."""
    return max(fraction, min(wanted / documents, LARGEST_RAISED_FRACTION))


def held_out(keys: np.ndarray, fraction: float) -> np.ndarray:
    return keys <= np.uint64(last_held_out_key(int(keys.min()), int(keys.max()), fraction))
