"""One sublayer: read the residual streams through a norm, mix, and write the result back.

It is a stock Megatron `MambaLayer`, which runs `mamba_bda(mixer(norm(x)), x)`. `Read`, `Mix` and
`write` below fill those three slots.

Where it saves a pass over the streams, each sublayer leaves its write pending, for the next one's read to do.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hydralm.kernels.gradients import lookup
from hydralm.model.megatron import MambaLayer, PackedSeqParams, mamba_layer
from hydralm.model.mixer import Mixer
from hydralm.model.roles import Role
from hydralm.model.streams import Carry, HyperConnection, PendingWrite, Streams

INITIAL_EMBEDDING_SHARE = 0.1


@dataclass
class Context(PackedSeqParams):
    """What every sublayer of a forward pass is given beside the streams."""

    # Document boundaries as ids of a fixed shape. With `cu_seqlens`, a new batch would mean a new graph.
    doc_ids: Tensor | None = None
    tokens: Tensor | None = None
    embedding: Tensor | None = None


class Branch(NamedTuple):
    """The mixer's input, and then its output, with what it takes to write that to the streams."""

    x: Tensor
    carry: Carry
    connection: HyperConnection
    stats: Any = None


class Hidden(NamedTuple):
    """Takes a pending write through the layer, in the place of its hidden states."""

    pending: PendingWrite

    def to(self, dtype: torch.dtype) -> "Hidden":
        """The layer asks for the dtype that the streams have already."""
        return self


class SublayerOutput(NamedTuple):
    streams: Streams  # with a write pending, if they came with one
    stats: Any  # returned and not kept in a buffer, where activation checkpointing would count them twice
    # If the write is done: what it takes to do it again, detached.
    update: Tensor | None = None
    maps: tuple[Tensor, ...] = ()


class Read(nn.Module):
    def __init__(self, connection: HyperConnection) -> None:
        super().__init__()
        self.junction = connection  # the name under which checkpoints store it

    def forward(self, hidden: Tensor | Hidden) -> Branch:
        if isinstance(hidden, Hidden):
            x, carry = self.junction.write_and_read(hidden.pending)
        else:
            x, carry = self.junction.read(hidden.transpose(0, 1).unflatten(2, (-1, self.junction.width)))
        return Branch(x, carry, self.junction)


class Mix(nn.Module):
    def __init__(self, mixer: Mixer, vocab_size: int, embedding_skip: bool) -> None:
        super().__init__()
        self.module = mixer
        width = mixer.token_embedding_width
        self.token_embedding = nn.Parameter(torch.empty(vocab_size, width)) if width else None
        self.embedding_share = nn.Parameter(torch.empty(1)) if embedding_skip else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Of this module's own, not the mixer's."""
        if self.token_embedding is not None:
            nn.init.normal_(self.token_embedding, std=self.token_embedding.shape[1] ** -0.5)
        if self.embedding_share is not None:
            nn.init.constant_(self.embedding_share, INITIAL_EMBEDDING_SHARE)

    def parameter_roles(self) -> dict[str, Role]:
        return {} if self.token_embedding is None else {"token_embedding": Role("table")}

    def forward(self, branch: Branch, inference_context: Any, packed_seq_params: Any) -> Branch:
        x, context, options = branch.x, packed_seq_params, {}
        if inference_context is not None:
            options["state"] = inference_context
        if self.token_embedding is not None:
            options["token_embedding"] = lookup(context.tokens, self.token_embedding, x.dtype)
        casts = self.module.autocast and x.dtype == torch.bfloat16 and not x.is_meta
        # Autocast's cache of cast weights would outlive the capture of a CUDA graph.
        with torch.autocast(x.device.type, x.dtype, cache_enabled=False) if casts else nullcontext():
            result = self.module(x, context.doc_ids, **options)
        y, stats = result if isinstance(result, tuple) else (result, None)
        if self.embedding_share is not None:
            y = y + self.embedding_share * context.embedding
        return Branch(y.to(x.dtype), branch.carry, branch.connection, stats)


def write(branch: Branch, residual: Tensor | Hidden, dropout: float) -> SublayerOutput:
    if isinstance(residual, Hidden):
        # With a mixer's own strides, the next region would need a graph for each kind of sublayer before it.
        pending = PendingWrite(branch.carry.streams, branch.x.contiguous(), branch.carry.maps)
        return SublayerOutput(pending, branch.stats)
    # Not in Megatron's layout: compiled code would copy the gradient of a transposed output.
    streams = branch.connection.write(branch.carry, branch.x)
    maps = tuple(part.detach() for part in branch.carry.maps)
    return SublayerOutput(streams, branch.stats, branch.x.detach(), maps)


def build_sublayer(connection: HyperConnection, mix: Mix, dtype: torch.dtype) -> MambaLayer:
    return mamba_layer(Read(connection), mix, write, connection.width, dtype)


def run_sublayer(layer: MambaLayer, streams: Streams, context: Context, state: Any = None) -> SublayerOutput:
    """Streams go in and come out as [batch, seq, n, width]. Megatron's layout is only a view of them."""
    hidden = Hidden(streams) if isinstance(streams, PendingWrite) else streams.flatten(2).transpose(0, 1)
    return layer(hidden, inference_context=state, packed_seq_params=context)


def connection_of(layer: MambaLayer) -> HyperConnection:
    return layer.norm.junction


def mixer_of(layer: MambaLayer) -> Mixer:
    return layer.mixer.module
