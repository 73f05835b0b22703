"""Grouped-query attention, over a whole document or a sliding window."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hydralm.kernels.attention import document_attention, masked_attention
from hydralm.kernels.attention.inputs import Heads, attention_inputs
from hydralm.kernels.documents import document_starts
from hydralm.model.inputs import check_sequences, own_precision
from hydralm.model.linear import Linear
from hydralm.model.mixer import Mixer
from hydralm.model.mixers.config import AttentionConfig
from hydralm.model.registry import register_mixer
from hydralm.model.roles import Role, sections
from hydralm.model.states import restarting_rows, tracking_documents

__all__ = ["Attention", "AttentionConfig", "AttentionState"]

INITIAL_VALUE_SHIFT = 0.1


class AttentionState(NamedTuple):
    keys: Tensor  # [batch, kv_heads, max_len, head_dim]; with a window, only the latest tokens'
    values: Tensor
    filled: Tensor  # how many tokens it has seen; a tensor, so that a CUDA graph can advance it
    start: Tensor  # [batch], the position where the current document began


class ShiftedAttentionState(NamedTuple):
    """The same under a token shift."""

    keys: Tensor
    values: Tensor
    filled: Tensor
    start: Tensor
    last: Tensor  # [batch, 1, 2 · kv_heads · head_dim]: the last token's k and v


class TrackedAttentionState(AttentionState):
    """Also holds `last_doc_ids`: see model/states.py."""


class TrackedShiftedAttentionState(ShiftedAttentionState):
    pass


State = AttentionState | ShiftedAttentionState


@register_mixer("attention")
class Attention(Mixer):
    Config = AttentionConfig
    op = "attention"
    autocast = False
    no_weight_decay = ("shift",)

    def __init__(
        self, width: int, config: AttentionConfig, *, residual_branches: int = 1, backend: str = "auto"
    ) -> None:
        super().__init__()
        config.check(width)
        self.config, self.backend, self.residual_branches = config, backend, residual_branches
        query_width, key_width = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.token_embedding_width = key_width if config.value_embedding else 0
        self.sections = [
            query_width,
            key_width,
            key_width,
            *([config.kv_heads] if config.value_embedding else []),
        ]
        self.qkv_proj = Linear(width, sum(self.sections))
        self.shift = nn.Parameter(torch.empty(2, key_width)) if config.token_shift else None
        self.out_proj = Linear(query_width, width)
        rope_base = float(config.rope_base if config.rope else 0)
        self.heads = Heads(
            config.heads,
            config.kv_heads,
            config.head_dim,
            rope_base,
            config.qk_norm,
            float(config.score_gain),
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.qkv_proj.reset_parameters()
        self.out_proj.reset_as_output(self.residual_branches)
        if self.shift is not None:
            # Keys that are mostly the previous token's let one layer look up what followed a token before.
            self.shift.detach()[0].uniform_(0, 1)
            self.shift.detach()[1].fill_(INITIAL_VALUE_SHIFT)

    @own_precision()
    def forward(
        self,
        x: Tensor,
        doc_ids: Tensor | None = None,
        state: State | None = None,
        token_embedding: Tensor | None = None,
    ) -> Tensor:
        check_sequences(self, x, doc_ids)
        config = self.config
        if config.value_embedding and token_embedding is None:
            raise TypeError("value_embedding=True needs token_embedding, [batch, seq, kv_heads · head_dim]")
        positions = torch.arange(x.shape[1], device=x.device)
        starts = document_starts(doc_ids, x)
        if state is not None:
            if (restarting := restarting_rows(state, doc_ids)) is not None:
                state.start.copy_(torch.where(restarting, state.filled, state.start))
            positions = positions + state.filled
            starts = torch.where(starts == 0, state.start[:, None], starts + state.filled)
            state.start.copy_(starts[:, -1])
        history = state.last if state is not None and config.token_shift else None  # type: ignore[union-attr]
        projected = self.qkv_proj.padded(x)
        q, k, v = attention_inputs(
            projected, positions - starts, self.heads, self.shift, token_embedding, history, self.backend
        )
        if config.window is not None:
            starts = starts.maximum((positions - config.window + 1).to(starts.dtype))

        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        if state is None:
            y = document_attention(q, k, v, starts, self.backend)
        else:
            k, v, offset = self._cached(k, v, state, positions)
            y = masked_attention(q, k, v, starts - offset, positions - offset)
        return self.out_proj(y.transpose(1, 2).flatten(2))

    def _cached(
        self, k: Tensor, v: Tensor, state: State, positions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | int]:
        """Store k and v. Returns the keys and values to attend to, and the position of the first."""
        state.filled.add_(k.shape[2])
        if self.config.window is None:
            return state.keys.index_copy_(2, positions, k), state.values.index_copy_(2, positions, v), 0
        kept = state.keys.shape[2]
        k, v = torch.cat([state.keys, k], dim=2), torch.cat([state.values, v], dim=2)
        state.keys.copy_(k[:, :, -kept:])
        state.values.copy_(v[:, :, -kept:])
        return k, v, positions[0] - kept

    def new_state(self, batch_size: int, max_len: int, device: torch.device, dtype: torch.dtype) -> State:
        config = self.config
        length = min(max_len, config.window or max_len)
        cache = torch.zeros(batch_size, config.kv_heads, length, config.head_dim, device=device, dtype=dtype)
        start = torch.zeros(batch_size, device=device, dtype=torch.int64)
        fields = cache, cache.clone(), start.new_zeros(()), start
        if not config.token_shift:
            return tracking_documents(TrackedAttentionState(*fields))
        last = cache.new_zeros(batch_size, 1, 2 * config.kv_heads * config.head_dim)
        return tracking_documents(TrackedShiftedAttentionState(*fields, last))

    def parameter_roles(self) -> dict[str, Role]:
        qkv = Role("matrix", sections(self.sections))
        return {"qkv_proj.weight": qkv, "out_proj.weight": Role("matrix", output=True)}

    def flops_per_token(self, seq_len: int) -> int:
        """With one document per row."""
        window = min(seq_len, self.config.window or seq_len)
        return 2 * self.config.heads * self.config.head_dim * (2 * window - window**2 // seq_len)

    def op_shape(self) -> dict[str, Any]:
        return {name: getattr(self.config, name) for name in ("heads", "kv_heads", "head_dim", "window")}
