"""Everything that knows Megatron's conventions: [seq, batch, hidden], spec slots and packed sequences.

A `MambaLayer` runs `mamba_bda(mixer(norm(x)), x)`. Our streams fit those three slots without a
subclass: `norm` reads them, `mixer` hands the read's maps along, and `mamba_bda` writes them.
"""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hydralm.kernels.documents import ids_from_cu_seqlens
from hydralm.model.router import Routing
from hydralm.model.streams import HyperConnection

with warnings.catch_warnings():
    # It reports that Transformer Engine and Apex are missing. We use neither.
    warnings.simplefilter("ignore")
    from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.torch_norm import WrappedTorchNorm
    from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = ["MixerAdapter", "layer_spec"]


@dataclass
class PackedDocuments(PackedSeqParams):
    """Boundaries as ids of a fixed shape: unlike `cu_seqlens`, a new batch never means a new graph."""

    doc_ids: Tensor | None = None


class MixerAdapter(nn.Module):
    """Puts any [batch, seq, hidden] module in the mixer slot of a `MambaLayer`.

    `build(hidden_size)` makes the module. It is called as `module(x)`, or as `module(x, doc_ids)` when
    the layer is given `packed_seq_params`.
    """

    def __init__(
        self, config: TransformerConfig, d_model: int, *, build: Callable[[int], nn.Module], **_: Any
    ) -> None:
        super().__init__()
        if config.sequence_parallel or config.context_parallel_size > 1:
            raise ValueError("a mixer needs whole sequences: turn sequence and context parallelism off")
        self.module = build(d_model)

    def forward(
        self, hidden: Tensor, inference_context: Any = None, packed_seq_params: PackedSeqParams | None = None
    ) -> tuple[Tensor, None]:
        if inference_context is not None:
            raise NotImplementedError("hydralm's mixers do not take Megatron's inference contexts")
        x = hidden.transpose(0, 1)
        if packed_seq_params is None:
            return self.module(x).transpose(0, 1), None
        padded = packed_seq_params.cu_seqlens_q_padded
        doc_ids = ids_from_cu_seqlens(
            packed_seq_params.cu_seqlens_q if padded is None else padded, *x.shape[:2]
        )
        return self.module(x, doc_ids).transpose(0, 1), None


def layer_spec(build: Callable[[int], nn.Module]) -> ModuleSpec:
    """A stock `MambaLayer`, with Megatron's own norm and residual, around the module `build(hidden_size)`."""
    slots = MambaLayerSubmodules(
        norm=WrappedTorchNorm,
        mixer=ModuleSpec(module=MixerAdapter, params={"build": build}),
        mamba_bda=get_bias_dropout_add,
    )
    return ModuleSpec(module=MambaLayer, submodules=slots)


class LayerOutput(NamedTuple):
    """Losses and counts leave by this value: in a buffer, recomputation would count them twice."""

    streams: Tensor
    routing: Routing | None
    update: Tensor  # detached, like the maps: what it takes to write these streams again
    maps: tuple[Tensor, ...]


class _ReadSlot(nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, *, junction: HyperConnection) -> None:
        super().__init__()
        self.width = hidden_size
        self.junction = junction

    def forward(self, hidden: Tensor) -> tuple[Tensor, Any, HyperConnection]:
        streams = hidden.transpose(0, 1).unflatten(2, (-1, self.width))
        return *self.junction.read(streams), self.junction


class _MixerSlot(nn.Module):
    def __init__(self, config: TransformerConfig, *, mixer: nn.Module, **_: Any) -> None:
        super().__init__()
        self.module = mixer

    def forward(
        self,
        read: tuple[Tensor, Any, HyperConnection],
        inference_context: Any,
        packed_seq_params: PackedDocuments,
    ) -> tuple[Tensor, Routing | None, Any, HyperConnection]:
        x, carry, junction = read
        state = () if inference_context is None else (inference_context,)
        result = self.module(x, packed_seq_params.doc_ids, *state)
        update, routing = result if isinstance(result, tuple) else (result, None)
        return update, routing, carry, junction


def _write_slot(training: bool, fused: bool) -> Callable[..., LayerOutput]:
    return _write


def _write(
    mixed: tuple[Tensor, Routing | None, Any, HyperConnection], residual: Tensor, dropout: float
) -> LayerOutput:
    update, routing, carry, junction = mixed
    # Not in Megatron's layout: compiled code would copy the gradient of a transposed output.
    streams = junction.write(carry, update)
    return LayerOutput(streams, routing, update.detach(), tuple(part.detach() for part in carry.maps))


def build_layer(
    junction: HyperConnection, mixer: nn.Module, width: int, dtype: torch.dtype, index: int
) -> MambaLayer:
    config = TransformerConfig(
        num_layers=1,
        num_attention_heads=1,
        hidden_size=width,
        hidden_dropout=0.0,
        cuda_graph_scope=[],  # its default warns that it is deprecated
        params_dtype=dtype,  # the layer casts its input to this
    )
    slots = MambaLayerSubmodules(
        norm=ModuleSpec(module=_ReadSlot, params={"junction": junction}),
        mixer=ModuleSpec(module=_MixerSlot, params={"mixer": mixer}),
        mamba_bda=_write_slot,
    )
    layer = MambaLayer(config, slots, layer_number=index + 1, pg_collection=ProcessGroupCollection())
    # By default the write runs with gradients on, even under `no_grad`.
    layer.bias_dropout_add_exec_handler = nullcontext
    return layer


def junction_of(layer: MambaLayer) -> HyperConnection:
    return layer.norm.junction


def mixer_of(layer: MambaLayer) -> Any:
    return layer.mixer.module


def run_layer(layer: MambaLayer, streams: Tensor, doc_ids: Tensor | None, state: Any = None) -> LayerOutput:
    """Streams go in and come out as [batch, seq, n, width]. Megatron's layout is only a view of them."""
    packing = PackedDocuments(doc_ids=doc_ids)
    hidden = streams.flatten(2).transpose(0, 1)
    return layer(hidden, inference_context=state, packed_seq_params=packing)
