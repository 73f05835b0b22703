"""The cost of one call of a PyTorch operator, from the table of ops or else from its FLOPs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from hydralm.kernels.description import Efficiency, Work
from hydralm.kernels.registry import OPS

FP32_MATMUL = Efficiency(0.04)  # a guess


def is_opaque(op: Any) -> bool:
    """Whether the compiler has to call this operator as it is, on operands that are in memory."""
    return op.namespace not in ("aten", "prims") or op.overloadpacket in flop_registry


def work_of(op: Any, arguments: Sequence[Any], options: dict[str, Any], result: Any) -> Work:
    """For an opaque operator. The tensors need only shapes and dtypes."""
    name = f"{op.namespace}::{op.overloadpacket.__name__}"
    cost = next((each.costs[name] for each in OPS.values() if name in each.costs), None)
    # PyTorch's formulas for attention ignore the causal mask, and in 2.11 refuse grouped queries.
    formula = None if cost and op.namespace == "aten" else flop_registry.get(op.overloadpacket)
    flops = formula(*arguments, **options, out_val=result) if formula else 0
    if cost:
        return cost(flops, *arguments)
    in_fp32 = op.namespace == "aten" and arguments[0].dtype == torch.float32
    return Work(FP32_MATMUL if in_fp32 else Efficiency(), flops)
