"""The language model: an embedding, one Megatron layer for each letter of the pattern, and a head."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hydralm.kernels import loss
from hydralm.kernels.backend import Choice
from hydralm.kernels.hardware import gpu_of
from hydralm.model.config import KernelConfig, ModelConfig
from hydralm.model.megatron import MambaLayer, build_layer, junction_of, mixer_of, run_layer
from hydralm.model.norm import Norm
from hydralm.model.registry import MIXERS
from hydralm.model.router import Routing
from hydralm.model.streams import StreamRecomputation, expand_streams, make_collapse, make_junction

__all__ = ["HydraLM"]

Module = TypeVar("Module", bound=nn.Module)

EMBEDDING_STD = 0.1
HEAD_STD = 0.02


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=EMBEDDING_STD)


class Head(nn.Module):
    """From the last streams to logits or, given targets, straight to their summed loss."""

    def __init__(self, config: ModelConfig, kernels: KernelConfig) -> None:
        super().__init__()
        self.backend = kernels.loss
        norm = Norm(config.width, config.norm)
        self.collapse = make_collapse(config.width, config.streams, norm, backend=kernels.mhc)
        self.weight = nn.Parameter(torch.empty(config.vocab_size, config.width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.collapse.reset_parameters()
        nn.init.normal_(self.weight, std=HEAD_STD)

    def kernel_choices(self, device: torch.device, dtype: torch.dtype) -> dict[str, Choice]:
        return {"loss": loss.select_backend(self.backend, device, dtype)}

    def forward(self, streams: Tensor, targets: Tensor | None = None) -> Tensor:
        hidden = self.collapse(streams)
        if targets is None:
            return F.linear(hidden, self.weight.to(hidden.dtype))
        return loss.head_cross_entropy(hidden.flatten(0, 1), self.weight, targets.flatten(), self.backend)


class Trunk(NamedTuple):
    streams: Tensor  # [batch, seq, n, width], after the last layer
    routing: list[Routing]  # one for each MoE layer
    maps: list[tuple[Tensor, ...]]  # how each layer read and wrote the streams


class HydraLM(nn.Module):
    """Parameters are fp32, and `dtype` is the precision of the activations."""

    def __init__(
        self, config: ModelConfig, kernels: KernelConfig | None = None, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        config.check()
        kernels = kernels or KernelConfig()
        self.config = config
        self.dtype = dtype
        self.embedding = Embedding(config.vocab_size, config.width)
        self.layers = nn.ModuleList(self._layer(index, kernels) for index in range(len(config.pattern)))
        self.head = Head(config, kernels)

    def _layer(self, index: int, kernels: KernelConfig) -> MambaLayer:
        config = self.config
        kind = MIXERS[config.pattern[index]]
        backend = {} if kind.op is None else {"backend": getattr(kernels, kind.op)}
        branches = len(config.pattern)
        mixer = kind.module(config.width, getattr(config, kind.name), residual_branches=branches, **backend)
        norm = Norm(config.width, config.norm)
        junction = make_junction(config.width, config.streams, norm, backend=kernels.mhc, index=index)
        return build_layer(junction, mixer, config.width, self.dtype, index)

    def forward(
        self, tokens: Tensor, doc_ids: Tensor | None = None, state: Sequence[Any] | None = None
    ) -> Tensor:
        """Logits [batch, seq, vocabulary]. Nothing crosses a change in `doc_ids`, int32 [batch, seq].

        With a `state` from `new_state`, each row continues from it, and it is advanced in place.
        """
        return self.head(self.trunk(tokens, doc_ids, state).streams)

    def loss(
        self, tokens: Tensor, targets: Tensor, doc_ids: Tensor | None = None
    ) -> tuple[Tensor, list[Routing]]:
        """The cross-entropy summed over the targets that are not -100, and what each router did."""
        trunk = self.trunk(tokens, doc_ids)
        return self.head(trunk.streams, targets), trunk.routing

    def first_streams(self, tokens: Tensor) -> Tensor:
        return expand_streams(self.embedding(tokens).to(self.dtype), self.config.streams)

    def trunk(
        self, tokens: Tensor, doc_ids: Tensor | None = None, state: Sequence[Any] | None = None
    ) -> Trunk:
        streams = self.first_streams(tokens)
        recomputation = StreamRecomputation(len(self.layers), enabled=self.config.streams.recompute)
        routing, maps = [], []
        for index, layer in enumerate(self.layers):
            with recomputation.entering(streams):
                output = run_layer(layer, streams, doc_ids, None if state is None else state[index])
            recomputation.record(junction_of(layer).write, output.maps, output.update)
            streams = output.streams
            maps.append(output.maps)
            if output.routing is not None:
                routing.append(output.routing)
        return Trunk(streams, routing, maps)

    def new_state(self, batch_size: int, max_len: int) -> list[Any]:
        """Empty decoding state for each layer. Only attention's grows with `max_len`."""
        return [
            mixer.new_state(batch_size, max_len, self.device, self.dtype)
            if hasattr(mixer, "new_state")
            else None
            for mixer in map(mixer_of, self.layers)
        ]

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def modules_of(self, kind: type[Module]) -> list[Module]:
        return [module for module in self.modules() if isinstance(module, kind)]

    def kernel_choices(self, device: torch.device) -> dict[str, Choice]:
        """The backend that each op of this model takes on `device`. Raises if a named one cannot run."""
        choices: dict[str, Choice] = {}
        for part in (part for *_, parts in self._units() for part in parts):
            if hasattr(part, "kernel_choices"):
                choices |= part.kernel_choices(device, self.dtype)
        return choices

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
            yield name, unit

    def _units(self) -> Iterator[tuple[str, nn.Module, list[Any]]]:
        yield "embedding", self.embedding, [self.embedding]
        for index, layer in enumerate(self.layers):
            yield f"layers.{index}", layer, [junction_of(layer), mixer_of(layer)]
        yield "head", self.head, [self.head]


def meta_model(config: ModelConfig, kernels: KernelConfig, device: torch.device) -> HydraLM:
    """A model without memory, in the precision that `device` computes in."""
    has_bf16 = device.type == "cuda" and gpu_of(device).capability >= (8, 0)
    with torch.device("meta"):
        return HydraLM(config, kernels, torch.bfloat16 if has_bf16 else torch.float32)


def derived_seed(seed: int, purpose: str) -> int:
    """32 bits, since the CPU's generator ignores the rest."""
    return zlib.crc32(f"{seed} {purpose}".encode())
