"""Loss and bits per byte on the held-out documents."""

import math

import torch
import torch.nn.functional as F

from hydralm.data import IGNORE_INDEX, Batch, ValidationSamples
from hydralm.model.stack import HydraLM
from hydralm.training.passes import forward_only, micro_batches


def validate(model: HydraLM, samples: ValidationSamples, micro_batch_size: int) -> dict[str, float]:
    """`val_bits_per_byte` is NaN if the tokenizer cannot say how many bytes its tokens stand for."""
    total = torch.zeros((), dtype=torch.float64, device=model.device)
    tokens = target_bytes = 0
    for first in range(0, len(samples), micro_batch_size):
        batch = samples.batch(range(first, min(first + micro_batch_size, len(samples))))
        (part,) = micro_batches(_padded(batch, micro_batch_size), micro_batch_size, model.device)
        with forward_only():
            total += model.loss(*part)[0].detach()
        tokens += int((batch.targets != IGNORE_INDEX).sum())
        target_bytes += batch.target_bytes
    nats = total.item()
    bits_per_byte = nats / math.log(2) / target_bytes if target_bytes else math.nan
    return {"val_loss": nats / tokens, "val_bits_per_byte": bits_per_byte}


def _padded(batch: Batch, rows: int) -> Batch:
    """With unscored rows added, so that the last micro-batch needs no graph of its own."""
    below = (0, 0, 0, rows - len(batch.tokens))
    return batch._replace(
        tokens=F.pad(batch.tokens, below),
        targets=F.pad(batch.targets, below, value=IGNORE_INDEX),
        doc_ids=F.pad(batch.doc_ids, below),
    )
