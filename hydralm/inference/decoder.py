"""Decoding a batch: the prompts in chunks, and then one recurrent step a token."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hydralm.common.cuda_graphs import Captured
from hydralm.common.errors import UserError
from hydralm.common.torch_internals import any_number_of_graphs
from hydralm.inference.sampling import NO_TOKEN, Sampling, choose_tokens
from hydralm.model.stack import HydraLM
from hydralm.model.streams import Streams
from hydralm.model.sublayer import run_sublayer

CHUNK = 1024  # tokens of a row in one forward pass, which bounds the memory that a long prompt takes
CACHE_MULTIPLE = 256  # attention compiles once for each size of its cache


class Decoder:
    """Continues each prompt by up to `max_tokens`. Row i's tokens depend on no other row.

    On a GPU each step after the first replays one CUDA graph, which holds the sampler too.
    `compile` fuses the step's small operations, with one compilation for each kind of layer.
    """

    def __init__(
        self,
        model: HydraLM,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        sampling: Sampling,
        *,
        compile: bool = False,
        state: list[Any] | None = None,  # an earlier decoder's to go on from, for prompts of one length
    ) -> None:
        self.model = model
        self.prompts = prompts
        self.sampling = sampling
        self.max_tokens = max_tokens
        self.steps_done = 0
        slots = max(map(len, prompts)) + max_tokens
        self._state = state or model.new_state(len(prompts), slots + -slots % CACHE_MULTIPLE)
        self._draws = _draws(sampling.seed, len(prompts), max_tokens).to(model.device)
        self._position = torch.zeros(1, dtype=torch.int64, device=model.device)
        self._tokens = self._position.new_zeros(len(prompts), 1)
        self._compile = compile
        self._graph: Captured[None] | None = None
        self.logits = torch.empty(
            len(prompts), model.config.vocab_size, dtype=model.dtype, device=model.device
        )

    def step(self) -> list[int]:
        """Each row's next token. `logits` then holds what they were drawn from."""
        if self.steps_done == self.max_tokens:
            raise IndexError(f"this decoder has room for {self.max_tokens} tokens")
        if self._graph is not None:
            self._graph.replay()
        else:
            with self._running_python():
                if self.steps_done == 0:
                    self._prefill()
                elif self._tokens.is_cuda:
                    self._graph = Captured(self._advance)
                else:
                    self._advance()
        self.steps_done += 1
        tokens = self._tokens.view(-1).tolist()
        if NO_TOKEN in tokens:
            raise UserError("The model's logits are not finite. Its training has probably diverged.")
        return tokens

    @contextmanager
    def _running_python(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.cuda.device_of(self._tokens))
            if self._compile:
                # One function serves every kind of layer, batch size and cache size.
                stack.enter_context(any_number_of_graphs())
            else:
                # The layers of a model in training are compiled, and each new shape would compile them again.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def _prefill(self) -> None:
        """Rows are padded on the left. The padding is a document of its own, so nothing of it is seen."""
        length = max(map(len, self.prompts))
        starts = [length - len(prompt) for prompt in self.prompts]
        rows = [[0] * start + list(prompt) for start, prompt in zip(starts, self.prompts, strict=True)]
        tokens = torch.tensor(rows, device=self.model.device)
        doc_ids = (torch.arange(length) >= torch.tensor(starts)[:, None]).to(tokens.device, torch.int32)
        for chunk in chunks(length, avoiding=starts):
            trunk = self.model.trunk(tokens[:, chunk], doc_ids[:, chunk].contiguous(), self._state)
        self._choose(self.model.head(trunk.streams[:, -1:].contiguous(), None, trunk.table))

    def _advance(self) -> None:
        run, head = _compiled_steps() if self._compile else (run_sublayer, _run_head)
        trunk = self.model.walk(self._tokens, None, self._state, run=run)
        self._choose(head(self.model.head, trunk.streams, trunk.table))

    def _choose(self, logits: Tensor) -> None:
        self.logits.copy_(logits[:, 0])
        draws = self._draws.index_select(0, self._position)[0]
        self._tokens.copy_(choose_tokens(self.logits, draws, self.sampling)[:, None])
        self._position += 1


def chunks(length: int, avoiding: Collection[int] = ()) -> Iterator[slice]:
    """Cut a row into chunks, but never where a document starts: a plugin's state may not notice that."""
    start = 0
    while start < length:
        end = start + CHUNK
        while end in avoiding:
            end += 1
        yield slice(start, end)
        start = end


def _draws(seed: int | None, rows: int, steps: int) -> Tensor:
    """[steps, rows]. Each row has a sequence of its own, the same on every device."""
    seeds = np.random.SeedSequence(seed).spawn(rows)
    return torch.from_numpy(np.stack([np.random.default_rng(row).random(steps) for row in seeds], axis=1))


def _run_head(head: nn.Module, streams: Streams, table: Tensor | None) -> Tensor:
    return head(streams, None, table)


@functools.cache
def _compiled_steps() -> tuple[Callable[..., Any], Callable[..., Tensor]]:
    compiled = functools.partial(torch.compile, fullgraph=True, dynamic=False)
    return compiled(run_sublayer), compiled(_run_head)
