"""From files or a hub data set to batches of packed documents."""

from hydralm.data.config import DataConfig, SourceConfig
from hydralm.data.corpus import Corpus
from hydralm.data.preparation import prepare
from hydralm.data.samples import IGNORE_INDEX, Batch, TrainSamples, ValidationSamples
from hydralm.data.tokenizer import Tokenizer

__all__ = [
    "IGNORE_INDEX",
    "Batch",
    "Corpus",
    "DataConfig",
    "SourceConfig",
    "Tokenizer",
    "TrainSamples",
    "ValidationSamples",
    "prepare",
]
