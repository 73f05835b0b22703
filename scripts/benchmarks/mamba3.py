"""Mamba-3, forward and backward: 32 heads, P 64, N 128, one group, 32 angles, with skip and gate."""

import importlib.util
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import (
    TOLERANCE,
    WIDTH,
    Workload,
    example,
    layer_workload,
    micro_batch,
    with_rows,
    workload,
)
from hydralm.common.comparison import assert_close
from hydralm.kernels.description import Case, MicroBatch, Tensors
from hydralm.kernels.mamba3 import mamba3
from hydralm.kernels.mamba3.description import operands
from hydralm.model.mixers.mamba3 import Mamba3, Mamba3Config

SHAPE = {"heads": 32, "head_dim": 64, "state_size": 128, "groups": 1, "angles": 32, "output_norm": False}
LAYER = partial(Mamba3, WIDTH, Mamba3Config(rank=4, state_size=128, head_dim=64))


def _example(batch: MicroBatch, rank: int) -> Case:
    """Each head has its own angles, as the authors' kernels take them."""
    case = example("mamba3", batch, **SHAPE, rank=rank, pairing="adjacent" if rank == 1 else "half")
    return with_rows(case, angles=batch.activation(SHAPE["heads"], SHAPE["angles"]))


def _authors(tensors: Tensors) -> Tensor:
    x, w = operands(tensors)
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


def op(rank: int, rows: int = 4, seq_len: int = 4096, packed: bool = False) -> Workload:
    batch = micro_batch(rows, seq_len, packed)
    has_peer = not packed and importlib.util.find_spec("mamba_ssm") is not None
    return workload(_example(batch, rank), batch, peer=_authors if has_peer else None)


def step(rows: int = 16) -> Workload:
    """One token of the op, without gradients."""
    batch = micro_batch(rows, 1)
    case = _example(batch, rank=4)
    arguments = operands({**case.rows, **case.weights})
    state = LAYER().new_state(rows, 1, batch.device, batch.dtype)
    for part in state:
        part.normal_()

    @torch.no_grad()
    def run(backend: str) -> Tensors:
        y, final = mamba3(*arguments, pairing="half", state=state, backend=backend)
        assert final is not None
        return {"y": y, "h": final.h, "k": final.k}

    def check() -> None:
        got = run("triton")
        for name, expected in run("torch").items():
            assert_close(got[name], expected, TOLERANCE.output if name == "y" else TOLERANCE.gradient, name)

    return Workload(partial(run, "triton"), check, torch.compile(lambda: run("torch")))


CASES = {
    "mamba3_mimo": partial(op, 4),
    "mamba3_mimo_packed": partial(op, 4, packed=True),
    "mamba3_mimo_long": partial(op, 4, 1, 16384),
    "mamba3_siso": partial(op, 1),
    "mamba3_siso_packed": partial(op, 1, packed=True),
    "mamba3_siso_long": partial(op, 1, 1, 16384),
    "mamba3_layer": partial(layer_workload, LAYER, "auto"),
    "mamba3_step": step,
}
