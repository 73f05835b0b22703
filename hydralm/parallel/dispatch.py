"""Expert parallelism: tokens travel to their experts' ranks by all-to-all, and the results travel back.

Every rank sends every other the same number of rows, padded if need be. So no size depends on the routing,
and nothing waits for the host. capacity.py sees to it that there are rows enough.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hydralm.common.torch_internals import all_to_all

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


class _SumRows(torch.autograd.Function):
    """out[i] = Σ_j x[sources[i, j]], where -1 stands for no row. `uses` lists who takes each row of x.

    With both, the backward pass is a gather too. Autograd's own would add atomically, in bf16.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, uses: Tensor) -> Tensor:
        ctx.save_for_backward(uses)
        return _sum_rows(x, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _sum_rows(grad, *ctx.saved_tensors), None, None


def _sum_rows(x: Tensor, sources: Tensor) -> Tensor:
    return torch.where(sources[..., None] >= 0, x[sources], 0).sum(1)


def dispatch(
    x: Tensor,
    ranks: Tensor,
    expert_ids: Tensor,
    gates: Tensor,
    experts: Experts,
    capacity: int,
    group: dist.ProcessGroup,
) -> tuple[Tensor, Tensor]:
    """The experts' result, and the capacity that it takes. If that is above `capacity`, tokens were left out.

    A slot is one of a token's k choices. `ranks` and `expert_ids`, both [tokens, k], give its rank and its
    expert there. `experts` gets one slot per row, with an id of -1 and a gate of 0 for padding.
    """
    destinations = ranks.flatten()
    counts = (destinations == torch.arange(group.size(), device=x.device)[:, None]).cumsum(1)
    positions = counts.gather(0, destinations[None])[0] - 1
    row_of_slot = torch.where(positions < capacity, destinations * capacity + positions, -1)
    slots = torch.arange(len(destinations), device=x.device)
    # The slots without a row all go to one more, which is then cut off.
    slot_of_row = slots.new_full((group.size() * capacity + 1,), -1).index_put((row_of_slot,), slots)[
        :-1, None
    ]
    token_of_row, rows_of_token = slot_of_row // ranks.shape[1], row_of_slot.view(ranks.shape)

    labels = torch.stack([gates, expert_ids.to(gates.dtype) + 1], dim=-1).flatten(0, 1)
    labels = all_to_all(_SumRows.apply(labels, slot_of_row, row_of_slot[:, None]), group)
    rows = all_to_all(_SumRows.apply(x, token_of_row, rows_of_token), group)
    results = all_to_all(experts(rows, labels[:, 1:].long() - 1, labels[:, :1].contiguous()), group)
    return _SumRows.apply(results, rows_of_token, token_of_row), counts[:, -1].max()
