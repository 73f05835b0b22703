"""The table of ops, which the `kernels.` settings, `check`, `plan` and the benchmarks all read."""

from hydralm.kernels.attention.description import ATTENTION
from hydralm.kernels.description import Op
from hydralm.kernels.experts.description import EXPERTS
from hydralm.kernels.loss.description import LOSS
from hydralm.kernels.m2rnn.description import M2RNN
from hydralm.kernels.mamba3.description import MAMBA3
from hydralm.kernels.mhc.description import MHC
from hydralm.kernels.mlp.description import MLP
from hydralm.kernels.muon.description import MUON
from hydralm.kernels.rmsprop.description import RMSPROP

__all__ = ["OPS", "Op", "register_op"]

OPS: dict[str, Op] = {
    op.name: op for op in (MHC, MAMBA3, M2RNN, ATTENTION, EXPERTS, LOSS, MUON, MLP, RMSPROP)
}


def register_op(op: Op) -> Op:
    """Add a plugin's op, which gives it the setting `kernels.NAME`."""
    if not op.name.isidentifier():
        raise ValueError(f"An op's name must be a Python identifier, not {op.name!r}.")
    if reserved := sorted({"auto", "torch"} & set(op.backends)):
        raise ValueError(f"The op {op.name} lists {reserved[0]!r} as a backend. List only its GPU backends.")
    if OPS.setdefault(op.name, op) != op:
        raise ValueError(f"Another op is already registered as {op.name!r}. Choose a different name.")
    return op
