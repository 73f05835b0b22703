"""The architecture, and the backend of each op.

These defaults also fill in the keys that a stored config lacks, so they never change. Presets do.
"""

from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from hydralm.common.settings import (
    SettingError,
    parse_settings,
    require,
    require_choice,
    require_non_negative,
    require_positive,
)
from hydralm.kernels.choices import BACKENDS, MAX_STREAMS
from hydralm.model.mixers.config import AttentionConfig, M2RNNConfig, Mamba3Config, MLPConfig, MoEConfig
from hydralm.model.registry import BUILT_IN, MIXER_TYPES, mixer_type

if TYPE_CHECKING:
    from hydralm.model.mixer import Mixer

__all__ = ["KernelConfig", "MixerSpec", "ModelConfig"]

# Each of these types has a section of ModelConfig, whose settings are the defaults of all its letters.
LETTERS = {"M": "mamba", "R": "m2rnn", "*": "attention", "E": "moe", "-": "mlp"}
NORM_KINDS = ("rmsnorm", "layernorm")
MAX_ORDER = 8  # of an n-gram table
MAX_MATCH_WINDOW = 2**21
DEFAULT_ITERATIONS = {"static": 5, "dynamic": 20}
MAX_ITERATIONS = 50  # both backends unroll Sinkhorn when compiled


class MixerSpec(NamedTuple):
    """What one letter stands for."""

    type_name: str
    settings: Any  # a `mixer.Config`
    key: str  # under which the user sets them
    region: str

    @property
    def mixer(self) -> "type[Mixer]":
        return mixer_type(self.type_name)

    def is_among(self, names: Collection[str]) -> bool:
        return self.region in names or self.type_name in names


@dataclass
class StreamsConfig:
    kind: str = "static"  # static, dynamic or none
    n: int = 2  # ignored by kind none
    sinkhorn_iterations: int | None = None  # unset: 5 for static streams, 20 for dynamic ones
    recompute: bool = False  # rebuild most sublayers' streams in the backward pass

    @property
    def count(self) -> int:
        """How many streams each token carries."""
        return 1 if self.kind == "none" else self.n

    @property
    def iterations(self) -> int:
        return self.sinkhorn_iterations or DEFAULT_ITERATIONS[self.kind]

    def check(self, width: int) -> None:
        require_choice("model.streams.kind", self.kind, ("static", "dynamic", "none"))
        require(1 <= self.n <= MAX_STREAMS, "model.streams.n", self.n, f"must be from 1 to {MAX_STREAMS}")
        require(
            self.sinkhorn_iterations is None or 1 <= self.sinkhorn_iterations <= MAX_ITERATIONS,
            "model.streams.sinkhorn_iterations",
            self.sinkhorn_iterations,
            f"must be from 1 to {MAX_ITERATIONS}, or null for the default",
        )


@dataclass
class EmbeddingConfig:
    norm: bool = False  # an RMS norm without a gain, after the lookup
    tied: bool = False  # the head uses the embedding table
    skip: str = ""  # the letters that add a learned share of the embedding to their output
    ngram_orders: list[int] = field(default_factory=list)  # a hashed table for each: 2 is a bigram table
    ngram_rows: int = 65_536
    ngram_width: int = 64
    match_window: int = 0  # how far back to look for a match of the last tokens; 0 for no match embedding

    def check(self) -> None:
        known = all(2 <= order <= MAX_ORDER for order in self.ngram_orders)
        require(known, "model.embedding.ngram_orders", self.ngram_orders, f"must lie from 2 to {MAX_ORDER}")
        require_positive("model.embedding.ngram_rows", self.ngram_rows)
        require_positive("model.embedding.ngram_width", self.ngram_width)
        fits, fix = 0 <= self.match_window <= MAX_MATCH_WINDOW, f"must be from 0 to {MAX_MATCH_WINDOW:,}"
        require(fits, "model.embedding.match_window", self.match_window, fix)

    @property
    def reach(self) -> int:
        """How many earlier tokens a token's embedding depends on."""
        return max(self.match_window, max(self.ngram_orders, default=1) - 1)


