"""From files or a hub data set to batches of packed documents."""

from typing import TYPE_CHECKING

from hydralm.common.lazy import import_on_use
from hydralm.data.config import DataConfig, SourceConfig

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

if TYPE_CHECKING:
    from hydralm.data.corpus import Corpus
    from hydralm.data.preparation import prepare
    from hydralm.data.samples import IGNORE_INDEX, Batch, TrainSamples, ValidationSamples
    from hydralm.data.tokenizer import Tokenizer

__getattr__ = import_on_use(
    __name__,
    {"Corpus": "corpus", "prepare": "preparation", "Tokenizer": "tokenizer"}
    | dict.fromkeys(("IGNORE_INDEX", "Batch", "TrainSamples", "ValidationSamples"), "samples"),
)
