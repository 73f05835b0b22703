"""The M2RNN layer (arXiv 2603.14360), with the parameter names of its authors' lm-engine."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hydralm.kernels.m2rnn import causal_conv, gated_norm, m2rnn, select_backend
from hydralm.kernels.m2rnn.cuda import TILE
from hydralm.kernels.m2rnn.projection import Layout, Parameters, m2rnn_of_projection
from hydralm.model.inputs import check_sequences, own_precision
from hydralm.model.linear import Linear
from hydralm.model.mixer import Mixer
from hydralm.model.mixers.config import M2RNNConfig
from hydralm.model.norm import Norm
from hydralm.model.registry import register_mixer
from hydralm.model.roles import Role, sections
from hydralm.model.states import clear_at_boundary, tracking_documents

__all__ = ["M2RNN", "M2RNNConfig", "M2RNNState"]

INIT_STD = 0.02


class M2RNNState(NamedTuple):
    h: Tensor  # [batch, heads, key_dim, value_dim], fp32
    conv: Tensor  # [batch, conv_width - 1, channels]: the convolution's last inputs


class TrackedM2RNNState(M2RNNState):
    """Also holds `last_doc_ids`: see model/states.py."""


class DecayGate(nn.Module):
    """f = exp(-A softplus(x + dt_bias)), in fp32."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.A_log = nn.Parameter(torch.empty(heads))
        self.dt_bias = nn.Parameter(torch.empty(heads))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.A_log.uniform_(0, 16).clamp_(min=1e-4).log_()
        # The inverse softplus of a log-uniform step size.
        self.dt_bias.uniform_(math.log(1e-3), math.log(0.1)).exp_().expm1_().log_()

    def forward(self, x: Tensor) -> Tensor:
        wide = torch.promote_types(self.A_log.dtype, torch.float32)  # the module may have been cast to bf16
        return torch.exp(-self.A_log.to(wide).exp() * F.softplus(x + self.dt_bias.to(wide)))


class CausalConv(nn.Module):
    """A depthwise convolution and SiLU over [batch, length, channels]. No tap crosses documents."""

    def __init__(self, channels: int, width: int, bias: bool) -> None:
        super().__init__()
        self.reach = width - 1
        self.weight = nn.Parameter(torch.empty(channels, 1, width))
        self.bias = nn.Parameter(torch.empty(channels)) if bias else None

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INIT_STD)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, doc_ids: Tensor | None, history: Tensor | None, backend: str) -> Tensor:
        """`history` holds the inputs before x, and is moved on to x's end."""
        weight = self.weight.squeeze(1)
        if history is None or self.reach == 0:
            return causal_conv(x, weight, self.bias, doc_ids, backend)
        x = torch.cat([history.to(x.dtype), x], dim=1)
        last = x[:, -self.reach :].detach()
        if doc_ids is not None:
            doc_ids = torch.cat([doc_ids[:, :1].expand(-1, self.reach), doc_ids], dim=1)
            documents = (doc_ids[:, -self.reach - 1 :].diff() != 0).cumsum(1)
            last = last.where((documents == documents[:, -1:])[..., None], 0)
        history.copy_(last)
        return causal_conv(x, weight, self.bias, doc_ids, backend)[:, self.reach :]


