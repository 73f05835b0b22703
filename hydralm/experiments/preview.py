"""The config that a job would train with, worked out without starting it."""

from collections.abc import Collection

from hydralm.config.schema import RunConfig, with_changes
from hydralm.data.named_tokenizer import named_tokenizer
from hydralm.experiments.matching import matched
from hydralm.runs.start import open_start, starting_from
from hydralm.tasks import Task


def as_trained(
    config: RunConfig, overridden: Collection[str], reference: RunConfig | None = None
) -> RunConfig:
    """No corpus is read, so a tokenizer that is yet to be trained is taken to reach `model.vocab_size`."""
    source = open_start(config)
    config = starting_from(config, source, overridden)
    if config.match.resizes and not config.branch_from:
        config = matched(config, reference)
    if config.task.name and source is None:
        return with_changes(config, {"model.vocab_size": Task(config.task, None).tokenizer.vocab_size})
    if config.data.tokenizer and source is None:
        tokenizer = named_tokenizer(config.data.tokenizer, config.data.eod_token)
        return with_changes(config, {"model.vocab_size": tokenizer.vocab_size})
    return config
