"""The learning rate, and Muon's momentum and weight decay, as functions of the step."""

import math
from typing import NamedTuple

from hydralm.config.defaults import Plan
from hydralm.config.optim import OptimConfig


class Rates(NamedTuple):
    lr: float
    momentum: float
    decay_scale: float


def rates_at(step: int, config: OptimConfig, plan: Plan) -> Rates:
    """Steps count from 1."""
    muon = config.muon
    warmed = min(1.0, step / muon.momentum_warmup_steps) if muon.momentum_warmup_steps else 1.0
    momentum = config.momentum + (1 - warmed) * (muon.momentum_start - config.momentum)
    decay_scale = _cosine(step / plan.steps) if muon.decay_schedule == "cosine" else 1.0
    return Rates(plan.lr * _lr_fraction(step, config, plan), momentum, decay_scale)


def last_step_at_peak(config: OptimConfig, plan: Plan) -> int:
    if config.schedule == "cosine":
        return plan.warmup_steps
    return max(plan.steps - round(plan.steps * config.decay_fraction), plan.warmup_steps)


def _lr_fraction(step: int, config: OptimConfig, plan: Plan) -> float:
    if step <= plan.warmup_steps:
        return step / plan.warmup_steps
    decay_steps = plan.steps - last_step_at_peak(config, plan)
    if config.schedule == "cosine":
        left = _cosine((step - plan.warmup_steps) / decay_steps)
    else:
        left = min(1.0, (plan.steps - step) / decay_steps) if decay_steps else 1.0
    return config.final_lr_fraction + left * (1 - config.final_lr_fraction)


def _cosine(progress: float) -> float:
    return 0.5 * (1 + math.cos(math.pi * progress))
