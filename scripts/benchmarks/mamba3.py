"""Mamba-3, forward and backward: 32 heads, P 64, N 128, one group, 32 angles, with skip and gate."""

import importlib.util
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import Workload, require_training_close
from hydralm.kernels.mamba3 import Mamba3Inputs, Mamba3Weights, mamba3
from hydralm.model.mixers.mamba3 import Mamba3, Mamba3Config

WIDTH, HEADS, HEAD_DIM, STATE_SIZE, ANGLES = 1024, 32, 64, 128, 32

Tensors = dict[str, Tensor]


def _operands(batch: int, length: int, rank: int) -> Tensors:
    normal = partial(torch.randn, device="cuda")
    tokens = partial(normal, batch, length, dtype=torch.bfloat16)
    dt = torch.exp(torch.linspace(-2.3, -6.9, HEADS, device="cuda") + normal(batch, length, HEADS))
    operands = {name: tokens(rank, 1, STATE_SIZE) for name in ("q", "k")}
    operands |= {name: tokens(HEADS, HEAD_DIM) for name in ("v", "z")}
    operands |= {"adt": -dt * torch.exp(0.5 * normal(dt.shape)), "dt": dt, "trap": tokens(HEADS)}
    operands |= {"angles": tokens(HEADS, ANGLES), "skip": normal(HEADS)}
    operands |= {name: normal(HEADS, rank, STATE_SIZE) for name in ("q_bias", "k_bias")}
    if rank > 1:
        operands |= {name: normal(HEADS, rank, HEAD_DIM) for name in ("v_up", "z_up", "down")}
    return operands


def _grouped(operands: Tensors) -> tuple[Mamba3Inputs, Mamba3Weights]:
    inputs = Mamba3Inputs._make(operands[name] for name in Mamba3Inputs._fields)
    return inputs, Mamba3Weights._make(operands.get(name) for name in Mamba3Weights._fields)


def _ours(operands: Tensors, doc_ids: Tensor | None, backend: str) -> Tensor:
    pairing = "adjacent" if operands["q"].shape[2] == 1 else "half"
    return mamba3(*_grouped(operands), pairing=pairing, doc_ids=doc_ids, backend=backend)[0]


def _authors(operands: Tensors) -> Tensor:
    x, w = _grouped(operands)
    shared = {"V": x.v, "Z": x.z, "D": w.skip, "Angles": x.angles.float()}
    shared |= {"ADT": x.adt.mT, "DT": x.dt.mT, "Trap": x.trap.mT}
    keys = {"Q": x.q, "K": x.k, "Q_bias": w.q_bias, "K_bias": w.k_bias}
    rank = x.q.shape[2]
    if rank == 1:
        from mamba_ssm.ops.triton.mamba3.mamba3_siso_combined import mamba3_siso_combined

        keys = {name: key.squeeze(key.dim() // 2) for name, key in keys.items()}
        return mamba3_siso_combined(**keys, **shared, chunk_size=64)
    from mamba_ssm.ops.tilelang.mamba3.mamba3_mimo import mamba3_mimo

    shared |= {"MIMO_V": w.v_up, "MIMO_Z": w.z_up, "MIMO_Out": w.down}
    return mamba3_mimo(**keys, **shared, chunk_size=64 // rank, rotary_dim_divisor=4, dtype=x.v.dtype)


def _packed(batch: int, length: int) -> Tensor:
    """Ids of documents that average 300 tokens."""
    return torch.randint(300, (batch, length), device="cuda").eq(0).cumsum(1, dtype=torch.int32)


def _training(forward: Callable[[Tensors], Tensor], tensors: Tensors, d_y: Tensor) -> Callable[[], Tensors]:
    def run() -> Tensors:
        y = forward(tensors)
        gradients = torch.autograd.grad(y, list(tensors.values()), d_y.type_as(y))
        return dict(zip(("y", *tensors), (y.detach(), *gradients), strict=True))

    for x in tensors.values():
        x.requires_grad_()
    return run


def _agree(ours: Callable[[], Tensors], exact: Callable[[], Tensors]) -> None:
    require_training_close(ours(), exact())


def op(rank: int, batch: int = 4, length: int = 4096, packed: bool = False) -> Workload:
    operands = _operands(batch, length, rank)
    d_y, doc_ids = torch.randn_like(operands["v"]), _packed(batch, length) if packed else None
    kernels, reference = (partial(_ours, doc_ids=doc_ids, backend=name) for name in ("triton", "torch"))
    ours = _training(kernels, operands, d_y)
    has_peer = not packed and importlib.util.find_spec("mamba_ssm") is not None
    return Workload(
        ours=ours,
        check=lambda: _agree(
            ours, _training(reference, {n: x.detach().float() for n, x in operands.items()}, d_y)
        ),
        fallback=_training(torch.compile(lambda tensors: reference(tensors), fullgraph=True), operands, d_y),
        peer=_training(_authors, operands, d_y) if has_peer else None,
    )


def _layers() -> tuple[Mamba3, Mamba3]:
    config = Mamba3Config(rank=4, state_size=STATE_SIZE, head_dim=HEAD_DIM)
    ours, reference = (Mamba3(WIDTH, config, backend=name).cuda() for name in ("triton", "torch"))
    reference.load_state_dict(ours.state_dict())
    return ours, reference


def layer(batch: int = 4, length: int = 4096) -> Workload:
    """The compiled layer, projections included, on packed documents."""
    x, d_y = torch.randn(2, batch, length, WIDTH, device="cuda", dtype=torch.bfloat16)
    doc_ids = _packed(batch, length)

    def training(module: Mamba3, x: Tensor) -> Callable[[], Tensors]:
        return _training(lambda t: module(t["x"], doc_ids), {"x": x, **dict(module.named_parameters())}, d_y)

    kernels, reference = _layers()
    kernels.compile(fullgraph=True)
    ours = training(kernels, x.clone())
    return Workload(ours=ours, check=lambda: _agree(ours, training(reference, x.float())))


def step(batch: int = 16) -> Workload:
    """One token of the op, without gradients."""
    operands = _grouped(_operands(batch, 1, rank=4))
    state = _layers()[0].new_state(batch, 1, torch.device("cuda"), torch.bfloat16)
    for part in state:
        part.normal_()

    @torch.no_grad()
    def run(backend: str) -> Tensors:
        y, final = mamba3(*operands, pairing="half", state=state, backend=backend)
        assert final is not None
        return {"y": y, "h": final.h, "k": final.k}

    ours, reference = partial(run, "triton"), partial(run, "torch")
    return Workload(
        ours=ours, check=partial(_agree, ours, reference), fallback=torch.compile(lambda: reference())
    )


CASES = {
    "mamba3_mimo": partial(op, 4),
    "mamba3_mimo_packed": partial(op, 4, packed=True),
    "mamba3_mimo_long": partial(op, 4, 1, 16384),
    "mamba3_siso": partial(op, 1),
    "mamba3_siso_packed": partial(op, 1, packed=True),
    "mamba3_siso_long": partial(op, 1, 1, 16384),
    "mamba3_layer": layer,
    "mamba3_step": step,
}
