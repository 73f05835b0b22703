"""`hydralm prepare [KEY=VALUE ...]`: tokenise the corpus that `train` would use with these overrides."""

from collections.abc import Sequence

from hydralm.common.console import printable
from hydralm.config.overrides import load_config, overridden_keys
from hydralm.data import prepare
from hydralm.data.preparation import prepare_validation_sets
from hydralm.runs.start import open_start, require_corpus, starting_from


def main(arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(__doc__)
        return
    config, overridden = load_config(arguments), overridden_keys(arguments)
    source = open_start(config)
    require_corpus(config, source, overridden)
    config = starting_from(config, source, overridden)
    if config.task.name:
        print("A task is generated as it is trained on, so there is nothing to prepare.")
        return
    corpus = prepare(config.data, config.model.vocab_size, source.tokenizer if source else None)
    prepare_validation_sets(config.data, corpus.tokenizer)
    print(printable(corpus.describe()))
    if config.train.seq_len and config.data.has_conversations:
        print(printable(corpus.describe_packing(config.train.seq_len)))
    print(printable(f"The tokens are cached in {config.data.cache_folder()}."))
