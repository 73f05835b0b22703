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
from hydralm.data import IGNORE_INDEX, Batch, ValidationSamples
from hydralm.data.validation import ValidationSets
from hydralm.inference.decoder import chunks
from hydralm.model.forward_only import forward_only
from hydralm.model.mixer import CannotDecode
from hydralm.model.stack import HydraLM
from hydralm.parallel.world import World
from hydralm.tasks import HeldOutSamples

REACH = 8  # positions are scored out to this many training lengths
SORTED_TOGETHER = 256  # documents; sorting them by length saves padding
TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 8192}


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


def score(
    model: HydraLM,
    samples: ValidationSamples | HeldOutSamples,
    rows: int | None = None,
    world: World | None = None,
) -> Scores:
    """The loss on packed rows of the training length, taking `rows` at once on each rank."""
    return _scores(_sums(model, samples, rows, world))


def score_sets(
    model: HydraLM, sets: ValidationSets, rows: int | None = None, world: World | None = None
) -> tuple[Scores, dict[str, Scores]]:
    """Those of the held-out text, and of each of `sets.parts`. No row is scored twice."""
    sums = {name: _sums(model, samples, rows, world) for name, samples in sets.parts.items()}
    of_sources = torch.stack(
        [sums[name] for name in sets.sources] or [_sums(model, sets.held_out, rows, world)]
    )
    total = of_sources.sum(0)
    total[2] *= of_sources[:, 2].all()  # the bytes are unknown if those of one source are
    return _scores(total), {name: _scores(each) for name, each in sums.items()}


def _sums(
    model: HydraLM, samples: ValidationSamples | HeldOutSamples, rows: int | None, world: World | None
) -> Tensor:
    """float64: nats, tokens and bytes."""
    rows = rows or max(1, TOKENS_AT_ONCE[model.device.type] // samples.seq_len)
    world = world or World(model.device)
    total = torch.zeros((), dtype=torch.float64, device=model.device)
    tokens = target_bytes = 0
    for first in range(0, len(samples), rows * world.size):
        batch = _padded_batch(samples, world.share(range(first, first + rows * world.size)))
        with forward_only() if model.training else torch.no_grad():
            total += model.loss(*(part.to(model.device) for part in batch[:3]))[0].detach()
        tokens += int((batch.targets != IGNORE_INDEX).sum())
        target_bytes += batch.target_bytes
    return world.sum_(torch.cat([total[None], total.new_tensor([tokens, target_bytes])]))


def _scores(sums: Tensor) -> Scores:
    nats, tokens, target_bytes = sums[0].item(), int(sums[1]), int(sums[2])
    perplexity = torch.tensor(nats / tokens, dtype=torch.float64).exp().item()  # overflows to inf
    return Scores(
        tokens, nats / tokens, perplexity, nats / math.log(2) / target_bytes if target_bytes else None
    )


def _padded_batch(samples: ValidationSamples | HeldOutSamples, rows: range) -> Batch:
    """Rows past the end are left unscored, so that every rank runs as many batches, all of one shape."""
    real = range(rows.start, min(rows.stop, len(samples)))
    batch = samples.batch(real or range(1))

    def padded(tensor: Tensor, value: int) -> Tensor:
        return F.pad(tensor[: len(real)], (0, 0, 0, len(rows) - len(real)), value=value)

    tensors = padded(batch.tokens, 0), padded(batch.targets, IGNORE_INDEX), padded(batch.doc_ids, 0)
    return Batch(*tensors, batch.target_bytes if real else 0)


def loss_by_position(model: HydraLM, samples: ValidationSamples, eod: int) -> list[Span]:
    """Each document is read from its start in one row, however far that goes past the training length."""
    reach = REACH * samples.seq_len
    rows = max(1, TOKENS_AT_ONCE[model.device.type] // next(chunks(reach)).stop)
    nats, counts = torch.zeros(2, reach, dtype=torch.float64)
    documents = _beginnings(samples, reach)
    while pool := sorted(itertools.islice(documents, SORTED_TOGETHER), key=len):
        for first in range(0, len(pool), rows):
            pairs = pad_sequence(pool[first : first + rows], batch_first=True, padding_value=IGNORE_INDEX)
            tokens, targets = F.pad(pairs[:, :-1, 0].clamp(min=0), (1, 0), value=eod), pairs[..., 1]
            nats[: targets.shape[1]] += _token_losses(model, tokens, targets).sum(0).cpu()
            counts[: targets.shape[1]] += (targets != IGNORE_INDEX).sum(0)

    spans = []
    for start, end in itertools.pairwise(sorted({0, *(reach >> halvings for halvings in range(7))})):
        count = int(counts[start:end].sum())
        spans.append(Span(start + 1, end, count, nats[start:end].sum().item() / count if count else None))
    return spans


def _beginnings(samples: ValidationSamples, reach: int) -> Iterator[Tensor]:
    with track("scoring by position", samples.tokens) as advance:
        for pairs in samples.beginnings(reach):
            yield torch.from_numpy(pairs)
            advance(int((pairs[:, 1] != IGNORE_INDEX).sum()))


@torch.no_grad()
def _token_losses(model: HydraLM, tokens: Tensor, targets: Tensor) -> Tensor:
    """float64 [batch, seq], 0 where there is no target. The decoding state joins the chunks."""
    rows, length = tokens.shape
    try:
        state, spans = model.new_state(rows, length), list(chunks(length))
    except CannotDecode:
        state, spans = None, [slice(None)]
    losses = []
    for span in spans:
        inputs, wanted = (part[:, span].contiguous().to(model.device) for part in (tokens, targets))
        logits = model(inputs, None, state).flatten(0, 1).float()
        losses.append(F.cross_entropy(logits, wanted.flatten(), reduction="none").view(rows, -1))
    return torch.cat(losses, dim=1).double()
