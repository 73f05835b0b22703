"""Every setting of a run. Those left as None get a default that suits the device and the model."""

from dataclasses import dataclass, field, fields

from hydralm.common.settings import require, require_choice, require_non_negative, require_positive
from hydralm.config.match import MatchConfig
from hydralm.data import DataConfig
from hydralm.model.config import KernelConfig, ModelConfig
from hydralm.model.registry import MIXERS
from hydralm.tasks import TaskConfig


def _require_positive_if_set(prefix: str, config: object, *names: str) -> None:
    for name in names:
        if (value := getattr(config, name)) is not None:
            require_positive(f"{prefix}.{name}", value)


@dataclass
class TrainConfig:
    steps: int | None = None  # optimizer steps
    tokens: int | None = None  # a budget, in place of steps
    seq_len: int | None = None
    batch_size: int | None = None  # sequences a step
    micro_batch_size: int | str | None = None  # sequences a pass, or auto for the most that fit
    recompute: list[str] = field(default_factory=list)  # regions to run again in the backward pass
    max_skipped_steps: int = 5  # this many non-finite steps in a row stop the run
    memory_cap_gib: float | None = None  # the most GPU memory that PyTorch may take
    take_turns: bool = False  # after the first step, wait for the other runs on this device that set it

    def check(self) -> None:
        numbers = ("steps", "tokens", "seq_len", "batch_size", "max_skipped_steps", "memory_cap_gib")
        _require_positive_if_set("train", self, *numbers)
        fix = f"and train.steps={self.steps} both set the run's length; give only one"
        require(self.tokens is None or self.steps is None, "train.tokens", self.tokens, fix)
        key, rows = "train.micro_batch_size", self.micro_batch_size
        if isinstance(rows, int):
            require_positive(key, rows)
            require(
                rows <= (self.batch_size or rows),
                key,
                rows,
                f"must be at most train.batch_size={self.batch_size}",
            )
        else:
            require(rows in (None, "auto"), key, rows, "must be a number of sequences, or auto")
        for region in self.recompute:
            require_choice("train.recompute", region, [kind.name for kind in MIXERS.values()])


@dataclass
class OptimConfig:
    name: str = "adamw"
    lr: float | None = None
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    momentum: float = 0.95  # Muon's
    weight_decay: float = 0.1
    clip_norm: float | None = 1.0  # null for no clipping
    schedule: str = "cosine"
    warmup_steps: int | None = None
    decay_fraction: float = 0.2  # the part of a WSD run that decays
    final_lr_fraction: float = 0.1

    def check(self) -> None:
        require_choice("optim.name", self.name, ("adamw", "muon"))
        require_choice("optim.schedule", self.schedule, ("cosine", "wsd"))
        _require_positive_if_set("optim", self, "lr", "eps", "clip_norm")
        require_non_negative("optim.weight_decay", self.weight_decay)
        require_non_negative("optim.warmup_steps", self.warmup_steps or 0)
        for name in ("beta1", "beta2", "momentum"):
            value = getattr(self, name)
            require(0 <= value < 1, f"optim.{name}", value, "must be at least 0 and less than 1")
        for name in ("decay_fraction", "final_lr_fraction"):
            value = getattr(self, name)
            require(0 <= value <= 1, f"optim.{name}", value, "must be from 0 to 1")


@dataclass
class CompileConfig:
    mode: str = "auto"
    cuda_graphs: bool = True  # has no effect on a CPU

    def check(self) -> None:
        require_choice("compile.mode", self.mode, ("auto", "regional", "full", "none"))


@dataclass
class ParallelConfig:
    ep: int = 1  # ranks that split the experts
    shard: int | str = "all"  # ranks that split each weight: all, node, or a number; 1 replicates

    def check(self) -> None:
        require_positive("parallel.ep", self.ep)
        known = self.shard in ("all", "node") if isinstance(self.shard, str) else self.shard > 0
        require(known, "parallel.shard", self.shard, "must be all, node or a number of ranks")


@dataclass
class EvalConfig:
    every: int | None = None  # steps; 0 for only at the end
    tokens: int | None = None  # the most held-out tokens to score
    sample: bool = True  # end the run with a few generated words

    def check(self) -> None:
        require_non_negative("eval.every", self.every or 0)
        _require_positive_if_set("eval", self, "tokens")


@dataclass
class CheckpointConfig:
    every: int | None = None  # steps; 0 for only at the end
    keep: int = 3

    def check(self) -> None:
        require_non_negative("checkpoint.every", self.every or 0)
        require_positive("checkpoint.keep", self.keep)


@dataclass
class LoggerConfig:
    name: str = "wandb"
    project: str = "hydralm"
    entity: str | None = None
    group: str | None = None
    health_every: int = 50  # steps between readings of the streams and the quantiser; 0 for none

    def check(self) -> None:
        require_choice("logger.name", self.name, ("wandb", "none"))
        require_non_negative("logger.health_every", self.health_every)


@dataclass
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

    def check(self) -> None:
        for setting in fields(self):
            if hasattr(section := getattr(self, setting.name), "check"):
                section.check()
        require(0 <= self.seed < 2**32, "seed", self.seed, f"must be from 0 to {2**32 - 1}")
        require_choice("device", self.device, ("auto", "cpu", "cuda"))
        if self.compile.mode == "full" and self.model.streams.recompute:
            fix = "works between compiled layers; use compile=regional"
            require(False, "model.streams.recompute", True, fix)
