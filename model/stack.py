"""The language model: an embedding, one sublayer for each letter of the pattern, and a head."""

import inspect
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from hydralm.kernels import mhc
from hydralm.kernels.backend import Choice
from hydralm.kernels.hardware import gpu_of
from hydralm.kernels.registry import OPS
from hydralm.model.config import KernelConfig, MixerSpec, ModelConfig
from hydralm.model.embedding import Embedding
from hydralm.model.expert_bank import ExpertBank
from hydralm.model.head import Head
from hydralm.model.megatron import MambaLayer
from hydralm.model.mixer import Mixer
from hydralm.model.norm import Norm
from hydralm.model.roles import roles_of
from hydralm.model.streams import (
    PendingWrite,
    StreamRecomputation,
    Streams,
    make_hyper_connection,
    with_empty_write,
)
from hydralm.model.sublayer import (
    Context,
    Mix,
    SublayerOutput,
    build_sublayer,
    connection_of,
    mixer_of,
    run_sublayer,
)

__all__ = ["HydraLM"]

Module = TypeVar("Module", bound=nn.Module)
Last = TypeVar("Last", bound=Streams)
Run = Callable[[MambaLayer, Streams, Context, Any], SublayerOutput]


class Trunk(NamedTuple, Generic[Last]):
    streams: Last  # [batch, seq, n, width], after the last layer
    stats: list[Any]  # of each mixer that has some, such as a router's loads
    maps: list[tuple[Tensor, ...]]  # how each layer read and wrote the streams
    table: Tensor | None  # the embedding's, for a tied head


