"""Tokenise the corpus that `train` would use with these overrides."""

from collections.abc import Sequence

from hydralm.commands.arguments import config_of, new_parser, parse
from hydralm.common.console import output


def main(arguments: Sequence[str]) -> None:
    options = parse(new_parser("prepare", __doc__), arguments)
    config = config_of(options)

    from hydralm.config.overrides import overridden_keys
    from hydralm.data.preparation import prepare, prepare_validation_sets
    from hydralm.runs.start import open_start, starting_from, warn_without_corpus

    overridden = overridden_keys(options.overrides)
    source = open_start(config)
    warn_without_corpus(config, source, overridden)
    config = starting_from(config, source, overridden)
    if config.task.name:
        output.print("A task is generated as it is trained on, so there is nothing to prepare.")
        return
    corpus = prepare(config.data, config.model.vocab_size, source.tokenizer if source else None)
    prepare_validation_sets(config.data, corpus.tokenizer)
    output.print(corpus.describe())
    if config.train.seq_len and config.data.has_conversations:
        output.print(corpus.describe_packing(config.train.seq_len))
    output.print(f"The tokens are cached in {config.data.cache_folder()}.")
