"""From a prompt to tokens, with token healing.

A prompt can end inside what training saw as one token: "the " ends in a lone space, where training saw
" cat". So the last token is taken off, and the model must choose one that starts with the same text.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hydralm.common.errors import UserError
from hydralm.data import Tokenizer

UNFINISHED_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Prompt(NamedTuple):
    ids: list[int]
    tail: bytes = b""  # the end of the prompt that `ids` leave out
    tail_characters: int = 0  # its length once decoded, which may drop a document's first space
    first_tokens: Sequence[int] = ()  # those that start with `tail`


def require_utf8(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"The prompt {text!a} is not valid UTF-8. Convert it first.") from None


def encode_prompt(tokenizer: Tokenizer, text: str) -> Prompt:
    require_utf8(text)
    # In training, every document begins with the end of the one before.
    ids = [tokenizer.eod, *(tokenizer.encode(text) if text else [])]
    if not tokenizer.spellings[ids[-1]]:
        return Prompt(ids)

    kept, tail = ids[:-1], tokenizer.spellings[ids[-1]]
    characters = len(tokenizer.decode(ids))
    if text[-1].isspace():
        # A run of white space is divided differently once a word follows it.
        *before_word, word = tokenizer.eod, *tokenizer.encode(text + "a")
        if tokenizer.spell([*before_word, word]) == tokenizer.spell(ids) + b"a":
            if len(tokenizer.spellings[word]) > 1:
                kept, tail = before_word, tokenizer.spellings[word][:-1]
            else:
                ids, kept, tail = before_word, before_word[:-1], tokenizer.spellings[before_word[-1]]

    first_tokens = [token for token, spelling in enumerate(tokenizer.spellings) if spelling.startswith(tail)]
    if first_tokens == ids[-1:] or UNFINISHED_CHARACTER in tail.decode(errors="replace"):
        return Prompt(ids)
    return Prompt(kept, tail, characters - len(tokenizer.decode(kept)), first_tokens)
