"""Megatron's `MambaLayer`: around our own slots, and around a mixer in someone else's Megatron model."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from hydralm.kernels.documents import ids_from_cu_seqlens

# Before 0.21, importing Megatron reads `torch.jit.script`, which PyTorch 2.16 lacks. It never calls it.
with warnings.catch_warnings(), patch("torch.jit.script", getattr(torch.jit, "script", None), create=True):
    # It reports that Transformer Engine and Apex are missing. We use neither.
    warnings.simplefilter("ignore")
    from megatron.core import parallel_state
    from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
    from megatron.core.transformer.identity_op import IdentityOp
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.torch_norm import WrappedTorchNorm
    from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = [
    "MambaLayer",
    "MixerAdapter",
    "ModuleSpec",
    "PackedSeqParams",
    "layer_spec",
    "mamba_layer",
    "parallel_state",
]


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


def mamba_layer(
    norm: nn.Module, mixer: nn.Module, write: Callable[..., Any], width: int, dtype: torch.dtype
) -> MambaLayer:
    """A stock layer that runs `write(mixer(norm(x), ...), x, dropout)` on x [seq, batch, hidden]."""
    config = TransformerConfig(
        num_layers=1,
        num_attention_heads=1,
        hidden_size=width,
        hidden_dropout=0.0,
        cuda_graph_scope=[],  # its default warns that it is deprecated
        params_dtype=dtype,  # the layer casts its input to this
    )
    # Megatron would build the modules from specs. They exist already, so they replace its placeholders.
    slots = MambaLayerSubmodules(norm=IdentityOp, mixer=IdentityOp, mamba_bda=lambda training, fused: write)
    # All keep the same `layer_number`: later releases read it in `forward`, so each would get its own graph.
    layer = MambaLayer(config, slots, pg_collection=ProcessGroupCollection())
    layer.norm, layer.mixer = norm, mixer
    # By default the write runs with gradients on, even under `no_grad`.
    layer.bias_dropout_add_exec_handler = nullcontext
    return layer
