"""The Gated DeltaNet layer, made of ordinary torch.nn modules."""

import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gated_deltanet.op import NAME, gated_delta_rule
from hydralm.layers import Mixer, Role, SettingError, register_mixer, sections
from hydralm.ops import document_starts


@dataclass
class GatedDeltaNetConfig:
    heads: int = 4
    key_dim: int = 64
    value_dim: int = 128
    conv_width: int = 4

    def check(self, width: int) -> None:
        for name, value in asdict(self).items():
            if value < 1:
                raise SettingError(f"model.gated_deltanet.{name}={value} must be at least 1.")


class State(NamedTuple):
    memory: Tensor  # [batch, heads, key_dim, value_dim], fp32
    history: Tensor  # [batch, conv_width, channels]: the convolution's last inputs


@register_mixer("gated_deltanet")
class GatedDeltaNet(Mixer):
    Config = GatedDeltaNetConfig
    op = NAME

    def __init__(self, width: int, config: GatedDeltaNetConfig, backend: str = "auto") -> None:
        super().__init__()
        self.config, self.backend = config, backend
        heads, inner = config.heads, config.heads * config.value_dim
        self.qkv_widths = [heads * config.key_dim, heads * config.key_dim, inner]
        self.qkv_proj = nn.Linear(width, sum(self.qkv_widths), bias=False)
        self.rate_proj = nn.Linear(width, 2 * heads, bias=False)
        self.gate_proj = nn.Linear(width, inner, bias=False)
        self.conv = nn.Parameter(torch.randn(config.conv_width, sum(self.qkv_widths)) / config.conv_width)
        self.A_log = nn.Parameter(torch.empty(heads).uniform_(1, 16).log())
        step = torch.empty(heads).uniform_(math.log(1e-3), math.log(0.1)).exp()
        self.dt_bias = nn.Parameter(step.expm1().log())  # softplus gives `step` back
        self.norm = nn.RMSNorm(config.value_dim, eps=1e-5)
        self.out_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor, doc_ids: Tensor | None = None, state: State | None = None) -> Tensor:
        memory, history = state or (None, None)
        qkv = F.silu(self._convolve(self.qkv_proj(x), doc_ids, history))
        q, k, v = (part.unflatten(-1, (self.config.heads, -1)) for part in qkv.split(self.qkv_widths, -1))
        q, k = F.normalize(q, dim=-1) * self.config.key_dim**-0.5, F.normalize(k, dim=-1)
        step, beta = self.rate_proj(x).chunk(2, dim=-1)
        log_decay = -self.A_log.exp() * F.softplus(step + self.dt_bias)
        q, k, v, beta = (part.to(x.dtype) for part in (q, k, v, beta.sigmoid()))
        y, final = gated_delta_rule(q, k, v, log_decay, beta, memory, doc_ids, self.backend)
        if memory is not None:
            memory.copy_(final)
        return self.out_proj(self.norm(y.float()).flatten(2) * F.silu(self.gate_proj(x)))

    def _convolve(self, x: Tensor, doc_ids: Tensor | None, history: Tensor | None) -> Tensor:
        """Causal and depthwise. A tap reads zero where it reaches into an earlier document."""
        length, taps = x.shape[1], self.config.conv_width
        padded = F.pad(x, (0, 0, taps, 0)) if history is None else torch.cat([history, x], dim=1)
        starts, positions = document_starts(doc_ids, x), torch.arange(length, device=x.device)
        inputs = [
            padded[:, taps - lag :][:, :length] * ((starts == 0) | (starts <= positions - lag))[..., None]
            for lag in reversed(range(taps))
        ]
        if history is not None:
            history.copy_(torch.stack([each[:, -1] for each in inputs], dim=1))
        return sum(each * weight for each, weight in zip(inputs, self.conv.unbind(), strict=True))  # type: ignore[return-value]

    def new_state(self, batch_size: int, max_len: int, device: torch.device, dtype: torch.dtype) -> State:
        config = self.config
        return State(
            memory=torch.zeros(batch_size, config.heads, config.key_dim, config.value_dim, device=device),
            history=torch.zeros(batch_size, *self.conv.shape, device=device, dtype=dtype),
        )

    def parameter_roles(self) -> dict[str, Role]:
        return {
            "qkv_proj.weight": Role("matrix", sections(self.qkv_widths)),
            "rate_proj.weight": Role("small"),
            "out_proj.weight": Role("matrix", output=True),
        }

    def flops_per_token(self, seq_len: int) -> int:
        """Reading the state with k, writing it, and reading it with q."""
        return 6 * self.config.heads * self.config.key_dim * self.config.value_dim

    def op_shape(self) -> dict[str, Any]:
        return asdict(self.config)
