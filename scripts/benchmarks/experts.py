"""The experts' cases. Each includes the routing sort; the peer is bf16 `torch._grouped_mm`, compiled."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import DEVICE, WIDTH, Workload, example, micro_batch, with_rows, workload
from hydralm.common.comparison import assert_close
from hydralm.kernels.description import Tensors
from hydralm.model.expert_bank import ExpertBank

EXPERTS, TOP_K, HIDDEN = 32, 4, 512
SHAPE = {"experts": EXPERTS, "top_k": TOP_K, "scale_rule": "even"}


def _grouped_mm(tensors: Tensors) -> Tensor:
    x, expert_ids, gates = (tensors[name].flatten(0, 1) for name in ("x", "expert_ids", "gates"))
    sorted_ids, order = expert_ids.flatten().sort()
    ends = torch.searchsorted(sorted_ids, torch.arange(EXPERTS, device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // TOP_K], tensors["gate_up"].mT, ends).chunk(2, dim=-1)
    rows = torch._grouped_mm(F.silu(gate) * up, tensors["down"].mT, ends)
    y = (rows[order.argsort()].unflatten(0, gates.shape) * gates[..., None]).sum(1)
    return y.to(x.dtype).view_as(tensors["x"])


def _peer_weights(width: int, hidden: int) -> Tensors:
    sizes = {"gate_up": (EXPERTS, 2 * hidden, width), "down": (EXPERTS, width, hidden)}
    normal = partial(torch.normal, 0, 0.02, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    return {name: normal(size) for name, size in sizes.items()}


def training(weights: str, skew: float = 0.0) -> Workload:
    """With `skew`, an expert's popularity falls as its rank to that power."""
    batch = micro_batch()
    case = example("experts", batch, **SHAPE, width=WIDTH, hidden=HIDDEN, weights=weights)
    popularity = (torch.randperm(EXPERTS, device=DEVICE) + 1.0) ** -skew
    expert_ids = popularity.expand(batch.rows * batch.seq_len, -1).multinomial(TOP_K)
    case = with_rows(case, expert_ids=expert_ids.unflatten(0, (batch.rows, -1)))
    return workload(case, batch, peer=torch.compile(_grouped_mm), peer_weights=_peer_weights(WIDTH, HIDDEN))


def decoding(tokens: int, experts_hit: int) -> Workload:
    batch, width = micro_batch(tokens, 1), 2880
    expert_ids = torch.empty(0)
    while len(expert_ids.unique()) != experts_hit:
        expert_ids = torch.rand(tokens, 1, EXPERTS).topk(TOP_K).indices
    case = example("experts", batch, **SHAPE, width=width, hidden=width, weights="mxfp4_frozen")
    case = replace(with_rows(case, expert_ids=expert_ids.to(DEVICE)), d_output=None)
    peer, weights = torch.compile(_grouped_mm), _peer_weights(width, width)
    return replace(workload(case, batch, "cuda", peer=peer, peer_weights=weights), cold_l2=True)


def repacking() -> Workload:
    with DEVICE:
        ours, plain = (ExpertBank(EXPERTS, WIDTH, HIDDEN, backend=name) for name in ("auto", "torch"))
    plain.load_state_dict(ours.state_dict())
    ours.auto_repack = plain.auto_repack = False  # as in the trainer

    def check() -> None:
        for name, expected in plain.named_buffers():
            assert_close(ours.get_buffer(name), expected, 0.0, name)

    return Workload(ours.repack, check, plain.repack)


CASES = {
    "experts": partial(training, "mxfp4"),
    "experts_skewed": partial(training, "mxfp4", skew=1.0),
    "experts_frozen": partial(training, "mxfp4_frozen"),
    "experts_bf16": partial(training, "bf16"),
    "experts_repack": repacking,
    "experts_decode_1": partial(decoding, 1, experts_hit=4),
    "experts_decode_16": partial(decoding, 16, experts_hit=27),
}
