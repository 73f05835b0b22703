"""How many bytes of text the tokens stand for: the divisor of bits per byte.

A document's key is the hash of its text. If its tokens spell something with the same hash, they spell
that text, and the cache need keep neither the text nor its length.
"""

import numpy as np

from hydralm.common.console import console
from hydralm.data.split import bytes_key
from hydralm.data.store import TokenStore
from hydralm.data.tokenizer import Tokenizer


def added_spaces(store: TokenStore, documents: np.ndarray, tokenizer: Tokenizer) -> np.ndarray | None:
    """For each document, 1 if its tokens spell a space before its text, else 0. None if any loses text."""
    if not tokenizer.token_bytes.any():
        return None
    spaces = np.zeros(len(documents), np.int64)
    for position, index in enumerate(documents):
        spelled = tokenizer.spell(store.document(index).tolist())
        may_have_space = tokenizer.adds_space and spelled.startswith(b" ")
        if index >= store.hashed_documents:
            kept, spaces[position] = tokenizer.keeps_text, may_have_space
        elif may_have_space and bytes_key(spelled[1:]) == int(store.keys[index]):
            kept, spaces[position] = True, 1
        else:
            kept = bytes_key(spelled) == int(store.keys[index])
        if not kept:
            console.print(f"There are no bits per byte, because the tokenizer loses text of {store.name}.")
            return None
    return spaces
