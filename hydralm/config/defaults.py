"""Defaults for the settings that a user left unset. docs/recipe.md gives the rules.

The architecture is never among them.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from hydralm.common.console import console
from hydralm.common.settings import require
from hydralm.config.schema import LENGTHS, RunConfig, with_changes
from hydralm.kernels.hardware import why_no_gpu
from hydralm.model.config import KernelConfig


class Budget(NamedTuple):
    seq_len: int
    batch_size: int
    steps: int
    micro_batch_tokens: int
    eval_tokens: int


TINY_WIDTH = 128
SMALL_WIDTH = 512
BASE_WIDTH = 1024
BUDGETS = {
    ("cpu", "tiny"): Budget(64, 8, 60, 2048, 4096),
    ("cpu", "small"): Budget(128, 8, 50, 1024, 8192),
    ("cpu", "large"): Budget(128, 4, 120, 256, 8192),
    ("cuda", "tiny"): Budget(256, 16, 200, 16384, 65536),
    ("cuda", "small"): Budget(1024, 32, 1000, 65536, 262144),
    ("cuda", "large"): Budget(4096, 64, 1000, 16384, 524288),
}
# Below this, a micro-batch is a quarter of the table's.
ROOMY_GIB = 60

# The run at which the recipe was tuned. The rules scale from it.
TUNED_WIDTH = 384
TUNED_BATCH_TOKENS = 2**15
TUNED_TOKENS = 60e6
TUNED_LR = {"muon": 0.006, "adamw": 0.0016}
SMALLEST_BATCH_RATIO = 0.25  # below this, a smaller batch does not lower the rate
EMBEDDING_LR_PER_STD = {"muon": 100, "adamw": 200}
BATCH_EXPONENT = 0.383  # of the budget
HORIZON_EXPONENT = -0.5  # the rate's, in budgets beyond the tuned one
# lr × weight decay × steps, and the fewest steps that it is spread over.
TOTAL_DECAY, FEWEST_DECAY_STEPS = 5.0, 1000
# Turns `train.seconds` into the tokens that the rules assume. The real length is measured later.
NOMINAL_FLOPS = {"cuda": 2e14, "cpu": 3e10}


@dataclass(frozen=True)
class Plan:
    """The numbers of a config whose defaults are filled in."""

    steps: int
    seq_len: int
    batch_size: int
    micro_batch_size: int
    lr: float
    weight_decay: float
    warmup_steps: int
    eval_every: int
    eval_tokens: int
    checkpoint_every: int

    @classmethod
    def of(cls, config: RunConfig) -> "Plan":
        train, optim = config.train, config.optim
        sizes = train.steps, train.seq_len, train.batch_size, train.micro_batch_size
        rhythm = config.eval.every, config.eval.tokens, config.checkpoint.every
        return cls(*sizes, optim.lr, optim.weight_decay, optim.warmup_steps, *rhythm)  # type: ignore[arg-type]

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.seq_len


def pick_device(requested: str) -> torch.device:
    if requested == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    cause = why_no_gpu()
    fix = "needs a GPU, and PyTorch sees none" + (f": {cause} or" if cause else ";") + " use device=cpu"
    require(requested != "cuda", "device", requested, fix)
    if cause:
        console.print(f"warning: running on the CPU, because {cause}")
    return torch.device("cpu")


def with_defaults(
    config: RunConfig, device: torch.device, ranks: int = 1, *, measured_steps: int | None = None
) -> RunConfig:
    """`config` with a value for every unset setting, and its length in steps.

    For `train.seconds` that length is an estimate, until the run gives its `measured_steps`.
    """
    train, optim, width = config.train, config.optim, config.model.width
    budget = BUDGETS[
        device.type, "tiny" if width <= TINY_WIDTH else "small" if width <= SMALL_WIDTH else "large"
    ]
    seq_len = train.seq_len or budget.seq_len
    tokens = _budget_in_tokens(config, seq_len, device, ranks)
    batch_size = train.batch_size or (
        _batch_size(tokens, seq_len) if tokens and device.type == "cuda" else budget.batch_size
    )
    fix = f"must be a multiple of the {ranks} ranks"
    require(batch_size % ranks == 0, "train.batch_size", batch_size, fix)
    expected_steps = math.ceil(tokens / (batch_size * seq_len)) if tokens else train.steps or budget.steps
    steps = measured_steps or expected_steps

    lr = _learning_rate(optim.name, width, batch_size * seq_len, expected_steps)
    defaults = {
        "optim.lr": lr,
        "optim.weight_decay": _rounded(TOTAL_DECAY / (lr * max(expected_steps, FEWEST_DECAY_STEPS))),
        "optim.roles.embedding.lr": _rounded(
            EMBEDDING_LR_PER_STD[optim.name] * config.model.init.embedding_std
        ),
        "optim.warmup_steps": min(steps // 10, max(40, steps // 100) if optim.schedule == "wsd" else 1000),
        "eval.every": min(max(steps // 4, 50), 500),
        "eval.tokens": budget.eval_tokens,
        "checkpoint.every": min(max(steps // 4, 50), 1000 if width <= SMALL_WIDTH else 200),
    }
    changes: dict[str, object] = {key: value for key, value in defaults.items() if config.get(key) is None}
    changes |= {f"train.{unit}": None for unit in LENGTHS}
    changes |= {
        "train.steps": steps,
        "train.seq_len": seq_len,
        "train.batch_size": batch_size,
        "train.micro_batch_size": _micro_batch_size(config, device, budget, batch_size // ranks, seq_len),
    }
    if config.compile.mode == "auto":
        changes["compile.mode"] = "regional" if device.type == "cuda" else "none"
    if optim.warmup_steps is not None and (measured_steps or not train.seconds):
        fix = f"must be less than train.steps={steps}"
        require(optim.warmup_steps < steps, "optim.warmup_steps", optim.warmup_steps, fix)
    return with_changes(config, changes)


def _budget_in_tokens(config: RunConfig, seq_len: int, device: torch.device, ranks: int) -> float | None:
    train = config.train
    if not (train.tokens_per_parameter or train.seconds):
        return train.tokens
    # Megatron takes seconds to import.
    from hydralm.model.costs import flops_per_token, size_of
    from hydralm.model.stack import meta_model

    model = meta_model(config.model, KernelConfig(), torch.device("cpu"))
    if train.seconds:
        return train.seconds * ranks * NOMINAL_FLOPS[device.type] / flops_per_token(model, seq_len)
    return train.tokens_per_parameter and train.tokens_per_parameter * size_of(model).active_parameters


def _batch_size(tokens: float, seq_len: int) -> int:
    rows = TUNED_BATCH_TOKENS * (tokens / TUNED_TOKENS) ** BATCH_EXPONENT / seq_len
    return 2 ** max(0, round(math.log2(rows)))


def _learning_rate(optimizer: str, width: int, batch_tokens: int, steps: int) -> float:
    by_width = (TUNED_WIDTH / width) ** 0.5
    by_batch = max(batch_tokens / TUNED_BATCH_TOKENS, SMALLEST_BATCH_RATIO) ** 0.5
    by_horizon = max(1.0, batch_tokens * steps / TUNED_TOKENS) ** HORIZON_EXPONENT
    return _rounded(TUNED_LR[optimizer] * by_width * by_batch * by_horizon)


def _micro_batch_size(
    config: RunConfig, device: torch.device, budget: Budget, share: int, seq_len: int
) -> int:
    """`auto` gets the usual one here. The planner replaces it, once the vocabulary is known."""
    if isinstance(config.train.micro_batch_size, int):
        return min(share, config.train.micro_batch_size)
    tokens = budget.micro_batch_tokens
    if device.type == "cuda" and config.model.width > TINY_WIDTH:
        gib = config.train.memory_cap_gib or torch.cuda.get_device_properties(device).total_memory / 2**30
        tokens = (
            tokens * BASE_WIDTH // max(config.model.width, BASE_WIDTH) if gib >= ROOMY_GIB else tokens // 4
        )
    return max(rows for rows in range(1, max(1, min(share, tokens // seq_len)) + 1) if share % rows == 0)


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
