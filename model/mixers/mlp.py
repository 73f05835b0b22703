"""The dense feed-forward layer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hydralm.kernels.mlp import relu2_mlp, select_backend
from hydralm.model.inputs import check_sequences
from hydralm.model.linear import Linear
from hydralm.model.mixer import Mixer
from hydralm.model.mixers.config import MLPConfig
from hydralm.model.registry import register_mixer
from hydralm.model.roles import Role, sections
from hydralm.model.token_shift import ShiftState, TokenShift

__all__ = ["MLP", "MLPConfig"]


@register_mixer("mlp")
class MLP(Mixer):
    Config = MLPConfig
    op = "mlp"
    autocast = False

    def __init__(
        self, width: int, config: MLPConfig, *, backend: str = "auto", residual_branches: int = 1
    ) -> None:
        super().__init__()
        config.check(width)
        self.backend, self.residual_branches = backend, residual_branches
        self.gated = config.activation == "swiglu"
        if self.gated:
            self.gate_up_proj = Linear(width, 2 * config.width)
        else:
            self.up_proj = Linear(width, config.width)
        self.down_proj = Linear(config.width, width)
        self.shift = TokenShift(width) if config.token_shift else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        (self.gate_up_proj if self.gated else self.up_proj).reset_parameters()
        self.down_proj.reset_as_output(self.residual_branches)
        if self.shift is not None:
            self.shift.reset_parameters()

    def forward(self, x: Tensor, doc_ids: Tensor | None = None, state: ShiftState | None = None) -> Tensor:
        if self.shift is not None:
            check_sequences(self, x, doc_ids)
            x = self.shift(x, doc_ids, state)
        if not self.gated:
            return relu2_mlp(x, self.up_proj.weight, self.down_proj.weight, self.backend)
        if not x.is_meta:  # SwiGLU has no kernel, so one that is named must not seem to have run
            select_backend(self.backend, x.device, x.dtype, **self.op_shape())
        gate, up = self.gate_up_proj(x).chunk(2, dim=-1)
        return self.down_proj(F.silu(gate) * up)

    def new_state(
        self, batch_size: int, max_len: int, device: torch.device, dtype: torch.dtype
    ) -> ShiftState | None:
        return None if self.shift is None else self.shift.new_state(batch_size, device, dtype)

    def op_shape(self) -> dict[str, Any]:
        width, hidden = self.down_proj.out_features, self.down_proj.in_features
        return {"width": width, "hidden": hidden, "activation": "swiglu" if self.gated else "relu2"}

    def parameter_roles(self) -> dict[str, Role]:
        roles = {"down_proj.weight": Role("matrix", output=True)}
        if self.gated:
            roles["gate_up_proj.weight"] = Role("matrix", sections([self.down_proj.in_features] * 2))
        return roles
