"""From prompts to text."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import overload

import torch

from hydralm.common.settings import require
from hydralm.data import Tokenizer
from hydralm.inference.decoder import Decoder
from hydralm.inference.options import MAX_TOKENS, Sampling, check_max_tokens
from hydralm.inference.prompts import UNFINISHED_CHARACTER, Prompt, encode_prompt
from hydralm.inference.sampling import ConstrainedSampling
from hydralm.model.stack import HydraLM

DEFAULT_SAMPLING = Sampling()


@overload
def generate(
    model: HydraLM,
    tokenizer: Tokenizer,
    prompts: str,
    *,
    max_tokens: int = ...,
    sampling: Sampling = ...,
    stop: str | Sequence[str] = ...,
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
    stop: str | Sequence[str] = ...,
    compile: bool = ...,
) -> list[str]: ...


def generate(
    model: HydraLM,
    tokenizer: Tokenizer,
    prompts: str | list[str],
    *,
    max_tokens: int = MAX_TOKENS,
    sampling: Sampling = DEFAULT_SAMPLING,
    stop: str | Sequence[str] = (),
    compile: bool = False,
) -> str | list[str]:
    """The text that follows a prompt, or each of a list of prompts, until its document ends.

    A text also ends just before the first `stop` string in it.
    """
    batch = [prompts] if isinstance(prompts, str) else prompts
    steps = stream(
        model, tokenizer, batch, max_tokens=max_tokens, sampling=sampling, stop=stop, compile=compile
    )
    texts = ["".join(parts) for parts in zip(*steps, strict=True)]
    return texts[0] if isinstance(prompts, str) else texts


def stream(
    model: HydraLM,
    tokenizer: Tokenizer,
    prompts: list[str],
    *,
    max_tokens: int = MAX_TOKENS,
    sampling: Sampling = DEFAULT_SAMPLING,
    stop: str | Sequence[str] = (),
    compile: bool = False,
) -> Iterator[list[str]]:
    """As `generate`, a token at a time: the text that each prompt has gained, which may be empty."""
    if isinstance(prompts, str):
        raise TypeError("stream takes a list of prompts: pass [prompt]")
    check_max_tokens(max_tokens)
    stops = [stop] if isinstance(stop, str) else list(stop)
    require(all(stops), "stop", "''", "would end every text at once")
    if not prompts:
        return iter(())
    encoded = [encode_prompt(tokenizer, prompt) for prompt in prompts]
    sampling = _constrained(sampling, encoded, model)
    steps = max_tokens + any(prompt.tail for prompt in encoded)
    decoder = Decoder(model, [prompt.ids for prompt in encoded], steps, sampling, compile=compile)
    return _texts(decoder, sampling, tokenizer, encoded, max_tokens, stops)


def closing_sample(model: HydraLM, tokenizer: Tokenizer) -> str:
    """A few words from a model that is in training. It compiles nothing, and changes no weight."""
    return generate(model, tokenizer, "", max_tokens=48, sampling=Sampling(0.8, top_k=50, seed=0))


def _constrained(sampling: Sampling, prompts: list[Prompt], model: HydraLM) -> Sampling:
    """Bans the first tokens that would contradict the end of a prompt."""
    if not any(prompt.tail for prompt in prompts):
        return sampling
    banned = torch.zeros(len(prompts), model.config.vocab_size, dtype=torch.bool)
    for row, prompt in zip(banned, prompts, strict=True):
        if prompt.tail:
            row.fill_(True)[list(prompt.first_tokens)] = False
    return ConstrainedSampling(**asdict(sampling), banned=banned.to(model.device))


def _texts(
    decoder: Decoder,
    sampling: Sampling,
    tokenizer: Tokenizer,
    prompts: list[Prompt],
    max_tokens: int,
    stops: list[str],
) -> Iterator[list[str]]:
    rows = [Continuation(tokenizer, prompt.ids, prompt.tail_characters, stops) for prompt in prompts]
    tokens = decoder.step()
    if isinstance(sampling, ConstrainedSampling):
        sampling.banned.zero_()
    # A first token that only restores the end of the prompt is not a new one.
    limits = [
        max_tokens + (bool(prompt.tail) and tokenizer.spellings[token] == prompt.tail)
        for prompt, token in zip(prompts, tokens, strict=True)
    ]
    for count in itertools.count(1):
        texts = [
            row.add(token, count == limit) for row, token, limit in zip(rows, tokens, limits, strict=True)
        ]
        if count > 1 or min(limits) == max_tokens:
            yield texts
        if all(row.ended for row in rows):
            return
        tokens = decoder.step()


class Continuation:
    """Turns one row's tokens into text as they come.

    A token cannot be decoded alone: it may be part of a character, and some tokenizers space it
    according to what came before. So the tokens that gave the last text are decoded with it.
    The first `repeated` characters are the end of the prompt, and are left out. Text that may be the
    start of one of `stops` is held back.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], repeated: int = 0, stops: Sequence[str] = ()
    ) -> None:
        self.ended = False
        self._stops, self._held = stops, ""
        self._repeated = repeated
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
        text, self._repeated = text[self._repeated :], 0
        return self._before_stops(self._held + text)

    def _before_stops(self, text: str) -> str:
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.ended = True
            return text[: min(found)]
        unsure = (n for n in range(len(text)) if any(stop.startswith(text[n:]) for stop in self._stops))
        sure = len(text) if self.ended else next(unsure, len(text))
        self._held = text[sure:]
        return text[:sure]
