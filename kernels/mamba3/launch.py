"""Buffers and launches of the Triton kernels. `gpu.py` describes the operands."""

from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from hydralm.kernels.mamba3.plan import Plan
from hydralm.kernels.mamba3.scan_keys import mamba3_scan_key_gradients, mamba3_sum_heads
from hydralm.kernels.mamba3.scan_states import mamba3_scan_states
from hydralm.kernels.mamba3.scan_values import (
    mamba3_scan_gate_gradients,
    mamba3_scan_outputs,
    mamba3_scan_value_gradients,
)
from hydralm.kernels.mamba3.tables import mamba3_rate_gradients, mamba3_tabulate
from hydralm.kernels.mamba3.tiles import Strided, Tables
from hydralm.kernels.mamba3.tma import tile_source


@dataclass(frozen=True)
class _Constants:
    """A plan as the kernels take it. Triton cannot put a bare int in a shape, so values come wrapped."""

    plan: Plan

    def __getattr__(self, name: str) -> tl.constexpr:
        return tl.constexpr(getattr(self.plan, name))


def _strided(x: Tensor | None) -> Strided | None:
    if x is None:
        return None
    if x.stride(3) != 1:
        x = x.contiguous()
    return Strided(
        x, *(stride if size > 1 else 0 for size, stride in zip(x.shape[:3], x.stride(), strict=False))
    )


