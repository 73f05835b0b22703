"""Every setting of a run. Those left as None get a default that suits the device and the model.

The values here also fill in the keys that a stored config lacks, so they never change. The presets in
conf/ and the rules in defaults.py do.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from hydralm.common.settings import require, require_choice, require_non_negative, require_positive
from hydralm.config.match import MatchConfig
from hydralm.config.optim import OptimConfig
from hydralm.config.parallel import ParallelConfig
from hydralm.data import DataConfig
from hydralm.model.config import LETTERS, KernelConfig, ModelConfig
from hydralm.tasks import TaskConfig

Config = TypeVar("Config")

# The units in which a run's length can be given.
LENGTHS = ("steps", "tokens", "tokens_per_parameter", "seconds")
# Far above any real run. A slip such as 1e9 would otherwise fill the host's memory before any other check.
LIMITS = {
    "train.seq_len": 2**21,
    "train.batch_size": 2**16,
    "model.width": 2**16,
    "model.depth": 2**10,
    "model.vocab_size": 2**21,
}
# These name code to run, so they never come from a stored file.
RUNS_CODE = ("plugins", "eval.tasks", "eval.include_path")
MAX_TOKENS_PER_STEP = 2**28
MAX_SUBLAYERS = 2**11
MAX_EXPERTS = 2**12


def require_at_most(key: str, value: object, limit: int) -> None:
    require(not isinstance(value, int | float) or value <= limit, key, value, f"must be at most {limit:,}")


def _require_positive_if_set(prefix: str, config: object, *names: str) -> None:
    for name in names:
        if (value := getattr(config, name)) is not None:
            require_positive(f"{prefix}.{name}", value)


@dataclass(frozen=True)
class TrainConfig:
    steps: int | None = None  # optimizer steps
    tokens: int | None = None
    tokens_per_parameter: float | None = None  # per active parameter
    seconds: float | None = None  # of training steps alone
    seq_len: int | None = None
    batch_size: int | None = None  # sequences per step
    micro_batch_size: int | str | None = None  # sequences per micro-batch, or auto for the most that fit
    recompute: list[str] = field(default_factory=list)  # the regions under activation checkpointing
    max_skipped_steps: int = 5  # this many non-finite steps in a row stop the run
    memory_cap_gib: float | None = None  # the most GPU memory that PyTorch may take
    take_turns: bool = False  # once compiled, take a lock on the device until the run ends

    @property
    def lengths(self) -> dict[str, float]:
        """Those of `LENGTHS` that are set."""
        return {name: value for name in LENGTHS if (value := getattr(self, name)) is not None}

    def check(self) -> None:
        numbers = (*LENGTHS, "seq_len", "batch_size", "max_skipped_steps", "memory_cap_gib")
        _require_positive_if_set("train", self, *numbers)
        if len(self.lengths) > 1:
            (first, value), (second, other), *_ = self.lengths.items()
            fix = f"and train.{first}={value} both set the run's length; give only one"
            require(False, f"train.{second}", other, fix)
        key, rows = "train.micro_batch_size", self.micro_batch_size
        if isinstance(rows, int):
            require_positive(key, rows)
            fix = f"must be at most train.batch_size={self.batch_size}"
            require(rows <= (self.batch_size or rows), key, rows, fix)
        else:
            require(rows in (None, "auto"), key, rows, "must be a number of sequences, or auto")


@dataclass(frozen=True)
class CompileConfig:
    mode: str = "auto"
    cuda_graphs: bool = True  # has no effect on a CPU

    def check(self) -> None:
        require_choice("compile.mode", self.mode, ("auto", "regional", "full", "none"))


@dataclass(frozen=True)
class EvalConfig:
    every: int | None = None  # steps; 0 for only at the end
    tokens: int | None = None  # the most held-out tokens to score
    sample: bool = True  # end the run with a few generated words
    sampling: str = "whole"  # documents as they fit `tokens`; or spread, for rows from all over them
    tasks: list[str] = field(default_factory=list)  # of lm-evaluation-harness
    tasks_every: int | None = None  # steps; 0 for only at the end, and None to follow `every`
    include_path: str | None = None  # a folder of the user's own tasks
    limit: int | None = None  # items of each task
    num_fewshot: int | None = None
    max_length: int | None = None  # tokens that a task reads at once; None is train.seq_len

    def check(self) -> None:
        for name in ("every", "tasks_every", "num_fewshot"):
            require_non_negative(f"eval.{name}", getattr(self, name) or 0)
        _require_positive_if_set("eval", self, "tokens", "limit", "max_length")
        require_choice("eval.sampling", self.sampling, ("whole", "spread"))
        for name in ("tasks_every", "include_path", "limit", "num_fewshot", "max_length"):
            value = getattr(self, name)
            require(
                value is None or bool(self.tasks), f"eval.{name}", value, "has no effect without eval.tasks"
            )


@dataclass(frozen=True)
class CheckpointConfig:
    every: int | None = None  # steps; 0 for only at the end
    keep: int = 3
    keep_every: int = 0  # steps between checkpoints that are never pruned; 0 for none
    before_decay: bool = True  # also keep the last step at a WSD schedule's peak

    def check(self) -> None:
        require_non_negative("checkpoint.every", self.every or 0)
        require_positive("checkpoint.keep", self.keep)
        require_non_negative("checkpoint.keep_every", self.keep_every)


@dataclass(frozen=True)
class LoggerConfig:
    name: str = "wandb"
    project: str = "hydralm"
    entity: str | None = None
    group: str | None = None
    health_every: int = 50  # steps between readings of the streams and the quantiser; 0 for none

    def check(self) -> None:
        require_choice("logger.name", self.name, ("wandb", "none"))
        require_non_negative("logger.health_every", self.health_every)


@dataclass(frozen=True)
class RunConfig:
    model: ModelConfig = field(default_factory=ModelConfig)
    kernels: KernelConfig = field(default_factory=KernelConfig)
    compile: CompileConfig = field(default_factory=CompileConfig)
    data: DataConfig = field(default_factory=DataConfig)
    task: TaskConfig = field(default_factory=TaskConfig)
    match: MatchConfig = field(default_factory=MatchConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    logger: LoggerConfig = field(default_factory=LoggerConfig)
    seed: int = 0
    device: str = "auto"
    run_dir: str | None = None  # without it, each launch gets a new folder under runs/
    init_from: str | None = None  # a run or an export, for its weights, architecture and tokenizer
    profile: bool = False
    plugins: list[str] = field(default_factory=list)  # modules to import, for the mixers that they register
    branch_from: str | None = (
        None  # a run or a checkpoint, to go on from with its optimizer and data position
    )

    def get(self, key: str) -> Any:
        """The value at a dotted key."""
        value: Any = self
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else getattr(value, name)
        return value

    def check(self) -> None:
        for setting in fields(self):
            if hasattr(section := getattr(self, setting.name), "check"):
                section.check()
        self._check_limits()
        require(0 <= self.seed < 2**32, "seed", self.seed, f"must be from 0 to {2**32 - 1}")
        require_choice("device", self.device, ("auto", "cpu", "cuda"))
        regions = [
            *LETTERS.values(),
            *(n for s in self.model.specs().values() for n in (s.type_name, s.region)),
        ]
        for region in self.train.recompute:
            require_choice("train.recompute", region, dict.fromkeys(regions))
        for op, backend in self.kernels.plugins.items():
            from hydralm.kernels.registry import OPS  # imports PyTorch, as the op's plugin has

            require(op in OPS, f"kernels.{op}", backend, f"names no op. The ops are: {', '.join(OPS)}")
        for name, named_set in self.data.validation.items():
            fix = "cannot be scored by a model of a synthetic task"
            require(self.task.name is None, f"data.validation.{name}", named_set.path, fix)
        if self.match.by == "time":
            fix = "needs the time that each arm gets: set train.seconds"
            require(self.train.seconds is not None, "match.by", "time", fix)
        if self.compile.mode == "full" and self.model.streams.recompute:
            fix = "works between compiled layers; use compile=regional"
            require(False, "model.streams.recompute", True, fix)

    def _check_limits(self) -> None:
        for key, limit in LIMITS.items():
            require_at_most(key, self.get(key), limit)
        tokens = (self.train.batch_size or 1) * (self.train.seq_len or 1)
        require_at_most("train.batch_size × train.seq_len", tokens, MAX_TOKENS_PER_STEP)
        require_at_most("len(model.pattern)", len(self.model.pattern), MAX_SUBLAYERS)
        for key, settings in self.model.expert_settings().items():
            require_at_most(f"{key}.experts", settings.experts, MAX_EXPERTS)


def with_changes(config: Config, changes: Mapping[str, object]) -> Config:
    """A copy with these values at these dotted keys."""
    section: Any = config
    for key, value in changes.items():
        name, _, rest = key.partition(".")
        is_dict = isinstance(section, dict)
        if rest:
            value = with_changes(section[name] if is_dict else getattr(section, name), {rest: value})
        section = section | {name: value} if is_dict else dataclasses.replace(section, **{name: value})
    return section
