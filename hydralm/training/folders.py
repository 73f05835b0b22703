"""Locking a run's folder, and getting it ready for a launch. Only the leader does either."""

from contextlib import ExitStack
from dataclasses import replace

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.config.schema import RunConfig
from hydralm.runs.checkpoint import Checkpoint, latest_checkpoint
from hydralm.runs.folder import RunFolder
from hydralm.training.extension import step_kept_before_decay
from hydralm.training.setup import Setup


def placed(setup: Setup, folder: RunFolder) -> Setup:
    return replace(setup, config=replace(setup.config, run_dir=str(folder.path)))


def reopen_folder(config: RunConfig, locks: ExitStack) -> tuple[RunFolder | None, Checkpoint | None]:
    if not config.run_dir or not (folder := RunFolder(config.run_dir)).path.exists():
        return None, None
    locks.enter_context(folder.locked())
    checkpoint = latest_checkpoint(folder.checkpoints)
    if checkpoint is None and folder.finished:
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
