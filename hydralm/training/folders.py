"""Locking a run's folder, and getting it ready for a launch. Only the leader writes to it."""

from contextlib import ExitStack
from dataclasses import replace
from itertools import takewhile

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.config.schema import RunConfig
from hydralm.parallel.world import World
from hydralm.runs.checkpoint import Checkpoint, latest_checkpoint, list_checkpoints
from hydralm.runs.folder import RunFolder
from hydralm.training.extension import step_kept_before_decay
from hydralm.training.setup import Setup


def placed(setup: Setup, folder: RunFolder) -> Setup:
    return replace(setup, config=replace(setup.config, run_dir=str(folder.path)))


def reopen_folder(
    config: RunConfig, locks: ExitStack, world: World
) -> tuple[RunFolder | None, Checkpoint | None]:
    """Every rank calls this, since they verify the checkpoint together."""

    def lock() -> RunFolder | None:
        if not config.run_dir or not (folder := RunFolder(config.run_dir)).path.exists():
            return None
        locks.enter_context(folder.locked())
        return folder

    if (folder := world.from_leader(lock)) is None:
        return None, None
    checkpoint = latest_checkpoint(folder.checkpoints, world=world)
    if checkpoint is None and world.from_leader(lambda: folder.finished):
        raise UserError(f"{folder.path} holds a finished run without its checkpoints. Change run_dir.")
    return folder, checkpoint


def begin_folder(
    setup: Setup, folder: RunFolder | None, newest: Checkpoint | None, locks: ExitStack
) -> RunFolder:
    if folder is None:
        named = setup.config.run_dir
        folder = RunFolder(named) if named else RunFolder.fresh(setup.config.model.name)
        locks.enter_context(folder.locked(must_be_new=True))
    config = placed(setup, folder).config
    if config.profile:
        folder.require_free("trace.json")
    if not folder.started:  # run.json comes first, so that a crash leaves no file that looks foreign
        folder.write(config, setup.record)
        setup.corpus.tokenizer.save(folder.path)
    else:
        for passed_over in takewhile(lambda each: each != newest, list_checkpoints(folder.checkpoints)):
            passed_over.set_aside()
        if newest is None:  # this refuses to replace a user's file, so it comes first
            setup.corpus.tokenizer.save(folder.path)
        elif setup.checkpoint and setup.checkpoint != newest:
            aside = folder.set_aside_after(setup.checkpoint.step)
            console.print(
                f"The run goes back to before its decay. Its decayed end is kept as the run {aside.path}."
            )
        folder.write(config, setup.record)
    if setup.checkpoint and newest is None:  # a new branch, which must outlive its trunk
        permanent = setup.checkpoint.step == step_kept_before_decay(config)
        setup.checkpoint.copy_to(folder.checkpoints, permanent)
    folder.summary.unlink(missing_ok=True)
    folder.rewind_metrics(setup.checkpoint.step if setup.checkpoint else 0)
    return folder
