"""Accuracy on a task, at the training length and beyond it."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from hydralm.data import IGNORE_INDEX
from hydralm.tasks.task import HeldOutSamples, TaskSamples

PREFIX = "accuracy/"


@torch.no_grad()
def accuracies(
    model: Callable[[Tensor, Tensor], Tensor],
    samples: HeldOutSamples,
    micro_batch_size: int,
    device: torch.device,
) -> dict[str, float]:
    """By length, the share of right answers in the sequences' second halves.

    The first halves are left out so that, from twice the training length on, no position that
    training has reached is counted. Every length is packed into one shape, which compiles once.
    """
    row_len = max(test.seq_len for test in samples.tests)
    rows = max(1, micro_batch_size * samples.seq_len // row_len)
    passes = max(1, len(samples) * samples.seq_len // (rows * row_len))
    scores = {}
    for test in samples.tests:
        right, asked = torch.zeros(2, dtype=torch.int64, device=device)
        for first in range(0, passes * rows, rows):
            tokens, targets, doc_ids = (t.to(device) for t in _packed(test, first, rows, row_len))
            right += (model(tokens, doc_ids).argmax(-1) == targets).sum()
            asked += (targets != IGNORE_INDEX).sum()
        scores[f"{PREFIX}{test.seq_len}"] = (right / asked).item()
    return scores


def accuracy_by_length(record: Mapping[str, float]) -> dict[str, float]:
    """The accuracies among a step's metrics, if it has any."""
    return {key.removeprefix(PREFIX): value for key, value in record.items() if key.startswith(PREFIX)}


def _packed(test: TaskSamples, first: int, rows: int, row_len: int) -> tuple[Tensor, Tensor, Tensor]:
    in_a_row, spare = divmod(row_len, test.seq_len)
    batch = test.batch(range(first * in_a_row, (first + rows) * in_a_row))
    batch.targets[:, : test.seq_len // 2] = IGNORE_INDEX
    tokens = F.pad(batch.tokens.view(rows, -1), (0, spare))
    targets = F.pad(batch.targets.view(rows, -1), (0, spare), value=IGNORE_INDEX)
    return tokens, targets, (torch.arange(row_len, dtype=torch.int32) // test.seq_len).repeat(rows, 1)
