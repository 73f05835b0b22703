"""The settings under `optim`."""

from dataclasses import dataclass, field

from hydralm.common.settings import require, require_choice, require_non_negative, require_positive


def _require_below_one(key: str, value: float | None) -> None:
    require(value is None or 0 <= value < 1, key, value, "must be at least 0 and less than 1")


@dataclass(frozen=True)
class RoleConfig:
    """Multiples of `optim.lr` and `optim.weight_decay`, which are those of the matrices."""

    lr: float | None = 1.0  # for the embedding, None follows its initial size
    weight_decay: float = 1.0


@dataclass(frozen=True)
class RolesConfig:
    embedding: RoleConfig = field(default_factory=RoleConfig)
    table: RoleConfig = field(default_factory=RoleConfig)  # value and n-gram embeddings
    head: RoleConfig = field(default_factory=RoleConfig)
    router: RoleConfig = field(default_factory=RoleConfig)
    streams: RoleConfig = field(default_factory=RoleConfig)  # what computes the dynamic streams' maps
    small: RoleConfig = field(default_factory=RoleConfig)  # gains, biases and the like

    def of(self, kind: str) -> RoleConfig:
        return RoleConfig() if kind == "matrix" else getattr(self, kind)


@dataclass(frozen=True)
class MuonConfig:
    split: bool = False  # orthogonalise the logical parts of a fused matrix separately
    polynomial: str = "newton_schulz"
    beta2: float | None = None  # NorMuon's second moment for each row
    cautious: bool = False  # decay only where the update and the weight agree in sign
    decay_schedule: str = "constant"  # or cosine, on which weight decay falls to zero
    momentum_start: float = 0.85
    momentum_warmup_steps: int = 0  # over which it rises to `optim.momentum`

    def check(self) -> None:
        require_choice("optim.muon.polynomial", self.polynomial, ("newton_schulz", "polar_express"))
        require_choice("optim.muon.decay_schedule", self.decay_schedule, ("constant", "cosine"))
        _require_below_one("optim.muon.beta2", self.beta2)
        _require_below_one("optim.muon.momentum_start", self.momentum_start)
        require_non_negative("optim.muon.momentum_warmup_steps", self.momentum_warmup_steps)


@dataclass(frozen=True)
class OptimConfig:
    name: str = "adamw"
    lr: float | None = None
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    momentum: float = 0.95  # Muon's
    weight_decay: float | None = 0.1
    clip_norm: float | None = 1.0  # null for no clipping
    schedule: str = "cosine"
    warmup_steps: int | None = None
    decay_fraction: float = 0.2  # the part of a WSD run that decays
    final_lr_fraction: float = 0.1
    roles: RolesConfig = field(default_factory=RolesConfig)
    muon: MuonConfig = field(default_factory=MuonConfig)
    tables: str = "adamw"  # or rmsprop, by rows

    def by_rmsprop(self, kind: str, axes: int) -> bool:
        return self.tables == "rmsprop" and kind == "table" and axes == 2

    def check(self) -> None:
        require_choice("optim.name", self.name, ("adamw", "muon"))
        require_choice("optim.tables", self.tables, ("adamw", "rmsprop"))
        require_choice("optim.schedule", self.schedule, ("cosine", "wsd"))
        for name in ("lr", "eps", "clip_norm"):
            if (value := getattr(self, name)) is not None:
                require_positive(f"optim.{name}", value)
        require_non_negative("optim.weight_decay", self.weight_decay or 0)
        require_non_negative("optim.warmup_steps", self.warmup_steps or 0)
        for name in ("beta1", "beta2", "momentum"):
            _require_below_one(f"optim.{name}", getattr(self, name))
        for name in ("decay_fraction", "final_lr_fraction"):
            value = getattr(self, name)
            require(0 <= value <= 1, f"optim.{name}", value, "must be from 0 to 1")
        for kind, role in vars(self.roles).items():
            for name, multiple in vars(role).items():
                key, has_rule = f"optim.roles.{kind}.{name}", (kind, name) == ("embedding", "lr")
                require(multiple is not None or has_rule, key, multiple, "must be a number")
                require_non_negative(key, multiple or 0)
        self.muon.check()
