"""Loss and bits per byte on the held-out documents."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hydralm.data import IGNORE_INDEX, Batch, ValidationSamples
from hydralm.model.forward_only import forward_only
from hydralm.model.stack import HydraLM
from hydralm.parallel.world import World
from hydralm.tasks import HeldOutSamples
from hydralm.tasks.accuracy import accuracies
from hydralm.training.accumulation import micro_batches


def validate(
    model: HydraLM, samples: ValidationSamples | HeldOutSamples, micro_batch_size: int, world: World
) -> dict[str, float]:
    """`val_bits_per_byte` is NaN if the tokenizer cannot say how many bytes its tokens stand for."""
    total = torch.zeros((), dtype=torch.float64, device=world.device)
    tokens = target_bytes = 0
    rows_at_once = micro_batch_size * world.size
    for first in range(0, len(samples), rows_at_once):
        batch = _rows(samples, world.share(range(first, first + rows_at_once)))
        with forward_only():
            total += model.loss(*micro_batches(batch, micro_batch_size, world.device)[0])[0].detach()
        tokens += int((batch.targets != IGNORE_INDEX).sum())
        target_bytes += batch.target_bytes
    sums = world.sum_(torch.cat([total[None], total.new_tensor([tokens, target_bytes])]))
    nats, tokens, target_bytes = sums.tolist()
    bits_per_byte = nats / math.log(2) / target_bytes if target_bytes else math.nan
    scores = {"val_loss": nats / tokens, "val_bits_per_byte": bits_per_byte}
    if isinstance(samples, HeldOutSamples):
        scores |= accuracies(model, samples, micro_batch_size, world.device)
    return scores


def _rows(samples: ValidationSamples | HeldOutSamples, rows: range) -> Batch:
    """Rows past the end are left unscored, so that every rank runs as many passes, all of one shape."""
    real = range(rows.start, min(rows.stop, len(samples)))
    batch = samples.batch(real or range(1))

    def padded(tensor: Tensor, value: int) -> Tensor:
        return F.pad(tensor[: len(real)], (0, 0, 0, len(rows) - len(real)), value=value)

    tensors = padded(batch.tokens, 0), padded(batch.targets, IGNORE_INDEX), padded(batch.doc_ids, 0)
    return Batch(*tensors, batch.target_bytes if real else 0)