class Scans:
    """One call's operands and tables, with a method for each pass over them."""

    def __init__(
        self,
        plan: Plan,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        z: Tensor | None,
        rates: Tensor,
        angles: Tensor,
        biases: Tensor,
        gains: Tensor,
        docs: Tensor,
    ) -> None:
        self.plan, self.constants = plan, _Constants(plan)
        self.batch, self.length = docs.shape
        self.lanes = self.batch * plan.heads
        self.segments, self.padded_length = plan.segments(self.length), plan.padded_length(self.length)
        self.grid = (self.lanes * self.segments,)
        self.like, self.key_shape, self.angle_dtype = v, q.shape, angles.dtype

        self.q, self.k = (
            self._key_tiles(x.contiguous().view(self.batch, -1, x.shape[3] * x.shape[4])) for x in (q, k)
        )
        self.v, self.z, self.angles = _strided(v), _strided(z), _strided(angles)
        self.q_bias, self.k_bias = biases.to(v.dtype).contiguous()
        self.rates, self.gains, self.docs = rates.contiguous(), gains.contiguous(), docs.contiguous()

        self.tables = Tables(
            turns=v.new_empty(self.lanes, self.padded_length, plan.turning),
            segment_turns=self._floats(self.lanes, self.segments, plan.turning),
            mixing=v.new_empty(self.lanes, self.padded_length, plan.chunk),
            reads=self._floats(self.lanes, self.padded_length),
            writes=self._floats(self.lanes, self.padded_length),
        )
        mamba3_tabulate[self.grid](
            self.rates, self.angles, self.docs, self.tables, self.length, self.constants
        )

    def forward(self, carry: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """y, the final carry, and the states between segments."""
        states, final = self._states(self.k, self.k_bias, self.v, carry, backward=False)
        y = self.like.new_empty(self.like.shape)
        mamba3_scan_outputs[self.grid](
            self.q, self.k, self.v, self.z, self.q_bias, self.k_bias, self.gains, self.tables, states,
            _strided(y), self.length, self.constants, **self.plan.tuning.values._asdict(),
        )  # fmt: skip
        return y, final, states

    def backward(self, states: Tensor, d_y: Tensor, d_final: Tensor | None) -> list[Tensor]:
        """The gradients of q, k, v, z, rates, each head's angles, biases, gains and the carry."""
        plan, like = self.plan, self.like
        d_o = like.new_empty(self.lanes, self.padded_length // plan.chunk * plan.width, plan.rows)
        d_o = tile_source(d_o, plan.width, plan.rows, plan.tuning.tma)
        d_z = like.new_empty(0 if self.z is None else like.shape)
        d_gains = self._floats(self.batch * self.segments, *self.gains.shape)
        mamba3_scan_gate_gradients[self.grid](
            self.q, self.k, self.v, self.z, self.q_bias, self.k_bias, self.gains, self.tables, states,
            _strided(d_y), d_o, None if self.z is None else _strided(d_z), d_gains,
            self.length, self.constants, **plan.tuning.values._asdict(),
        )  # fmt: skip
        d_states, d_carry = self._states(self.q, self.q_bias, d_o, d_final, backward=True)
        d_q, d_k, d_biases, d_rates, d_angles = self._key_and_rate_gradients(states, d_states, d_o)

        # Last, when the largest buffer has been freed.
        d_v = like.new_empty(like.shape)
        mamba3_scan_value_gradients[self.grid](
            self.q, self.k, self.v, self.q_bias, self.k_bias, self.gains, self.tables, d_states,
            d_o, _strided(d_v), d_gains, self.length, self.constants, **plan.tuning.values._asdict(),
        )  # fmt: skip
        return [d_q, d_k, d_v, d_z, d_rates, d_angles, d_biases, d_gains.sum(0), d_carry]

    def _states(
        self, keys: object, bias: Tensor, values: object, initial: Tensor | None, *, backward: bool
    ) -> tuple[Tensor, Tensor]:
        plan = self.plan
        kept = self.like.new_empty(self.batch, plan.heads, self.segments + 1, plan.width, 2 * plan.half)
        final = self._floats(self.batch, plan.heads, plan.width, 2 * plan.half)
        mamba3_scan_states[(2 * self.lanes,)](
            keys, bias, values, self.gains, self.tables, None if initial is None else initial.contiguous(),
            kept, final, self.length, self.constants, backward, **plan.tuning.carry._asdict(),
        )  # fmt: skip
        return kept, final

    def _key_and_rate_gradients(self, states: Tensor, d_states: Tensor, d_o: object) -> tuple[Tensor, ...]:
        plan = self.plan
        d_phases = self._floats(self.lanes, self.padded_length, plan.turning // 2)
        q_products, k_products, same_token = (self._floats(self.lanes, self.padded_length) for _ in range(3))
        per_head = self.like.new_empty(self.lanes, self.padded_length * plan.rank, 2 * plan.half)
        per_head_tiles = self._key_tiles(per_head)
        mamba3_scan_key_gradients[self.grid](
            self.q, self.q_bias, self.k, self.k_bias, d_o, self.v, self.gains, self.tables, states,
            per_head_tiles, d_phases, q_products, None, self.length, self.constants, False, **plan.tuning.keys._asdict(),
        )  # fmt: skip
        d_q, d_q_bias = self._sum_heads(per_head)
        mamba3_scan_key_gradients[self.grid](
            self.k, self.k_bias, self.q, self.q_bias, self.v, d_o, self.gains, self.tables, d_states,
            per_head_tiles, d_phases, k_products, same_token, self.length, self.constants, True,
            **plan.tuning.keys._asdict(),
        )  # fmt: skip
        d_k, d_k_bias = self._sum_heads(per_head)
        del per_head, per_head_tiles

        d_rates = torch.empty_like(self.rates)
        d_angles = self.like.new_empty(
            self.batch, self.length, self.constants.heads, plan.angles, dtype=self.angle_dtype
        )
        mamba3_rate_gradients[self.grid](
            self.rates, self.angles, self.docs, states, d_states, d_phases, q_products, k_products, same_token,
            d_rates, _strided(d_angles), self.length, self.constants,
        )  # fmt: skip
        return d_q, d_k, torch.stack([d_q_bias, d_k_bias]), d_rates, d_angles

    def _sum_heads(self, per_head: Tensor) -> tuple[Tensor, Tensor]:
        blocks = self.batch * self.padded_length // self.plan.block
        gradient, d_bias = self.like.new_empty(self.key_shape), self._floats(blocks, *self.q_bias.shape)
        mamba3_sum_heads[(2 * blocks, self.plan.groups)](
            per_head, gradient, d_bias, self.length, self.constants, num_warps=8 if self.plan.rank == 4 else 4
        )
        return gradient, d_bias.sum(0)

    def _key_tiles(self, sheets: Tensor) -> object:
        return tile_source(sheets, self.plan.rows, self.plan.half, self.plan.tuning.tma)

    def _floats(self, *shape: int) -> Tensor:
        return self.like.new_empty(shape, dtype=torch.float32)
