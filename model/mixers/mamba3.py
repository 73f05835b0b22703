"""The Mamba-3 layer (arXiv 2603.15569), with its authors' parameter names."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hydralm.kernels.mamba3 import Mamba3Inputs, Mamba3State, Mamba3Weights, mamba3, select_backend
from hydralm.kernels.mamba3.projection import Layout, inputs_of_projection, mamba3_of_projection
from hydralm.model.inputs import check_sequences, own_precision
from hydralm.model.linear import Linear
from hydralm.model.mixer import Mixer
from hydralm.model.mixers.config import Mamba3Config
from hydralm.model.norm import Norm
from hydralm.model.registry import register_mixer
from hydralm.model.roles import Role, sections
from hydralm.model.states import clear_at_boundary, tracking_documents

__all__ = ["Mamba3", "Mamba3Config"]

INITIAL_DT_RANGE = (1e-3, 0.1)


class TrackedMamba3State(Mamba3State):
    """Also holds `last_doc_ids`: see model/states.py."""


@register_mixer("mamba")
class Mamba3(Mixer):
    Config = Mamba3Config
    op = "mamba3"
    autocast = False

    def __init__(
        self, width: int, config: Mamba3Config, *, backend: str = "auto", residual_branches: int = 1
    ) -> None:
        super().__init__()
        config.check(width)
        self.backend = backend
        self.residual_branches = residual_branches
        self.min_decay_rate = config.min_decay_rate
        self.rank, self.groups, self.state_size = config.rank, config.groups, config.state_size
        inner = config.expand * width
        self.heads, self.head_dim = inner // config.head_dim, config.head_dim
        self.angles = int(config.state_size * config.rope_fraction) // 2
        # The authors' SISO and MIMO kernels pair the coordinates differently; their weights follow suit.
        self.pairing = "adjacent" if self.rank == 1 else "half"

        keys = self.rank * self.groups * self.state_size
        self.sections = [inner, inner, keys, keys, self.heads, self.heads, self.heads, self.angles]
        self.in_proj = Linear(width, sum(self.sections))
        self.dt_bias = nn.Parameter(torch.empty(self.heads))
        self.B_bias = nn.Parameter(torch.empty(self.heads, self.rank, self.state_size))
        self.C_bias = nn.Parameter(torch.empty(self.heads, self.rank, self.state_size))
        self.B_norm = Norm(self.state_size)
        self.C_norm = Norm(self.state_size)
        self.mimo_x, self.mimo_z, self.mimo_o = (
            nn.Parameter(torch.empty(self.heads, self.rank, self.head_dim)) if self.rank > 1 else None
            for _ in range(3)
        )
        self.D = nn.Parameter(torch.empty(self.heads))
        # Only its weight is used: the op normalises each head and rank.
        self.norm = Norm(inner) if config.output_norm else None
        self.out_proj = Linear(inner, width)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for child in (self.in_proj, self.B_norm, self.C_norm, self.norm):
            if child is not None:
                child.reset_parameters()
        self.out_proj.reset_as_output(self.residual_branches)
        low, high = INITIAL_DT_RANGE
        self.dt_bias.uniform_(math.log(low), math.log(high)).exp_().expm1_().log_()  # softplus⁻¹(Δ)
        for parameter in (self.B_bias, self.C_bias, self.D, self.mimo_z):
            if parameter is not None:
                parameter.fill_(1)
        for parameter in (self.mimo_x, self.mimo_o):
            if parameter is not None:
                parameter.fill_(1 / self.rank)

    @own_precision()
    def forward(self, x: Tensor, doc_ids: Tensor | None = None, state: Mamba3State | None = None) -> Tensor:
        check_sequences(self, x, doc_ids)
        sizes = {"rank": self.rank, "state_size": self.state_size, "head_dim": self.head_dim}
        backend = select_backend(self.backend, x.device, x.dtype, **sizes).backend
        fused = backend == "cuda" and x.numel() > 0
        own = self.B_norm.weight, self.C_norm.weight, self.dt_bias
        if fused and state is None:
            y = mamba3_of_projection(self.in_proj.padded(x), *own, self._weights(), doc_ids, self._layout())
            return self.out_proj(y.flatten(2))
        if fused and x.shape[1] == 1 and not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
            inputs = inputs_of_projection(self.in_proj.padded(x), *own, self._layout())
        else:
            inputs = self._inputs(x)
        clear_at_boundary(state, doc_ids)
        y, final = mamba3(
            inputs, self._weights(), pairing=self.pairing, doc_ids=doc_ids, state=state, backend=self.backend
        )
        if state is not None and final is not None:
            for old, new in zip(state, final, strict=True):
                old.copy_(new.detach())
        return self.out_proj(y.flatten(2))

    def new_state(
        self, batch_size: int, max_len: int, device: torch.device, dtype: torch.dtype
    ) -> Mamba3State:
        """The state before a document; its size does not depend on `max_len`."""
        wide = torch.promote_types(dtype, torch.float32)
        state = TrackedMamba3State(
            phase=torch.zeros(batch_size, self.heads, self.angles, device=device, dtype=wide),
            h=torch.zeros(batch_size, self.heads, self.head_dim, self.state_size, device=device, dtype=wide),
            k=torch.zeros(batch_size, self.rank, self.heads, self.state_size, device=device, dtype=wide),
            v=torch.zeros(batch_size, self.heads, self.head_dim, device=device, dtype=dtype),
        )
        return tracking_documents(state)

    def parameter_roles(self) -> dict[str, Role]:
        # The few rows of Δ, A, the trapezoid and the angles make one part.
        parts = sections([*self.sections[:4], sum(self.sections[4:])])
        return {"in_proj.weight": Role("matrix", parts), "out_proj.weight": Role("matrix", output=True)}

    def flops_per_token(self, seq_len: int) -> int:
        return 4 * self.rank * self.heads * self.head_dim * self.state_size

    def op_shape(self) -> dict[str, Any]:
        names = ("heads", "head_dim", "state_size", "rank", "groups", "angles", "pairing")
        return {name: getattr(self, name) for name in names} | {"output_norm": self.norm is not None}

    def _layout(self) -> Layout:
        sizes = self.heads, self.head_dim, self.rank, self.groups, self.state_size, self.angles
        return Layout(*sizes, self.pairing, self.norm is not None, self.min_decay_rate, self.B_norm.eps)

    def _inputs(self, x: Tensor) -> Mamba3Inputs:
        z, v, b, c, dt, a, trap, angles = self.in_proj.split(x, self.sections)
        dt = F.softplus(dt + self.dt_bias.to(torch.promote_types(self.dt_bias.dtype, torch.float32)))
        a = a.to(dt.dtype)
        # 1 + a above zero and 1 / (1 − a) below. The clamp keeps the unused branch finite at a = 1.
        decay_rate = torch.where(a >= 0, 1 + a, 1 / (1 - a.clamp(max=0))).clamp(min=self.min_decay_rate)
        key_shape, value_shape = (self.rank, self.groups, self.state_size), (self.heads, self.head_dim)
        return Mamba3Inputs(
            q=self.C_norm(c.unflatten(-1, key_shape)),
            k=self.B_norm(b.unflatten(-1, key_shape)),
            v=v.unflatten(-1, value_shape),
            adt=-decay_rate * dt,
            dt=dt,
            trap=trap,
            angles=angles[:, :, None],
            z=z.unflatten(-1, value_shape),
        )

    def _weights(self) -> Mamba3Weights:
        return Mamba3Weights(
            q_bias=self.C_bias,
            k_bias=self.B_bias,
            skip=self.D,
            v_up=self.mimo_x,
            z_up=self.mimo_z,
            down=self.mimo_o,
            norm=None if self.norm is None else self.norm.weight.view(self.heads, self.head_dim),
        )
