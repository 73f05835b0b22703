"""Where a launch begins: at its own checkpoint, at a trunk's, with another model's weights, or afresh."""

import secrets
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.config.defaults import with_defaults
from hydralm.config.schema import RunConfig, with_changes
from hydralm.data import Corpus, Tokenizer
from hydralm.parallel.world import World
from hydralm.runs.branch import Fork
from hydralm.runs.checkpoint import Checkpoint
from hydralm.runs.folder import RunFolder
from hydralm.runs.resume import refusal, require_no_shorter, resumed
from hydralm.runs.source import Source
from hydralm.runs.start import open_start, starting_from, warn_without_corpus
from hydralm.tasks import Task
from hydralm.training.branching import as_joined, fork_of, in_steps, joining_changes, with_position
from hydralm.training.extension import checkpoint_to_extend
from hydralm.training.vocabulary import with_vocabulary


@dataclass(frozen=True)
class Origin:
    asked: RunConfig  # with the settings that it brings, and before the defaults
    record: dict[str, Any]  # for run.json
    tokenizer: Tokenizer | None = None
    checkpoint: Checkpoint | None = None
    source: Source | None = None
    fork: Fork = field(default_factory=Fork)

    def on(self, corpus: Corpus | Task) -> "Origin":
        """With what depends on the corpus. A run that resumes must find the one that it had."""
        record, fork = {"corpus": corpus.fingerprint} | self.record, self.fork
        if record["corpus"] != corpus.fingerprint:
            change = record["corpus"], corpus.fingerprint
            raise refusal(self.asked, {"the corpus (data.*, or its files)": change})
        if isinstance(corpus, Corpus):
            record["sources"] = {key: str(share) for key, share in corpus.shares.items()}
        source = self.source
        if source and corpus.tokenizer.vocab_size > source.config.vocab_size:
            if self.asked.branch_from:
                raise UserError(
                    f"A branch cannot grow the vocabulary of {source.path} for the chat template's special "
                    "tokens. Use init_from, or a data.chat_template that needs no new token."
                )
            source = with_vocabulary(source, corpus.tokenizer)
        if self.source and self.asked.branch_from:
            fork = with_position(fork, self.source, corpus, self.asked)
            record["branch"] = asdict(fork)
        elif self.source and self.source.corpus == corpus.fingerprint:
            console.print(
                f"note: init_from reads the corpus of {self.source.path} again from its start, with a new "
                "optimizer. branch_from goes on where that run stopped."
            )
        return replace(self, record=record, source=source, fork=fork)


def origin_of(
    asked: RunConfig, overridden: Collection[str], checkpoint: Checkpoint | None, world: World
) -> Origin:
    """`checkpoint` is the newest in the run's own folder."""
    if checkpoint is not None:
        return _resuming(asked, overridden, checkpoint, world)
    source = open_start(asked, world)
    warn_without_corpus(asked, source, overridden)
    record: dict[str, Any] = {"wandb_id": secrets.token_hex(6), "ranks": world.size}
    asked = starting_from(asked, source, overridden)
    record |= {"seconds": asked.train.seconds, "asked_vocab_size": asked.model.vocab_size}
    if source is None:
        return Origin(asked, record)
    if not asked.branch_from:
        return Origin(asked, record | {"init_from_step": source.step}, source.tokenizer, source=source)

    asked.check()
    fork = fork_of(source, asked)
    asked = in_steps(asked, fork)
    changes = joining_changes(asked, source, overridden)
    fork = replace(fork, asked={key: asked.get(key) for key in changes})
    # The command that resumes the branch may repeat the size that its trunk asked for.
    record["asked_vocab_size"] = RunFolder(source.path).read_record()["asked_vocab_size"]
    return Origin(with_changes(asked, changes), record, source.tokenizer, source.checkpoint, source, fork)


def _resuming(asked: RunConfig, overridden: Collection[str], newest: Checkpoint, world: World) -> Origin:
    folder = RunFolder(newest.path.parents[1])
    recorded, record = folder.read_config(), folder.read_record() | {"ranks": world.size}
    fork = Fork.of(record)
    asked = resumed(as_joined(asked, recorded, fork), recorded, record, overridden)
    asked.check()
    if asked.branch_from:
        asked = in_steps(asked, fork)
    config = with_defaults(asked, world.device, world.size)
    require_no_shorter(config, recorded)
    checkpoint = checkpoint_to_extend(newest, recorded, config, world)
    return Origin(asked, record, Tokenizer.load(folder.path), checkpoint, fork=fork)
