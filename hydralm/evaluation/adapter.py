"""A hydralm model, as lm-evaluation-harness asks for one.

Texts are encoded and cut to length as the harness's transformers backend does it with an export.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from hydralm.common.console import track
from hydralm.common.errors import UserError
from hydralm.data import Tokenizer
from hydralm.evaluation.likelihood import Request, likelihoods
from hydralm.inference.decoder import Decoder
from hydralm.inference.options import MAX_TOKENS, Sampling
from hydralm.inference.text import Continuation
from hydralm.model.stack import HydraLM

PROMPTS_AT_ONCE = 32
TEXTS_AT_ONCE = 1024


class Generation(NamedTuple):
    stops: tuple[str, ...]
    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float

    @classmethod
    def of(cls, asked: dict[str, Any]) -> "Generation":
        options: dict[str, Any] = dict(normalize_gen_kwargs(asked, MAX_TOKENS))
        temperature = float(options.pop("temperature", 1.0))
        generation = cls(
            stops=tuple(filter(None, options.pop("until"))),
            max_tokens=options.pop("max_gen_toks"),
            temperature=temperature if options.pop("do_sample") else 0.0,
            top_k=options.pop("top_k", None) or None,
            top_p=options.pop("top_p", 1.0),
        )
        for name, value in options.items():
            if (name, value) not in (("num_beams", 1), ("repetition_penalty", 1)):
                raise UserError(
                    f"A task generates with {name}={value}, which hydralm's decoder lacks. "
                    "Export with --format hf, and use the harness's transformers backend."
                )
        return generation


class HarnessLM(TemplateLM):
    """The model reads at most `max_length` tokens at once. A longer context loses its start."""

    def __init__(
        self, model: HydraLM, tokenizer: Tokenizer, max_length: int, option: str = "--max-length"
    ) -> None:
        super().__init__()
        self.option = option  # how the user sets `max_length`
        # The harness takes an attribute named `tokenizer` for one of transformers'.
        self._model, self._tokenizer, self.max_length = model, tokenizer, max_length
        self.truncated = 0  # how many requests lost the start of their context
        self._encoded: dict[str, np.ndarray] = {}

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eod

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        start = [] if add_special_tokens is False else [self._tokenizer.eod]
        known = self._encoded.get(string)
        return start + (self._tokenizer.encode(string) if known is None else known.tolist())

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        """The harness encodes one text at a time, which takes longer than scoring them on a GPU does."""
        pairs = (request.args for request in requests)
        texts = list({text for context, answer in pairs for text in (context.rstrip(), context + answer)})
        for first in range(0, len(texts), TEXTS_AT_ONCE):
            batch = texts[first : first + TEXTS_AT_ONCE]
            self._encoded.update(zip(batch, self._tokenizer.encode_batch(batch), strict=True))
        results = super().loglikelihood(requests, disable_tqdm=True)
        self._encoded.clear()
        return results

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        fitted = []
        for (_text, answer), context, continuation in requests:
            if not continuation:
                raise UserError(
                    f"A task's answer {answer!r} adds no token to its context, so it has no score."
                )
            room = self._room(len(continuation) - 1, f"A task's answer has {len(continuation)} tokens")
            fitted.append(Request(self._last(context, room), continuation))
        return [(score, greedy) for score, greedy in likelihoods(self._model, fitted)]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        owners, windows = [], []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(
                tokens, self.eot_token_id, self.max_length, context_len=1
            ):
                owners.append(index)
                windows.append(Request(*make_disjoint_window(window)))
        totals = [0.0] * len(requests)
        for index, result in zip(owners, likelihoods(self._model, windows), strict=True):
            totals[index] += result.log_probability
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        groups: dict[Generation, list[tuple[list[int], int]]] = defaultdict(list)
        for index, request in enumerate(requests):
            generation = Generation.of(request.args[1])
            room = self._room(generation.max_tokens, f"A task generates up to {generation.max_tokens} tokens")
            groups[generation].append((self._last(self.tok_encode(request.args[0]), room), index))

        texts: dict[int, str] = {}
        with track("generating", len(requests)) as advance:
            for generation, group in groups.items():
                group.sort(key=lambda member: -len(member[0]))
                for first in range(0, len(group), PROMPTS_AT_ONCE):
                    prompts, indices = zip(*group[first : first + PROMPTS_AT_ONCE], strict=True)
                    texts.update(zip(indices, self._complete(prompts, generation), strict=True))
                    advance(len(prompts))
        return [texts[index] for index in range(len(requests))]

    def _complete(self, prompts: Sequence[list[int]], generation: Generation) -> list[str]:
        # The harness seeds `random`.
        sampling = Sampling(
            generation.temperature, generation.top_k, generation.top_p, random.getrandbits(32)
        )
        decoder = Decoder(self._model, prompts, generation.max_tokens, sampling)
        rows, texts = (
            [Continuation(self._tokenizer, [], stops=generation.stops) for _ in prompts],
            [""] * len(prompts),
        )
        while not all(row.ended for row in rows):
            for index, (row, token) in enumerate(zip(rows, decoder.step(), strict=True)):
                texts[index] += row.add(token, last=decoder.steps_done == generation.max_tokens)
        return texts

    def _room(self, taken: int, reason: str) -> int:
        if taken >= self.max_length:
            raise UserError(f"{reason}, and leaves no context within {self.max_length}. Raise {self.option}.")
        return self.max_length - taken

    def _last(self, context: list[int], room: int) -> list[int]:
        self.truncated += len(context) > room
        return context[-room:]
