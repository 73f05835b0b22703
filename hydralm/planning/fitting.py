"""`parallel.shard=auto` and `train.micro_batch_size=auto`."""

import os
from dataclasses import replace

import torch

from hydralm.common.errors import UserError
from hydralm.config.defaults import Plan
from hydralm.config.schema import RunConfig
from hydralm.kernels.registry import OPS
from hydralm.model.config import KernelConfig
from hydralm.model.stack import HydraLM, meta_model
from hydralm.parallel.layout import Layout
from hydralm.planning.planner import USABLE_SHARE, Planner
from hydralm.planning.weights import Weights, state_of

GIB = 2**30
SMALL_SHARE = 0.05


def fitting_layout(config: RunConfig, whole: Layout, device: torch.device) -> Layout:
    """`whole` if a micro-batch of `config` is planned to fit `device` with it, and otherwise FSDP's."""
    model, capacity = meta_model(config.model, config.kernels, device), _capacity(config, whole, device)
    # Tracing takes seconds, and sharding so little would not decide anything.
    if sum(state_of(Weights.of(model, model, config.optim), whole, config.optim)) < SMALL_SHARE * capacity:
        return whole
    planner = _planner(config, whole, device)
    planner.shard_unless_it_fits(Plan.of(config).micro_batch_size, capacity)
    return planner.layout


def fitting_micro_batch(config: RunConfig, layout: Layout, device: torch.device) -> int:
    """The largest micro-batch that divides a rank's share of the batch, and that is planned to fit `device`.

    `config` has its other defaults filled in.
    """
    planner, capacity = _planner(config, layout, device), _capacity(config, layout, device)
    if rows := planner.automatic_micro_batch(capacity):
        return rows
    raise UserError(
        f"train.micro_batch_size=auto finds that one sequence needs {sum(planner.memory(1)) / GIB:.1f} GiB, "
        f"more than {USABLE_SHARE:.0%} of the {capacity / GIB:.1f} GiB available. `hydralm plan` shows where "
        "it goes. Try train.recompute, a shorter train.seq_len, more ranks or a smaller model."
    )


def _planner(config: RunConfig, layout: Layout, device: torch.device) -> Planner:
    model = meta_model(config.model, config.kernels, device)
    return Planner(config, layout, _kernels_on(device, model), model.dtype, on_gpu=device.type == "cuda")


def _capacity(config: RunConfig, layout: Layout, device: torch.device) -> float:
    return min(_available_bytes(device, layout), (config.train.memory_cap_gib or float("inf")) * GIB)


def _kernels_on(device: torch.device, model: HydraLM) -> KernelConfig:
    """A trace would take a GPU backend even for the ops that `device` leaves to torch."""
    kernels, calls = model.kernels, model.op_calls()
    backends = {
        (op, OPS[op].select(kernels.backend_of(op), device, model.dtype, shape).backend)
        for op, shape in calls
    }
    on_torch = {op for op, _ in calls} - {op for op, backend in backends if backend != "torch"}
    built_in = {op: "torch" for op in on_torch if hasattr(kernels, op)}
    return replace(
        kernels, **built_in, plugins=kernels.plugins | dict.fromkeys(on_torch - set(built_in), "torch")
    )


def _available_bytes(device: torch.device, layout: Layout) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    # Half of the host's memory, between ranks that may all be on it.
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 // layout.ranks
