"""A conversation with a model, which reads each turn only once."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hydralm.data import Tokenizer
from hydralm.data.chat_format import ChatFormat
from hydralm.inference.decoder import CACHE_MULTIPLE, Decoder
from hydralm.inference.options import MAX_TOKENS, Sampling, check_max_tokens
from hydralm.inference.prompts import require_utf8
from hydralm.inference.text import DEFAULT_SAMPLING, Continuation
from hydralm.model.stack import HydraLM


class Chat:
    """`messages` is the conversation so far. If you edit it, the next turn reads it again from its start."""

    def __init__(self, model: HydraLM, tokenizer: Tokenizer, system: str | None = None) -> None:
        self.messages = [] if system is None else [{"role": "system", "content": system}]
        self.tokens: list[int] = []  # all that the model has read and written
        self._model, self._tokenizer, self._format = model, tokenizer, ChatFormat(tokenizer)
        self._text = ""  # that `tokens` stand for, as the template writes it
        self._state: list[Any] = []
        self._room = self._read = 0  # the tokens that the state has room for, and that it holds

    def reply(self, text: str, *, max_tokens: int = MAX_TOKENS, sampling: Sampling = DEFAULT_SAMPLING) -> str:
        return "".join(self.stream(text, max_tokens=max_tokens, sampling=sampling))

    def stream(
        self, text: str, *, max_tokens: int = MAX_TOKENS, sampling: Sampling = DEFAULT_SAMPLING
    ) -> Iterator[str]:
        """The answer as it is written. A turn that is not read to its end is forgotten."""
        check_max_tokens(max_tokens)
        messages = [*self.messages, {"role": "user", "content": text}]
        for message in messages:
            require_utf8(message["content"])
        prompt = self._format.prompt(messages)
        opening = prompt.removesuffix(" ")  # in training, that space was part of the answer's first token
        if self._text and opening.startswith(self._text):
            tokens, read = self.tokens + self._format.encode(opening[len(self._text) :]), self._read
        else:
            tokens, read = self._format.encode(opening), 0
        # Only a mixer could enlarge its own state, so one that is outgrown is filled again.
        if not read or len(tokens) + max_tokens > self._room:
            room = 2 * (len(tokens) + max_tokens)
            self._room, read = room + -room % CACHE_MULTIPLE, 0
            self._state = self._model.new_state(1, self._room)
        if sampling.seed is not None:
            sampling = replace(sampling, seed=sampling.seed + len(self.messages))

        self._read = 0  # until the answer is complete, the state is ahead of the conversation
        decoder = Decoder(self._model, [tokens[read:]], max_tokens, sampling, state=self._state)
        row, answer = Continuation(self._tokenizer, tokens), ""
        while not row.ended:
            (token,) = decoder.step()
            stopped = token in self._format.stop_tokens
            tokens += [] if stopped else [token]
            gained = row.add(token, last=stopped or decoder.steps_done == max_tokens)
            if gained := gained if answer else gained.removeprefix(prompt[len(opening) :]):
                answer += gained
                yield gained
        # The last token that was drawn has not been read. If it is a stop token, the template writes it.
        self.tokens, self._read = tokens, len(tokens) - (not stopped)
        self._text = prompt + self._format.escaped(answer)
        self.messages = [*messages, {"role": "assistant", "content": answer}]
