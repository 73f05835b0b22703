"""From prompts to text."""

from collections.abc import Iterator, Sequence
from typing import overload

from hydralm.data import Tokenizer
from hydralm.errors import UserError
from hydralm.inference.decoder import Decoder
from hydralm.inference.sampling import MAX_TOKENS, Sampling
from hydralm.model.settings import require_positive
from hydralm.model.stack import HydraLM

DEFAULT_SAMPLING = Sampling()
UNFINISHED_CHARACTER = "\N{REPLACEMENT CHARACTER}"


@overload
def generate(
    model: HydraLM,
    tokenizer: Tokenizer,
    prompts: str,
    *,
    max_tokens: int = ...,
    sampling: Sampling = ...,
    compile: bool = ...,
) -> str: ...


@overload
def generate(
    model: HydraLM,
    tokenizer: Tokenizer,
    prompts: list[str],
    *,
    max_tokens: int = ...,
    sampling: Sampling = ...,
    compile: bool = ...,
) -> list[str]: ...


def generate(
    model: HydraLM,
    tokenizer: Tokenizer,
    prompts: str | list[str],
    *,
    max_tokens: int = MAX_TOKENS,
    sampling: Sampling = DEFAULT_SAMPLING,
    compile: bool = False,
) -> str | list[str]:
    """The text that follows a prompt, or each of a list of prompts, until its document ends."""
    batch = [prompts] if isinstance(prompts, str) else prompts
    steps = stream(model, tokenizer, batch, max_tokens=max_tokens, sampling=sampling, compile=compile)
    texts = ["".join(parts) for parts in zip(*steps, strict=True)]
    return texts[0] if isinstance(prompts, str) else texts


def stream(
    model: HydraLM,
    tokenizer: Tokenizer,
    prompts: list[str],
    *,
    max_tokens: int = MAX_TOKENS,
    sampling: Sampling = DEFAULT_SAMPLING,
    compile: bool = False,
) -> Iterator[list[str]]:
    """As `generate`, a token at a time: the text that each prompt has gained, which may be empty."""
    if isinstance(prompts, str):
        raise TypeError("stream takes a list of prompts: pass [prompt]")
    require_positive("max_tokens", max_tokens)
    if not prompts:
        return iter(())
    ids = [_encode(tokenizer, prompt) for prompt in prompts]
    decoder = Decoder(model, ids, max_tokens, sampling, compile=compile)
    return _texts(decoder, [Continuation(tokenizer, prompt) for prompt in ids])


def closing_sample(model: HydraLM, tokenizer: Tokenizer) -> str:
    """A few words from a model that is in training. It compiles nothing, and changes no weight."""
    return generate(model, tokenizer, "", max_tokens=48, sampling=Sampling(0.8, top_k=50, seed=0))


def _encode(tokenizer: Tokenizer, prompt: str) -> list[int]:
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise UserError(f"The prompt {prompt!a} is not valid UTF-8. Convert it first.") from None
    # In training, every document begins with the end of the one before.
    return [tokenizer.eod, *(tokenizer.encode(prompt) if prompt else [])]


def _texts(decoder: Decoder, rows: list["Continuation"]) -> Iterator[list[str]]:
    while not all(row.ended for row in rows):
        tokens = decoder.step()
        last = decoder.steps_done == decoder.max_tokens
        yield [row.add(token, last) for row, token in zip(rows, tokens, strict=True)]


class Continuation:
    """Turns one row's tokens into text as they come.

    A token cannot be decoded alone: it may be part of a character, and some tokenizers space it
    according to what came before. So the tokens that gave the last text are decoded with it.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self.ended = False
        self._tokenizer = tokenizer
        self._context = list(prompt)
        self._waiting: list[int] = []

    def add(self, token: int, last: bool = False) -> str:
        if self.ended:
            return ""
        self.ended = last or token == self._tokenizer.eod
        self._waiting.append(token)
        before = self._tokenizer.decode(self._context)
        text = self._tokenizer.decode(self._context + self._waiting)[len(before) :]
        if not self.ended and (not text or text.endswith(UNFINISHED_CHARACTER)):
            return ""
        self._context, self._waiting = self._waiting, []
        return text
