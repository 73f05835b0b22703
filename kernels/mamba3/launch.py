"""Buffers and launches of the Triton scans. `gpu.py` describes the operands."""

from typing import Any, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from hydralm.kernels.mamba3 import scan_keys, scan_states, scan_values, tables
from hydralm.kernels.mamba3.plan import WALKED_ROWS, Launch, Plan, Tuning
from hydralm.kernels.mamba3.tiles import EDGES, Source, Tables
from hydralm.kernels.mamba3.tma import source_of


class _Constants(str):
    """A plan as the kernels take it.

    A string, since Triton hashes constants and writes them as JSON. Its attributes are the plan's,
    wrapped, since Triton cannot put a bare int in a shape.
    """

    plan: Plan

    def __new__(cls, plan: Plan) -> Self:
        constants = super().__new__(cls, repr(plan))
        constants.plan = plan
        return constants

    def __getattr__(self, name: str) -> tl.constexpr:
        return tl.constexpr(getattr(self.plan, name))


class Scans:
    """One call's operands and tables, with a method for each pass over them."""

    def __init__(
        self, plan: Plan, tuning: Tuning, q: Tensor, k: Tensor, v: Tensor, z: Tensor | None,
        rates: Tensor, angles: Tensor, biases: Tensor, gains: Tensor, starts: Tensor,
    ) -> None:  # fmt: skip
        self.plan, self.tuning, self.constants = plan, tuning, _Constants(plan)
        self.batch, self.length = starts.shape
        self.segments, self.padded_length = plan.segments(self.length), plan.padded_length(self.length)
        self.like_v, self.like_q, self.like_angles = v, q, angles

        q_bias, k_bias = biases.to(v.dtype).contiguous()
        self.q = self._source(_by_group(q), plan.rows, plan.half), q_bias
        self.k = self._source(_by_group(k), plan.rows, plan.half), k_bias
        self.v, self.z = self._tokens(v), None if z is None else self._tokens(z)
        self.angles = source_of(angles.expand(-1, -1, plan.heads, -1).transpose(1, 2))
        self.rates, self.gains, self.starts = rates.contiguous(), gains.contiguous(), starts.contiguous()
        self.tables = self._tabulate()

    def forward(self, carry: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """y, the final carry, and the states between segments."""
        states, final = self._states(self.k, self.v, carry, backward=False)
        y = self._new_like(self.like_v)
        self._scan_values(scan_values.mamba3_scan_outputs, states, self.z, self._tokens(y))
        return y, final, states

    def backward(self, states: Tensor, d_y: Tensor, d_final: Tensor | None) -> list[Tensor]:
        """The gradients of q, k, v, z, rates, each head's angles, biases, gains and the carry."""
        plan = self.plan
        d_o = self._per_head(self.padded_length // plan.chunk * plan.width, plan.rows)
        d_o = self._source(d_o, plan.width, plan.rows)
        d_z = self.like_v.new_empty(0 if self.z is None else self.like_v.shape)
        d_gains = self.gains.new_empty(self.batch * self.segments, *self.gains.shape)
        gate = self.z, self._tokens(d_y), d_o, None if self.z is None else self._tokens(d_z)
        self._scan_values(scan_values.mamba3_scan_gate_gradients, states, *gate, d_gains)

        d_states, d_carry = self._states(self.q, d_o, d_final, backward=True)
        d_q, d_k, d_biases, d_phases, products = self._key_gradients(states, d_states, d_o)
        d_rates, d_angles = self._rate_gradients(states, d_states, d_phases, products)
        d_v = self._new_like(self.like_v)
        self._scan_values(scan_values.mamba3_scan_value_gradients, d_states, d_o, self._tokens(d_v), d_gains)
        return [d_q, d_k, d_v, d_z, d_rates, d_angles, d_biases, d_gains.sum(0), d_carry]

    def _tabulate(self) -> Tables:
        plan, length = self.plan, self.padded_length
        turns, mixing = self._per_head(length, plan.turning), self._per_head(length, plan.chunk)
        edges = self._per_head(EDGES.value, length, dtype=torch.float32)
        segment_turns = self._per_head(self.segments, plan.turning, dtype=torch.float32)
        warps = 8 if plan.segment * plan.chunk > 4096 else 4
        self._launch(tables.mamba3_tabulate_decay, Launch(warps, 1), self.rates, self.starts, mixing, edges)
        phase_operands = self.rates, self.angles, self.starts, turns, segment_turns
        self._launch(tables.mamba3_tabulate_phase, self.tuning.phases, *phase_operands)
        turns, mixing = (
            self._source(turns, plan.chunk, plan.half),
            self._source(mixing, plan.chunk, plan.chunk),
        )
        return Tables(turns, mixing, edges, segment_turns)

    def _states(
        self, keys: tuple[Source, Tensor], values: Source, initial: Tensor | None, *, backward: bool
    ) -> tuple[Tensor, Tensor]:
        state = self.plan.width, 2 * self.plan.half
        kept, final = self._per_head(self.segments + 1, *state), self._per_head(*state, dtype=torch.float32)
        initial = None if initial is None else initial.contiguous()
        summed = *keys, self.gains, *self.tables, values, kept, backward
        self._launch(scan_states.mamba3_sum_segments, self.tuning.states, *summed)
        walked = self.tables.edges, self.tables.segment_turns, initial, kept, final, backward
        grid = self.batch * self.plan.heads, self.plan.width // WALKED_ROWS
        self._launch(scan_states.mamba3_walk_segments, Launch(4, 1), *walked, grid=grid)
        return kept, final

    def _scan_values(self, kernel: Any, states: Tensor, *operands: object) -> None:
        self._launch(
            kernel, self.tuning.values, *self.q, *self.k, self.gains, *self.tables, states, self.v, *operands
        )

    def _key_gradients(self, states: Tensor, d_states: Tensor, d_o: Source) -> tuple[Tensor, ...]:
        plan, blocks = self.plan, self.batch * triton.cdiv(self.length, self.plan.summed_tokens)
        d_phases = self._per_head(self.padded_length, plan.turning // 2, dtype=torch.float32)
        products = d_phases.new_empty(3, *d_phases.shape[:3])
        q_products, k_products, same_token = products
        per_head = self._per_head(self.padded_length * plan.rank, plan.half)
        written = self._source(per_head, plan.rows, plan.half)
        read = self._source(per_head, plan.summed_tokens * plan.rank, plan.half)
        d_q, d_k = self._new_like(self.like_q), self._new_like(self.like_q)
        d_biases = d_phases.new_empty(2, blocks, *self.q[1].shape)

        for backward, keys, values, by_products, gradient, d_bias in (
            (False, (*self.q, *self.k), (states, d_o, self.v), (q_products, None), d_q, d_biases[0]),
            (True, (*self.k, *self.q), (d_states, self.v, d_o), (k_products, same_token), d_k, d_biases[1]),
        ):
            for half in range(2):
                self._launch(
                    scan_keys.mamba3_scan_key_gradients, self.tuning.keys,
                    *keys, self.gains, *self.tables, *values, written, d_phases, *by_products, half, backward,
                )  # fmt: skip
                columns = slice(half * plan.half, (half + 1) * plan.half)
                self._launch(
                    scan_keys.mamba3_sum_heads, self.tuning.heads,
                    read, source_of(_by_group(gradient)[..., columns]), d_bias[..., columns],
                    grid=(blocks, plan.groups),
                )  # fmt: skip
        return d_q, d_k, d_biases.sum(1), d_phases, products

    def _rate_gradients(
        self, states: Tensor, d_states: Tensor, d_phases: Tensor, products: Tensor
    ) -> tuple[Tensor, Tensor]:
        d_rates = self._new_like(self.rates)
        d_angles = self.like_angles.new_empty(self.batch, self.length, self.plan.heads, self.plan.angles)
        self._launch(
            tables.mamba3_angle_gradients, self.tuning.phases,
            self.rates, self.angles, self.starts, states, d_states, d_phases,
            source_of(d_angles.transpose(1, 2)), d_rates,
        )  # fmt: skip
        operands = self.rates, self.starts, states, d_states, *products, d_rates
        self._launch(tables.mamba3_rate_gradients, Launch(4, 1), *operands)
        return d_rates, d_angles

    def _launch(self, kernel: Any, options: Launch, *operands: object, grid: tuple[int, ...] = ()) -> None:
        """By default with a program for each segment of each head."""
        grid = grid or (self.batch * self.plan.heads * self.segments,)
        kernel[grid](*operands, self.length, self.constants, **options._asdict())

    def _source(self, x: Tensor, rows: int, columns: int) -> Source:
        return source_of(x, (rows, columns) if self.tuning.tma else None)

    def _tokens(self, x: Tensor) -> Source:
        return self._source(x.transpose(1, 2), self.plan.chunk, self.plan.width)

    def _per_head(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.like_v.new_empty(self.batch, self.plan.heads, *shape, dtype=dtype)

    @staticmethod
    def _new_like(x: Tensor) -> Tensor:
        return torch.empty_like(x, memory_format=torch.contiguous_format)


def _by_group(keys: Tensor) -> Tensor:
    """[B, T, R, G, N] as [B, G, T·R, N]: a tile is then two-dimensional, as TMA needs."""
    return keys.flatten(1, 2).transpose(1, 2)
