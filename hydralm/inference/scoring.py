"""A trained model's loss on held-out text: in all, and by the position in the document."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hydralm.common.console import track
from hydralm.data import IGNORE_INDEX, ValidationSamples
from hydralm.inference.decoder import pieces
from hydralm.model.stack import HydraLM

REACH = 8  # positions are scored out to this many training lengths
SORTED_TOGETHER = 256  # documents; sorting them by length saves padding
TOKENS_PER_PASS = {"cpu": 1024, "cuda": 8192}


class Scores(NamedTuple):
    tokens: int
    loss: float  # in nats
    perplexity: float
    bits_per_byte: float | None  # None if the tokenizer cannot say how many bytes its tokens stand for


class Span(NamedTuple):
    """The tokens from position `first` to `last` of their documents, counted from 1."""

    first: int
    last: int
    tokens: int
    loss: float | None  # None if no document is that long


def score(model: HydraLM, samples: ValidationSamples) -> Scores:
    """Documents are packed into rows of the training length, as they are for validation."""
    rows = max(1, TOKENS_PER_PASS[model.device.type] // samples.seq_len)
    nats, tokens, target_bytes = 0.0, 0, 0
    with track("scoring", len(samples)) as advance:
        for first in range(0, len(samples), rows):
            batch = samples.batch(range(first, min(first + rows, len(samples))))
            nats += _token_losses(model, batch.tokens, batch.targets, batch.doc_ids).sum().item()
            tokens += int((batch.targets != IGNORE_INDEX).sum())
            target_bytes += batch.target_bytes
            advance(len(batch.tokens))
    perplexity = torch.tensor(nats / tokens, dtype=torch.float64).exp().item()  # overflows to inf
    return Scores(
        tokens, nats / tokens, perplexity, nats / math.log(2) / target_bytes if target_bytes else None
    )


def loss_by_position(model: HydraLM, samples: ValidationSamples, eod: int) -> list[Span]:
    """Each document is read from its start in one row, however far that goes past the training length."""
    reach = REACH * samples.seq_len
    rows = max(1, TOKENS_PER_PASS[model.device.type] // next(pieces(reach)).stop)
    nats, counts = torch.zeros(2, reach, dtype=torch.float64)
    documents = _documents(samples, eod, reach)
    while pool := sorted(itertools.islice(documents, SORTED_TOGETHER), key=len):
        for first in range(0, len(pool), rows):
            targets = pad_sequence(pool[first : first + rows], batch_first=True, padding_value=IGNORE_INDEX)
            tokens = F.pad(targets[:, :-1].clamp(min=0), (1, 0), value=eod)
            nats[: targets.shape[1]] += _token_losses(model, tokens, targets).sum(0).cpu()
            counts[: targets.shape[1]] += (targets != IGNORE_INDEX).sum(0)

    spans = []
    for start, end in itertools.pairwise(sorted({0, *(reach >> halvings for halvings in range(7))})):
        count = int(counts[start:end].sum())
        spans.append(Span(start + 1, end, count, nats[start:end].sum().item() / count if count else None))
    return spans


def _documents(samples: ValidationSamples, eod: int, reach: int) -> Iterator[Tensor]:
    """The first `reach` targets of each document, put together again from the packed rows."""
    document: list[int] = []
    with track("scoring by position", len(samples)) as advance:
        for row in range(len(samples)):
            batch = samples.batch(range(row, row + 1))
            scored = batch.targets != IGNORE_INDEX
            for token, target in zip(
                batch.tokens[scored].tolist(), batch.targets[scored].tolist(), strict=True
            ):
                if token == eod and document:
                    yield torch.tensor(document)
                    document = []
                if len(document) < reach:
                    document.append(target)
            advance()
    yield torch.tensor(document)


@torch.no_grad()
def _token_losses(model: HydraLM, tokens: Tensor, targets: Tensor, doc_ids: Tensor | None = None) -> Tensor:
    """float64 [batch, seq], 0 where there is no target. The decoding state joins the passes."""
    rows, length = tokens.shape
    doc_ids = torch.zeros_like(tokens, dtype=torch.int32) if doc_ids is None else doc_ids
    starts = set((doc_ids.diff().any(0).nonzero().flatten() + 1).tolist())
    state, losses = model.new_state(rows, length), []
    for piece in pieces(length, avoiding=starts):
        inputs, wanted, docs = (
            part[:, piece].contiguous().to(model.device) for part in (tokens, targets, doc_ids)
        )
        logits = model(inputs, docs, state).flatten(0, 1).float()
        losses.append(F.cross_entropy(logits, wanted.flatten(), reduction="none").view(rows, -1))
    return torch.cat(losses, dim=1).double()