@dataclass
class InitConfig:
    embedding_std: float = 0.1
    head_std: float = 0.02
    output_scale: float = 1.0  # multiplies the projections that write to the streams

    def check(self) -> None:
        require_positive("model.init.embedding_std", self.embedding_std)
        require_non_negative("model.init.head_std", self.head_std)
        require_non_negative("model.init.output_scale", self.output_scale)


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
    mixers: dict[str, dict[str, Any]] = field(default_factory=dict)  # by letter: a type and its settings
    embedding: EmbeddingConfig = field(default_factory=EmbeddingConfig)
    logit_cap: float | None = None  # logits become cap · tanh(logits / cap)
    init: InitConfig = field(default_factory=InitConfig)
    depth: int | None = None  # the presets `hydra` and `transformer` derive every size from it

    def specs(self) -> dict[str, MixerSpec]:
        """For each letter of the pattern, in the order of first use."""
        return {letter: self._spec(letter) for letter in dict.fromkeys(self.pattern)}

    def _spec(self, letter: str) -> MixerSpec:
        own, key = dict(self.mixers.get(letter, {})), f"model.mixers.{letter}"
        name, plugin = str(own.pop("type", LETTERS.get(letter, ""))), own.pop("plugin", None)
        if name not in BUILT_IN and name not in MIXER_TYPES:
            raise SettingError(self._unknown(letter, name, plugin))
        is_default = LETTERS.get(letter) == name
        if is_default and not own:
            return MixerSpec(name, getattr(self, name), f"model.{name}", name)
        if name in BUILT_IN:
            schema, shared = type(getattr(self, name)), asdict(getattr(self, name))
        else:
            schema, shared = MIXER_TYPES[name].Config, {}
        settings: Any = parse_settings(schema, shared | own, f"{key}.")
        return MixerSpec(name, settings, key, name if is_default else f"{name}_{letter}")

    def _unknown(self, letter: str, name: str, plugin: str | None) -> str:
        if letter not in self.mixers:
            letters = ", ".join(f"{known} ({kind})" for known, kind in LETTERS.items())
            fix = f"use {letters}, or define it: +model.mixers.{letter}={{type:TYPE}}"
            return f"model.pattern={self.pattern} has the unknown letter {letter!r}; {fix}."
        if plugin:
            fix = f"Install it, or add plugins=[{plugin}]."
            return f"The mixer {name} (letter {letter}) needs the plugin {plugin}, which is not loaded. {fix}"
        fix = f"Use one of {', '.join(BUILT_IN | MIXER_TYPES)}, or load its module with plugins=[MODULE]."
        return f"model.mixers.{letter}.type={name} is not a registered mixer. {fix}"

    def with_plugins_recorded(self) -> "ModelConfig":
        """With each plugin's module and all its settings spelled out, since its defaults may change."""
        recorded = {
            letter: {"type": spec.type_name, "plugin": spec.mixer.__module__, **asdict(spec.settings)}
            for letter, spec in self.specs().items()
            if spec.type_name not in LETTERS.values()
        }
        return replace(self, mixers=self.mixers | recorded)

    def expert_settings(self) -> dict[str, MoEConfig]:
        """Those of each letter with routed experts, by the key under which the user sets them."""
        specs = self.specs().values()
        return {spec.key: spec.settings for spec in specs if isinstance(spec.settings, MoEConfig)}

    def with_experts(self, changes: Callable[[MoEConfig], dict[str, Any]]) -> "ModelConfig":
        """With `changes(settings)` applied to each letter that has routed experts."""
        own = {
            letter: self.mixers[letter] | changes(spec.settings)
            for letter, spec in self.specs().items()
            if letter in self.mixers and isinstance(spec.settings, MoEConfig)
        }
        return replace(self, moe=replace(self.moe, **changes(self.moe)), mixers=self.mixers | own)

    def check(self) -> None:
        require(
            bool(self.pattern), "model.pattern", self.pattern, "is empty; give a letter for each sublayer"
        )
        for letter in self.mixers:
            require(len(letter) == 1, "model.mixers", letter, "must name one character of model.pattern")
        require_positive("model.width", self.width)
        require_positive("model.vocab_size", self.vocab_size)
        require_choice("model.norm", self.norm, NORM_KINDS)
        if self.logit_cap is not None:
            require_positive("model.logit_cap", self.logit_cap)
        self.streams.check(self.width)
        self.embedding.check()
        self.init.check()
        for spec in self.specs().values():
            try:
                if hasattr(spec.settings, "check"):
                    spec.settings.check(self.width)
            except SettingError as error:
                raise SettingError(str(error).replace(f"model.{spec.type_name}.", f"{spec.key}.")) from None


@dataclass
class KernelConfig:
    mhc: str = "auto"
    mamba3: str = "auto"
    m2rnn: str = "auto"
    experts: str = "auto"
    loss: str = "auto"
    attention: str = "auto"
    muon: str = "auto"
    mlp: str = "auto"
    rmsprop: str = "auto"
    others: str = "auto"  # for the ops of plugins
    plugins: dict[str, str] = field(default_factory=dict)  # exceptions to that, from `+kernels.OP=BACKEND`

    def check(self) -> None:
        for op, backends in BACKENDS.items():
            known = ("auto", "torch", *backends)
            fix = f"is not a backend of {op}. Use one of: {', '.join(known)}"
            require(getattr(self, op) in known, f"kernels.{op}", getattr(self, op), fix)

    def backend_of(self, op: str) -> str:
        return self.plugins.get(op) or getattr(self, op, self.others)
