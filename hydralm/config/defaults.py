"""Defaults for the settings that a user left unset. The architecture is never among them."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from hydralm.common.settings import require
from hydralm.config.schema import RunConfig


class Budget(NamedTuple):
    seq_len: int
    batch_size: int
    steps: int
    tokens_per_pass: int
    eval_tokens: int


TINY_WIDTH = 128
SMALL_WIDTH = 512
BASE_WIDTH = 1024
BUDGETS = {
    ("cpu", "tiny"): Budget(64, 8, 60, 2048, 4096),
    ("cpu", "small"): Budget(128, 4, 120, 1024, 8192),
    ("cpu", "large"): Budget(128, 4, 120, 256, 8192),
    ("cuda", "tiny"): Budget(256, 16, 200, 16384, 65536),
    ("cuda", "small"): Budget(1024, 16, 600, 16384, 262144),
    ("cuda", "large"): Budget(4096, 64, 1000, 16384, 524288),
}
# Below this, a large model takes one sequence of 4,096 tokens a pass.
ROOMY_GIB = 60


@dataclass(frozen=True)
class Plan:
    """The run's length and rhythm with every default filled in."""

    steps: int
    seq_len: int
    batch_size: int
    micro_batch_size: int
    lr: float
    warmup_steps: int
    eval_every: int
    eval_tokens: int
    checkpoint_every: int

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.seq_len


def pick_device(requested: str) -> torch.device:
    available = torch.cuda.is_available()
    require(
        available or requested != "cuda",
        "device",
        requested,
        "needs a GPU, and PyTorch sees none; use device=cpu",
    )
    if requested == "cpu" or not available:
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def fill_defaults(config: RunConfig, device: torch.device, ranks: int = 1) -> Plan:
    """Write the defaults into `config`, so that the run records them."""
    train, width = config.train, config.model.width
    size = "tiny" if width <= TINY_WIDTH else "small" if width <= SMALL_WIDTH else "large"
    budget = BUDGETS[device.type, size]
    tokens_per_pass = budget.tokens_per_pass
    if device.type == "cuda" and size == "large":
        roomy = _memory_gib(config, device) >= ROOMY_GIB
        tokens_per_pass = tokens_per_pass * BASE_WIDTH // max(width, BASE_WIDTH) if roomy else 4096

    seq_len = _fill(train, "seq_len", budget.seq_len)
    if train.micro_batch_size == "auto":
        train.micro_batch_size = None  # the planner replaces it, once the vocabulary is known
    usual_share = max(math.ceil(budget.batch_size / ranks), int(train.micro_batch_size or 1))
    batch_size = _fill(train, "batch_size", usual_share * ranks)
    require(
        batch_size % ranks == 0, "train.batch_size", batch_size, f"must be a multiple of the {ranks} ranks"
    )
    share = batch_size // ranks
    fitting = range(1, max(1, min(share, tokens_per_pass // seq_len)) + 1)
    micro_batch_size = min(share, _fill(train, "micro_batch_size", max(n for n in fitting if share % n == 0)))
    if train.tokens is not None:
        train.steps, train.tokens = math.ceil(train.tokens / (batch_size * seq_len)), None
    steps = _fill(train, "steps", budget.steps)
    warmup_steps = _fill(config.optim, "warmup_steps", min(steps // 10, 1000))
    require(
        warmup_steps < steps, "optim.warmup_steps", warmup_steps, f"must be less than train.steps={steps}"
    )
    if config.compile.mode == "auto":
        config.compile.mode = "regional" if device.type == "cuda" else "none"
    return Plan(
        steps,
        seq_len,
        batch_size,
        micro_batch_size,
        lr=_fill(config.optim, "lr", float(f"{min(0.6 / width, 5e-3):.2g}")),
        warmup_steps=warmup_steps,
        eval_every=_fill(config.eval, "every", min(max(steps // 4, 50), 500)),
        eval_tokens=_fill(config.eval, "tokens", budget.eval_tokens),
        checkpoint_every=_fill(config.checkpoint, "every", min(max(steps // 4, 50), 200)),
    )


def _fill(section: object, name: str, default: Any) -> Any:
    if getattr(section, name) is None:
        setattr(section, name, default)
    return getattr(section, name)


def _memory_gib(config: RunConfig, device: torch.device) -> float:
    return config.train.memory_cap_gib or torch.cuda.get_device_properties(device).total_memory / 2**30
