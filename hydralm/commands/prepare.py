"""`hydralm prepare [KEY=VALUE ...]`: tokenise the corpus that `train` would use with these overrides."""

from collections.abc import Sequence

from hydralm.common.console import printable
from hydralm.config.overrides import load_config
from hydralm.data import prepare
from hydralm.runs.source import open_source


def main(arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(__doc__)
        return
    config = load_config(arguments)
    if config.task.name:
        print("A task is generated as it is trained on, so there is nothing to prepare.")
        return
    tokenizer = open_source(config.init_from).tokenizer if config.init_from else None
    print(printable(prepare(config.data, config.model.vocab_size, tokenizer).describe()))
    print(printable(f"The tokens are cached in {config.data.cache_folder()}."))
