"""The token shift: each channel adds a learned share of its value at the token before."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hydralm.model.states import clear_at_boundary, tracking_documents

INITIAL_SHARE = 0.5  # the most, of either sign


class ShiftState(NamedTuple):
    last: Tensor  # [batch, 1, width]


class TrackedShiftState(ShiftState):
    """Also holds `last_doc_ids`: see model/states.py."""


class TokenShift(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.share = nn.Parameter(torch.empty(width))

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.share, -INITIAL_SHARE, INITIAL_SHARE)

    def new_state(self, batch_size: int, device: torch.device, dtype: torch.dtype) -> ShiftState:
        last = torch.zeros(batch_size, 1, len(self.share), device=device, dtype=dtype)
        return tracking_documents(TrackedShiftState(last))

    def forward(self, x: Tensor, doc_ids: Tensor | None, state: ShiftState | None) -> Tensor:
        clear_at_boundary(state, doc_ids)
        if state is None:
            before = F.pad(x[:, :-1], (0, 0, 1, 0))
        else:
            before = torch.cat([state.last, x[:, :-1]], dim=1)
            state.last.copy_(x[:, -1:].detach())
        if doc_ids is not None:
            starts = F.pad(doc_ids[:, 1:] != doc_ids[:, :-1], (1, 0))
            before = before.masked_fill(starts[..., None], 0)
        return (x + self.share * before).to(x.dtype)
