"""A user's mixers, made of ordinary torch.nn modules: sound ones, and one with each of the usual faults."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from hydralm.layers import Mixer, register_mixer
from hydralm.ops import document_starts


@dataclass
class Settings:
    fault: str = "none"


@register_mixer("test_shift")
class Shift(Mixer):
    """Adds the token before to each token. Its output starts at zero, which hides every fault."""

    Config = Settings

    def __init__(self, width, config):
        super().__init__()
        self.fault = config.fault
        self.out = nn.Linear(width, width, bias=False)
        nn.init.zeros_(self.out.weight)
        self.unused = nn.Parameter(torch.ones(3)) if self.fault == "unused" else None
        self.norm = nn.BatchNorm1d(width) if self.fault == "batch_norm" else nn.Identity()

    def forward(self, x, doc_ids=None, state=None):
        starts, positions = document_starts(doc_ids, x), torch.arange(x.shape[1], device=x.device)
        before = torch.cat([torch.zeros_like(x[:, :1]) if state is None else state, x[:, :-1]], dim=1)
        if self.fault != "leaky":
            before = before * ((starts == 0) | (starts < positions))[..., None]
        if state is not None and self.fault != "stale":
            state.copy_(x[:, -1:])
        if self.fault == "looks_ahead":
            before = before + F.pad(x[:, 1:] * (starts[:, 1:] == starts[:, :-1])[..., None], (0, 0, 0, 1))
        if self.fault == "mixes_rows":
            before = before + x.detach().flip(0)
        return self.out(self.norm((x + before).mT).mT)

    def new_state(self, batch_size, max_len, device, dtype):
        return torch.zeros(batch_size, 1, self.out.in_features, device=device, dtype=dtype)


@register_mixer("test_plain")
class Plain(Mixer):
    """It cannot decode, and it takes one product in fp32."""

    def __init__(self, width, config):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.gate = nn.Linear(width, 1)

    def forward(self, x, doc_ids=None):
        with torch.autocast(x.device.type, enabled=False):
            gate = self.gate(x.float()).sigmoid()
        return gate * self.down(F.gelu(self.up(x)))


@register_mixer("test_attention")
class PlainAttention(Mixer):
    def __init__(self, width, config):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, x, doc_ids=None):
        q, k, v = self.qkv(x)[:, None].chunk(3, dim=-1)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0]