@register_mixer("m2rnn")
class M2RNN(Mixer):
    Config = M2RNNConfig
    op = "m2rnn"
    autocast = False
    no_weight_decay = ("D",)

    def __init__(
        self, width: int, config: M2RNNConfig, *, backend: str = "auto", residual_branches: int = 1
    ) -> None:
        super().__init__()
        config.check(width)
        self.config = config
        self.backend = backend
        self.residual_branches = residual_branches
        heads, inner = config.heads, config.heads * config.value_dim
        self.qkv_widths = [config.query_heads * config.key_dim, config.key_heads * config.key_dim, inner]
        self.projection_widths = [sum(self.qkv_widths), heads, inner]

        self.input_projection = Linear(width, sum(self.projection_widths), bias=config.bias)
        self.conv1d = CausalConv(sum(self.qkv_widths), config.conv_width, config.bias)
        self.decay_gate = DecayGate(heads)
        self.state_weight = nn.Parameter(torch.empty(heads, config.value_dim, config.value_dim))
        self.D = nn.Parameter(torch.empty(heads, config.value_dim)) if config.skip else None
        self.g_norm = Norm(inner, "rmsnorm", config.norm_eps)
        self.output_projection = Linear(inner, width)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        nn.init.normal_(self.input_projection.weight, std=INIT_STD)
        nn.init.normal_(self.output_projection.weight, std=INIT_STD / math.sqrt(self.residual_branches))
        if self.input_projection.bias is not None:
            self.input_projection.bias.zero_()
        self.state_weight.zero_().diagonal(dim1=1, dim2=2).fill_(1)
        if self.D is not None:
            self.D.fill_(1)
        for child in (self.conv1d, self.decay_gate, self.g_norm):
            child.reset_parameters()

    @own_precision()
    def forward(self, x: Tensor, doc_ids: Tensor | None = None, state: M2RNNState | None = None) -> Tensor:
        check_sequences(self, x, doc_ids)
        clear_at_boundary(state, doc_ids)
        config = self.config
        backend = select_backend(self.backend, x.device, x.dtype, config.key_dim, config.value_dim).backend
        whole_tiles = config.key_dim % TILE == config.value_dim % TILE == 0
        if backend == "cuda" and state is None and whole_tiles and x.numel():
            return self.output_projection(self._fused(x, doc_ids))
        qkv, decay, gate = self.input_projection.split(x, self.projection_widths)
        qkv = self.conv1d(qkv, doc_ids, None if state is None else state.conv, backend)
        q, k, v = qkv.split(self.qkv_widths, dim=-1)
        y, h = m2rnn(
            q.unflatten(-1, (-1, config.key_dim)),
            k.unflatten(-1, (-1, config.key_dim)),
            v.unflatten(-1, (-1, config.value_dim)),
            self.decay_gate(decay),
            self.state_weight,
            initial_state=None if state is None else state.h,
            doc_ids=doc_ids,
            clip=config.clip,
            clip_rule=config.clip_rule,
            backend=backend,
        )
        if state is not None:
            state.h.copy_(h.detach())
        skip = None if self.D is None else self.D.flatten()
        y = gated_norm(y.flatten(2), v, gate, skip, self.g_norm.weight, self.g_norm.eps, backend)
        return self.output_projection(y)

    def _fused(self, x: Tensor, doc_ids: Tensor | None) -> Tensor:
        config, taps, gain = self.config, self.conv1d.weight.squeeze(1), self.g_norm.weight
        bias = taps.new_zeros(len(taps)) if self.conv1d.bias is None else self.conv1d.bias
        skip = torch.zeros_like(gain) if self.D is None else self.D.flatten()
        own = Parameters(
            taps, bias, self.decay_gate.A_log, self.decay_gate.dt_bias, self.state_weight, skip, gain
        )
        sizes = config.query_heads, config.key_heads, config.heads, config.key_dim, config.value_dim
        layout = Layout(*sizes, config.clip or math.inf, config.clip_rule == "total", self.g_norm.eps)
        return m2rnn_of_projection(self.input_projection.padded(x), own, doc_ids, layout)

    def new_state(
        self, batch_size: int, max_len: int, device: torch.device, dtype: torch.dtype
    ) -> M2RNNState:
        config = self.config
        h_shape = (batch_size, config.heads, config.key_dim, config.value_dim)
        state = TrackedM2RNNState(
            h=torch.zeros(h_shape, device=device, dtype=torch.promote_types(dtype, torch.float32)),
            conv=torch.zeros(batch_size, self.conv1d.reach, sum(self.qkv_widths), device=device, dtype=dtype),
        )
        return tracking_documents(state)

    def parameter_roles(self) -> dict[str, Role]:
        parts = sections([*self.qkv_widths, *self.projection_widths[1:]])
        return {
            "input_projection.weight": Role("matrix", parts),
            "output_projection.weight": Role("matrix", output=True),
        }

    def flops_per_token(self, seq_len: int) -> int:
        config = self.config
        return 2 * config.heads * config.key_dim * config.value_dim * (config.value_dim + 2)

    def op_shape(self) -> dict[str, Any]:
        names = ("heads", "key_dim", "value_dim", "query_heads", "key_heads", "clip", "clip_rule")
        return {name: getattr(self.config, name) for name in names}
