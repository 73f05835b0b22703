"""Giving a trained model the rows for new tokens."""

from dataclasses import replace

import torch
from torch import Tensor

from hydralm.data import Tokenizer
from hydralm.model.config import KernelConfig
from hydralm.model.stack import meta_model
from hydralm.runs.source import Source


def with_vocabulary(source: Source, tokenizer: Tokenizer) -> Source:
    """`source` for a tokenizer that has grown. In every table, a new token gets the mean of the old rows.

    Its logit then starts at the mean of theirs, so it takes almost none of their probability.
    """
    config = replace(source.config, vocab_size=tokenizer.vocab_size)
    before, after = (
        meta_model(each, KernelConfig(), torch.device("cpu")).state_dict() for each in (source.config, config)
    )
    tables = {name for name, tensor in before.items() if tensor.shape != after[name].shape}
    added = config.vocab_size - source.config.vocab_size

    def read_weights(prefix: str = "") -> dict[str, Tensor]:
        return {
            name: torch.cat([old, old.mean(0).expand(added, -1)]) if prefix + name in tables else old
            for name, old in source.read_weights(prefix).items()
        }

    return replace(source, config=config, tokenizer=tokenizer, read_weights=read_weights)
