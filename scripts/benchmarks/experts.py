"""The experts' cases. Each includes the routing sort; the peer is bf16 `torch._grouped_mm`, compiled."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import OUTPUT_TOLERANCE, Workload, require_close, require_training_close
from hydralm.model.expert_bank import ExpertBank

EXPERTS, TOP_K = 32, 4


def make_banks(width: int, hidden: int, weights: str) -> tuple[ExpertBank, ExpertBank]:
    """Ours, and the same weights on the torch backend."""
    with torch.device("cuda"):
        ours, plain = (
            ExpertBank(EXPERTS, width, hidden, weights=weights, backend=b) for b in ("auto", "torch")
        )
    plain.load_state_dict(ours.state_dict())
    return ours, plain


def make_peer(width: int, hidden: int) -> tuple[Callable[..., Tensor], list[Tensor]]:
    shapes = ((EXPERTS, 2 * hidden, width), (EXPERTS, width, hidden))
    gate_up, down = (
        (torch.randn(shape, device="cuda") * 0.02).bfloat16().requires_grad_() for shape in shapes
    )

    def peer(x: Tensor, expert_ids: Tensor, gates: Tensor) -> Tensor:
        sorted_ids, order = expert_ids.flatten().sort()
        ends = torch.searchsorted(
            sorted_ids, torch.arange(EXPERTS, device="cuda"), right=True, out_int32=True
        )
        gate, up = torch._grouped_mm(x[order // TOP_K], gate_up.mT, ends).chunk(2, dim=-1)
        rows = torch._grouped_mm(F.silu(gate) * up, down.mT, ends)
        return (rows[order.argsort()].unflatten(0, gates.shape) * gates[..., None]).sum(1).to(x.dtype)

    return torch.compile(peer), [gate_up, down]


def training(weights: str, skew: float = 0.0) -> Workload:
    """With `skew`, an expert's popularity falls as its rank to that power."""
    tokens, width, hidden = 4 * 4096, 1024, 512
    ours, plain = make_banks(width, hidden, weights)
    x, grad_y = torch.randn(2, tokens, width, device="cuda", dtype=torch.bfloat16).unbind()
    popularity = (torch.randperm(EXPERTS, device="cuda") + 1.0) ** -skew
    expert_ids = popularity.expand(tokens, -1).multinomial(TOP_K)
    gates = torch.rand(tokens, TOP_K, device="cuda")

    def step(model: Callable[..., Tensor], parameters: list[Tensor], x: Tensor = x) -> list[Tensor]:
        leaves = [x.detach().requires_grad_(), gates.detach().requires_grad_()]
        y = model(leaves[0], expert_ids, leaves[1])
        return [y.detach(), *torch.autograd.grad(y, leaves + parameters, grad_y.to(y.dtype))]

    def check() -> None:
        names = ("y", "x", "gates", "gate_up", "down")
        got = dict(zip(names, step(ours, list(ours.parameters())), strict=False))
        expected = dict(zip(names, step(plain, list(plain.parameters()), x.float()), strict=False))
        require_training_close(got, expected)

    return Workload(
        ours=partial(step, ours, list(ours.parameters())),
        check=check,
        fallback=partial(step, torch.compile(plain), list(plain.parameters())),
        peer=partial(step, *make_peer(width, hidden)),
    )


def repacking() -> Workload:
    ours, plain = make_banks(1024, 512, "mxfp4")

    def check() -> None:
        require_close(dict(ours.named_buffers()), dict(plain.named_buffers()), 0.0)

    return Workload(ours=ours.repack, check=check, fallback=plain.repack)


def decoding(tokens: int, experts_hit: int) -> Workload:
    width = 2880
    ours, plain = make_banks(width, width, "mxfp4_frozen")
    expert_ids = torch.empty(0)
    while len(expert_ids.unique()) != experts_hit:
        expert_ids = torch.rand(tokens, EXPERTS).topk(TOP_K).indices
    x = torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16)
    routing = (expert_ids.cuda(), torch.rand(tokens, TOP_K, device="cuda"))

    def run(model: Callable[..., Tensor], x: Tensor = x) -> Tensor:
        with torch.no_grad():
            return model(x, *routing)

    return Workload(
        ours=partial(run, ours),
        check=lambda: require_close({"y": run(ours)}, {"y": run(plain, x.float())}, OUTPUT_TOLERANCE),
        fallback=partial(run, torch.compile(plain)),
        peer=partial(run, make_peer(width, width)[0]),
        cold_l2=True,
    )


CASES = {
    "experts": partial(training, "mxfp4"),
    "experts_skewed": partial(training, "mxfp4", skew=1.0),
    "experts_frozen": partial(training, "mxfp4_frozen"),
    "experts_bf16": partial(training, "bf16"),
    "experts_repack": repacking,
    "experts_decode_1": partial(decoding, 1, experts_hit=4),
    "experts_decode_16": partial(decoding, 16, experts_hit=27),
}
