"""How a decoding state notices a document that starts with the first token of a call.

The states are named tuples that callers unpack and hand to the ops, so the last document id is an
attribute of a subclass and not one more field. A state without it always continues its document.
"""

from typing import Any, TypeVar

import torch
from torch import Tensor

State = TypeVar("State", bound=tuple[Tensor, ...])

NO_ID = torch.iinfo(torch.int64).min


def tracking_documents(state: State) -> State:
    """`state`, whose first field has the batch as its first axis, with room for each row's last id."""
    vars(state)["last_doc_ids"] = state[0].new_full(state[0].shape[:1], NO_ID, dtype=torch.int64)
    return state


def restarting_rows(state: Any, doc_ids: Tensor | None) -> Tensor | None:
    """Bool [batch]: the rows whose first id differs from the last that `state` saw. Notes the new last."""
    if doc_ids is None or (last := getattr(state, "last_doc_ids", None)) is None:
        return None
    if len(last) != len(doc_ids):
        raise ValueError(f"the state has {len(last)} rows, and the input has {len(doc_ids)}")
    restarting = (last != doc_ids[:, 0]) & (last != NO_ID)
    last.copy_(doc_ids[:, -1])
    return restarting


def clear_at_boundary(state: tuple[Tensor, ...] | None, doc_ids: Tensor | None) -> None:
    """For a state in which zeros start a document."""
    if state is not None and (rows := restarting_rows(state, doc_ids)) is not None:
        for tensor in state:
            tensor.masked_fill_(rows.view(-1, *[1] * (tensor.dim() - 1)), 0)