class HydraLM(nn.Module):
    """Parameters are fp32, and `dtype` is the precision of the activations."""

    def __init__(
        self, config: ModelConfig, kernels: KernelConfig | None = None, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        config.check()
        self.config, self.kernels, self.dtype = config, kernels or KernelConfig(), dtype
        std = config.init.head_std if config.embedding.tied else config.init.embedding_std
        self.embedding = Embedding(
            config.vocab_size, config.width, config.embedding, config.streams, dtype, std
        )
        specs = config.specs()
        self.layers = nn.ModuleList(
            self._sublayer(i, specs[letter]) for i, letter in enumerate(config.pattern)
        )
        self.head = Head(config, self.kernels)
        # A checkpointed layer keeps its inputs, and with a pending write those would be more.
        self.may_defer_writes = True

    def _sublayer(self, index: int, spec: MixerSpec) -> MambaLayer:
        config = self.config
        backend = self.kernels.backend_of(spec.mixer.op) if spec.mixer.op else None
        mixer = build_mixer(spec, config, backend)
        self._scale_outputs(mixer)
        norm = Norm(config.width, config.norm)
        connection = make_hyper_connection(
            config.width, config.streams, norm, backend=self.kernels.mhc, index=index
        )
        mix = Mix(mixer, config.vocab_size, embedding_skip=config.pattern[index] in config.embedding.skip)
        return build_sublayer(connection, mix, self.dtype)

    def forward(
        self, tokens: Tensor, doc_ids: Tensor | None = None, state: Sequence[Any] | None = None
    ) -> Tensor:
        """Logits [batch, seq, vocabulary]. Nothing crosses a change in `doc_ids`, int32 [batch, seq].

        With a `state` from `new_state`, each row continues from it, and it is advanced in place.
        """
        trunk = self.walk(tokens, doc_ids, state)
        return self.head(trunk.streams, None, trunk.table)

    def loss(
        self, tokens: Tensor, targets: Tensor, doc_ids: Tensor | None = None
    ) -> tuple[Tensor, list[Any]]:
        """The cross-entropy summed over the targets that are not -100, and the mixers' stats."""
        trunk = self.walk(tokens, doc_ids)
        return self.head(trunk.streams, targets, trunk.table), trunk.stats

    def trunk(
        self, tokens: Tensor, doc_ids: Tensor | None = None, state: Sequence[Any] | None = None
    ) -> Trunk[Tensor]:
        """All but the head, with the last write done."""
        streams, stats, maps, table = self.walk(tokens, doc_ids, state)
        return Trunk(self.written(streams), stats, maps, table)

    def walk(
        self,
        tokens: Tensor,
        doc_ids: Tensor | None = None,
        state: Sequence[Any] | None = None,
        *,
        run: Run = run_sublayer,
    ) -> Trunk[Streams]:
        """The one walk through the layers. `run` lets a caller watch or compile each."""
        *layer_states, history = state or [None] * (len(self.layers) + 1)
        first, embedding, table = self.embedding(tokens, doc_ids, history)
        streams = self.first_streams(first)
        del first
        context = Context(doc_ids=doc_ids, tokens=tokens, embedding=embedding)
        recomputation = StreamRecomputation(len(self.layers), enabled=self.config.streams.recompute)
        stats, maps = [], []
        for layer, layer_state in zip(self.layers, layer_states, strict=True):
            with recomputation.entering(streams.streams if isinstance(streams, PendingWrite) else streams):
                output = run(layer, streams, context, layer_state)
            done = streams if isinstance(streams, PendingWrite) else output  # the write that this layer did
            assert done.update is not None
            recomputation.record(connection_of(layer).write, done.maps, done.update)
            streams = output.streams
            own = streams if isinstance(streams, PendingWrite) else output
            maps.append(tuple(part.detach() for part in own.maps))
            if output.stats is not None:
                stats.append(output.stats)
        return Trunk(streams, stats, maps, table)

    def first_streams(self, streams: Tensor) -> Streams:
        """The embedding's streams as the layers take them: with a write pending, if that saves a pass."""
        deferred = self.defers_writes(streams.device, streams.dtype)
        return with_empty_write(streams, self.config.streams) if deferred else streams

    def defers_writes(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether each sublayer leaves its write to the next one's read."""
        config = self.config.streams
        if not self.may_defer_writes or config.kind == "static":
            return False
        if config.kind == "none":
            return not config.recompute
        shape = device, dtype, config.n, self.config.width
        return self.config.norm == "rmsnorm" and mhc.fuses_writes(self.kernels.mhc, *shape)

    def written(self, streams: Streams) -> Tensor:
        return self.head.collapse.finish_write(streams) if isinstance(streams, PendingWrite) else streams

    def new_state(self, batch_size: int, max_len: int) -> list[Any]:
        """Empty decoding state for each layer, and last for the embedding. Only attention's grows."""
        states = [mixer.new_state(batch_size, max_len, self.device, self.dtype) for mixer in self.mixers]
        return [*states, self.embedding.new_state(batch_size)]

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    @property
    def mixers(self) -> list[Mixer]:
        return [mixer_of(layer) for layer in self.layers]

    def modules_of(self, kind: type[Module]) -> list[Module]:
        return [module for module in self.modules() if isinstance(module, kind)]

    def op_calls(self) -> list[tuple[str, dict[str, Any]]]:
        """Each op that the model calls, once for each shape that it calls it with."""
        config, streams = self.config, self.config.streams
        mixing = {"n": streams.n, "width": config.width, "kind": streams.kind, "norm": config.norm}
        calls = [] if streams.kind == "none" else [("mhc", mixing | {"iterations": streams.iterations})]
        for mixer in self.mixers:
            if mixer.op and (call := (mixer.op, mixer.op_shape())) not in calls:
                calls.append(call)
        return [
            *calls,
            ("loss", {"width": config.width, "vocab_size": config.vocab_size, "cap": config.logit_cap}),
        ]

    def kernel_choices(self, device: torch.device) -> dict[str, Choice]:
        """The backend that each op of this model takes on `device`. Raises if a named one cannot run."""
        return {
            op: OPS[op].select(self.kernels.backend_of(op), device, self.dtype, shape)
            for op, shape in self.op_calls()
        }

    def initialise(self, device: torch.device, seed: int) -> None:
        """Give a model built on the meta device its memory and its initial weights."""
        for _ in self.initialised_units(device, seed):
            pass

    def initialised_units(self, device: torch.device, seed: int) -> Iterator[tuple[str, nn.Module]]:
        """Initialise the embedding, each layer and the head in turn, and yield each with its name.

        Each draws from its own seed, so that changing one layer leaves the others as they were.
        """
        for name, unit, parts in self._units():
            unit.to_empty(device=device)
            for number, part in enumerate(parts):
                torch.manual_seed(derived_seed(seed, f"{name} {number}"))
                part.reset_parameters()
                if isinstance(part, Mixer):
                    self._scale_outputs(part)
            yield name, unit

    def _units(self) -> Iterator[tuple[str, nn.Module, list[Any]]]:
        yield "embedding", self.embedding, [self.embedding]
        for index, layer in enumerate(self.layers):
            yield f"layers.{index}", layer, [connection_of(layer), mixer_of(layer), layer.mixer]
        yield "head", self.head, [self.head]

    def _scale_outputs(self, mixer: Mixer) -> None:
        for name, role in roles_of(mixer).items():
            if role.output:
                mixer.get_parameter(name).detach().mul_(self.config.init.output_scale)
        mixer.refresh()


def build_mixer(spec: MixerSpec, config: ModelConfig, backend: str | None = None) -> Mixer:
    options: dict[str, Any] = {} if backend is None else {"backend": backend}
    if "residual_branches" in inspect.signature(spec.mixer.__init__).parameters:
        options["residual_branches"] = len(config.pattern)
    return spec.mixer(config.width, spec.settings, **options)


def meta_model(config: ModelConfig, kernels: KernelConfig, device: torch.device) -> HydraLM:
    """A model without memory, in the precision that `device` computes in.

    Whoever changes its weights must then call `refresh` on its mixers.
    """
    has_bf16 = device.type == "cuda" and gpu_of(device).capability >= (8, 0)
    with torch.device("meta"):
        model = HydraLM(config, kernels, torch.bfloat16 if has_bf16 else torch.float32)
    for bank in model.modules_of(ExpertBank):
        bank.auto_repack = False
    return model


def derived_seed(seed: int, purpose: str) -> int:
    """32 bits, since the CPU's generator ignores the rest."""
    return zlib.crc32(f"{seed} {purpose}".encode())
