"""The architecture, and the backend of each op."""

from dataclasses import dataclass, field

from hydralm.common.settings import require, require_choice, require_positive
from hydralm.model.mixers.attention import AttentionConfig
from hydralm.model.mixers.m2rnn import M2RNNConfig
from hydralm.model.mixers.mamba3 import Mamba3Config
from hydralm.model.mixers.mlp import MLPConfig
from hydralm.model.mixers.moe import MoEConfig
from hydralm.model.norm import NORM_KINDS
from hydralm.model.registry import MIXERS
from hydralm.model.streams import StreamsConfig

__all__ = ["KernelConfig", "ModelConfig"]


@dataclass
class ModelConfig:
    name: str = "custom"
    pattern: str = "MEMEREMEME*E"
    width: int = 384
    vocab_size: int = 8192
    norm: str = "rmsnorm"
    streams: StreamsConfig = field(default_factory=StreamsConfig)
    mamba: Mamba3Config = field(default_factory=Mamba3Config)
    m2rnn: M2RNNConfig = field(default_factory=M2RNNConfig)
    attention: AttentionConfig = field(default_factory=AttentionConfig)
    moe: MoEConfig = field(default_factory=MoEConfig)
    mlp: MLPConfig = field(default_factory=MLPConfig)

    def check(self) -> None:
        letters = ", ".join(f"{letter} ({kind.name})" for letter, kind in MIXERS.items())
        require(bool(self.pattern), "model.pattern", self.pattern, f"is empty; use the letters {letters}")
        for letter in self.pattern:
            fix = f"has the unknown letter {letter!r}; use {letters}"
            require(letter in MIXERS, "model.pattern", self.pattern, fix)
        require_positive("model.width", self.width)
        require_positive("model.vocab_size", self.vocab_size)
        require_choice("model.norm", self.norm, NORM_KINDS)
        self.streams.check(self.width)
        for letter in dict.fromkeys(self.pattern):
            getattr(self, MIXERS[letter].name).check(self.width)


@dataclass
class KernelConfig:
    mhc: str = "auto"
    mamba3: str = "auto"
    m2rnn: str = "auto"
    experts: str = "auto"
    loss: str = "auto"
