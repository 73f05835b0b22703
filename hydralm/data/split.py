"""Which documents are held out.

Each document has a pseudo-random 64-bit key, and the lowest keys are held out. The key of a text
is its hash, so the split depends on neither seed, tokenizer nor order, and copies stay together.
"""

import hashlib

import numpy as np

KEY_TYPE = np.dtype("<u8")


def text_key(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def position_keys(count: int) -> np.ndarray:
    """Keys for documents that come without text: multiples of the golden ratio spread evenly."""
    return np.arange(1, count + 1, dtype=KEY_TYPE) * np.uint64(0x9E3779B97F4A7C15)


def highest_held_out_key(fraction: float) -> int:
    return min(int(fraction * 2**64), 2**64 - 1)


def held_out(keys: np.ndarray, fraction: float) -> np.ndarray:
    """A mask of about `fraction` of the documents, which leaves neither side empty by chance."""
    lowest, highest = int(keys.min()), int(keys.max())
    limit = max(highest_held_out_key(fraction), lowest)
    if fraction < 1:
        limit = min(limit, max(highest - 1, 0))
    return keys <= np.uint64(limit)
