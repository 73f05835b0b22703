"""Extending a run whose WSD schedule has decayed: it goes back to where the decay began."""

from hydralm.common.console import console
from hydralm.config.defaults import Plan
from hydralm.config.schema import RunConfig
from hydralm.parallel.world import World
from hydralm.runs.checkpoint import Checkpoint, list_checkpoints
from hydralm.training.schedule import last_step_at_peak


def step_kept_before_decay(config: RunConfig) -> int | None:
    kept = config.checkpoint.before_decay and config.optim.schedule == "wsd"
    return last_step_at_peak(config.optim, Plan.of(config)) if kept else None


def checkpoint_to_extend(
    newest: Checkpoint, recorded: RunConfig, config: RunConfig, world: World
) -> Checkpoint:
    plan = Plan.of(recorded)
    peak = last_step_at_peak(recorded.optim, plan)
    if recorded.optim.schedule != "wsd" or config.train.steps == plan.steps or newest.step <= peak:
        return newest
    for checkpoint in world.from_leader(lambda: list_checkpoints(newest.path.parent)):
        if checkpoint.step <= peak and checkpoint.damage(world) is None:
            return checkpoint
    console.print(
        f"warning: there is no checkpoint from before the decay began at step {peak:,}, so the learning rate "
        "jumps back up. branch_from would go on at the decayed rate."
    )
    return newest
