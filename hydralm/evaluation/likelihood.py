"""How likely each continuation is after its context. Many are packed into each row, as documents."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hydralm.common.console import track
from hydralm.common.errors import UserError
from hydralm.inference.scoring import TOKENS_AT_ONCE
from hydralm.model.stack import HydraLM

ROW_MULTIPLE = 256
LOGITS_AT_ONCE = 1024  # positions

Document = tuple[int, ...]


class Request(NamedTuple):
    context: Sequence[int]
    continuation: Sequence[int]


class Likelihood(NamedTuple):
    log_probability: float
    is_greedy: bool  # whether greedy decoding would give exactly this continuation


@torch.no_grad()
def likelihoods(model: HydraLM, requests: Sequence[Request]) -> list[Likelihood]:
    """Requests that differ only in their last token, like one-letter answers, share one document."""
    askers: dict[Document, list[int]] = defaultdict(list)
    for index, (context, continuation) in enumerate(requests):
        if not (context and continuation):
            raise ValueError(f"request {index} needs a token of context and a token of continuation")
        askers[(*context, *continuation[:-1])].append(index)

    results: dict[int, Likelihood] = {}
    with track("scoring", sum(map(len, askers))) as advance:
        for length, rows in _batches(list(askers), TOKENS_AT_ONCE[model.device.type]):
            tokens: list[int] = []
            doc_ids: list[int] = []
            indices: list[int] = []
            positions: list[int] = []
            for row in rows:
                for number, document in enumerate(row, 1):
                    tokens += document
                    doc_ids += [number] * len(document)
                    for index in askers[document]:
                        indices.append(index)
                        positions += range(len(tokens) - len(requests[index].continuation), len(tokens))
                padding = [0] * (-len(tokens) % length)
                tokens += padding
                doc_ids += padding
            targets = [token for index in indices for token in requests[index].continuation]
            grid = torch.from_numpy(np.array([tokens, doc_ids])).view(2, -1, length)
            scores = _score(model, grid[0], grid[1], positions, targets)
            counts = [len(requests[index].continuation) for index in indices]
            for index, part in zip(indices, scores.split(counts), strict=True):
                results[index] = Likelihood(part[:, 0].sum().item(), bool(part[:, 1].all()))
            advance(sum(len(document) for row in rows for document in row))
    return [results[index] for index in range(len(requests))]


def _batches(documents: list[Document], budget: int) -> Iterator[tuple[int, list[list[Document]]]]:
    """The length of each batch's rows, and their documents. A row takes long ones, and then short ones."""
    waiting = deque(sorted(documents, key=len, reverse=True))
    while waiting:
        length = len(waiting[0]) + -len(waiting[0]) % ROW_MULTIPLE
        rows: list[list[Document]] = []
        while waiting and len(rows) < max(1, budget // length):
            row, room = [], length
            while waiting and len(waiting[-1]) <= room:
                row.append(waiting.popleft() if len(waiting[0]) <= room else waiting.pop())
                room -= len(row[-1])
            rows.append(row)
        yield length, rows


def _score(
    model: HydraLM, tokens: Tensor, doc_ids: Tensor, positions: list[int], targets: list[int]
) -> Tensor:
    """float64 [targets, 2]: each one's log-probability, and 1 if it is the likeliest token.

    `positions` count through the rows. Only they go through the head.
    """
    trunk = model.trunk(tokens.to(model.device), doc_ids.to(model.device, torch.int32))
    parts = []
    for chunk in torch.tensor([positions, targets], device=model.device).split(LOGITS_AT_ONCE, dim=1):
        where, wanted = chunk
        logits = model.head(trunk.streams.flatten(0, 1)[where][None], None, trunk.table)[0].float()
        log_probabilities = logits.log_softmax(-1).gather(1, wanted[:, None])[:, 0]
        parts.append(torch.stack([log_probabilities, logits.argmax(-1) == wanted], dim=1))
    scores = torch.cat(parts).cpu().double()
    if not scores.isfinite().all():
        raise UserError("The model's logits are not finite. Its training has probably diverged.")
    return scores
