"""What `plan` and `check` share: the overrides of `train`, and the model that it would build from them."""

import argparse
from collections.abc import Sequence

from hydralm.config.overrides import load_config, overridden_keys
from hydralm.config.schema import RunConfig, with_changes
from hydralm.data.named_tokenizer import named_tokenizer
from hydralm.runs.start import open_start, starting_from
from hydralm.tasks import Task


def parse(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> tuple[argparse.Namespace, RunConfig]:
    """No corpus is read, so a tokenizer that is yet to be trained is taken to reach `model.vocab_size`."""
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for train")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_intermixed_args(arguments)
    config = load_config(options.overrides)
    source = open_start(config)
    config = starting_from(config, source, overridden_keys(options.overrides))
    if config.match.resizes and not config.branch_from:
        from hydralm.experiments.matching import matched  # Megatron takes seconds to import

        config = matched(config, reference=None)
    if config.task.name and source is None:
        config = with_changes(config, {"model.vocab_size": Task(config.task, None).tokenizer.vocab_size})
    elif config.data.tokenizer and source is None:
        tokenizer = named_tokenizer(config.data.tokenizer, config.data.eod_token)
        config = with_changes(config, {"model.vocab_size": tokenizer.vocab_size})
    return options, config
