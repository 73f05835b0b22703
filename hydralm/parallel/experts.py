"""An expert bank spread over ranks.

A rank *owns* a few whole experts: their masters, gradients and optimizer state. It *runs* the experts
of its `expert_shard` peers too, from their packed bytes, which it gathers once per optimizer step.
FSDP would gather the fp32 masters instead, for every micro-batch.
"""

from collections import deque
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from hydralm.kernels.experts import ExpertWeights, routed_experts, select_backend
from hydralm.kernels.gradients import accumulate_in_place
from hydralm.model.expert_bank import PROJECTIONS, ExpertBank, QuantisationError
from hydralm.parallel import collectives
from hydralm.parallel.dispatch import dispatch
from hydralm.parallel.tensors import local, sharded_like

CAPACITY_MULTIPLE = 8


class GradientTransfers:
    """Gradients on their way to their owners. One layer's travel while the next layers compute."""

    def __init__(self) -> None:
        self._pending: deque[tuple[dist.Work, Tensor, Tensor]] = deque()

    def start(self, sink: Tensor, total: Tensor, peers: dist.ProcessGroup) -> None:
        """Take the gradient of `sink`. This rank's chunk of its sum will be added to `total`."""
        assert sink.grad is not None
        self.finish(leaving=len(PROJECTIONS) - 1)
        grad, sink.grad = sink.grad.contiguous(), None
        own = collectives.own_chunk(grad, peers)
        self._pending.append((collectives.reduce_scatter(own, grad, group=peers, async_op=True), own, total))

    def finish(self, leaving: int = 0) -> None:
        while len(self._pending) > leaving:
            work, own, total = self._pending.popleft()
            work.wait()
            total += own


class ExpertGroups(NamedTuple):
    owners: DeviceMesh  # [replicas, expert_shard · ep]
    dispatch: dist.ProcessGroup  # ranks that run different experts
    peers: dist.ProcessGroup  # ranks that run the same experts and own different ones
    transfers: GradientTransfers


class ShardedBank(ExpertBank):
    """Its state dict has the keys and the global shapes of the bank that it replaces.

    With `keeps_gradients` it adds up the gradients of all the experts that it runs, and their owners get them
    once per step. Otherwise they get them after each micro-batch, which takes less memory.
    """

    _owned: ExpertBank

    def __init__(
        self, whole: ExpertBank, groups: ExpertGroups, dtype: torch.dtype, keeps_gradients: bool
    ) -> None:
        experts, width, hidden = whole.shapes["down_proj"]
        share = experts // groups.owners.size(1)
        first = share * groups.owners.get_local_rank(1)
        settings = {"weights": whole.weights, "scale_rule": whole.scale_rule, "backend": whole.backend}
        with torch.device("meta"):
            super().__init__(experts, width, hidden, **settings)  # type: ignore[arg-type]
            owned = ExpertBank(share, width, hidden, **settings)  # type: ignore[arg-type]
        state = {name: tensor[first : first + share] for name, tensor in whole.state_dict().items()}
        device = next(iter(state.values())).device
        owned.to_empty(device=device).load_state_dict(state)

        for name, _ in list(self.named_buffers()):
            setattr(self, name, None)
        for name, tensor in owned.state_dict().items():
            shared = DTensor.from_local(tensor, groups.owners, [Replicate(), Shard(0)], run_check=False)
            setattr(self, name, shared if self.frozen else nn.Parameter(shared))
        vars(self)["_owned"] = owned  # not a child: the DTensors above already hold its memory
        self._groups, self._dtype, self._share = groups, dtype, share
        self.exchanges = groups.dispatch.size() > 1
        self.exchange_capacity = CAPACITY_MULTIPLE  # the rows for each rank, which `Capacities` sets
        self.needed_capacity = torch.zeros((), dtype=torch.int64, device=device)
        self._keeps_gradients = keeps_gradients or groups.peers.size() == 1
        self.totals: list[Tensor] = []  # what a step's gradients are added to
        self._sinks = [self._gradient_sink(name) for name in PROJECTIONS]
        self._running: list[ExpertWeights] = []
        self._gathered: dict[tuple[str, torch.dtype, int], Tensor] = {}
        self.repack()

    @torch.no_grad()
    def repack(self, quantise: bool = True) -> None:
        if "_owned" not in vars(self):  # still on the meta device
            return
        self._owned.repack(quantise)
        self.quantised = self._owned.quantised
        earlier, self._gathered = self._gathered, {}

        def gather(name: str, own: Tensor) -> Tensor:
            peers, key = self._groups.peers, (name, own.dtype, own.dim())
            if peers.size() == 1:
                return own.detach()
            # Into the same memory as before, which CUDA graphs read.
            whole = earlier[key] if key in earlier else own.new_empty(peers.size() * len(own), *own.shape[1:])
            collectives.all_gather(whole, own.detach(), group=peers)
            self._gathered[key] = whole
            return whole

        operands = zip(PROJECTIONS, self._owned.operands(self._dtype), self._sinks, strict=True)
        self._running = [
            ExpertWeights(
                gather(name, own.values), None if own.scales is None else gather(name, own.scales), sink
            )
            for name, own, sink in operands
        ]

    def forward(self, x: Tensor, expert_ids: Tensor, gates: Tensor) -> Tensor:
        if not self.exchanges:
            return routed_experts(x, expert_ids, gates, *self._running, backend=self.backend)
        # Owner o is peer o // ep of the dispatch group's rank o % ep.
        group, owner = self._groups.dispatch, expert_ids // self._share
        ranks, there = owner % group.size(), owner // group.size() * self._share + expert_ids % self._share
        y, needed = dispatch(x, ranks, there, gates, self._run_padded, self.exchange_capacity, group)
        self.needed_capacity.clamp_(min=needed)
        return y

    def quantisation_error(self) -> QuantisationError:
        """Of this rank's own experts."""
        return self._owned.quantisation_error()

    def finish_transfers(self) -> None:
        self._groups.transfers.finish()

    def reduce_gradients(self) -> None:
        """Once per step, after the last micro-batch."""
        self.finish_transfers()
        for total, master in zip(self.totals, self.parameters(), strict=True):
            if self._keeps_gradients:
                collectives.sum_own_chunk_(total, self._groups.peers)
            collectives.sum_(local(master.grad), self._groups.owners.get_group(0))  # type: ignore[arg-type]

    def _run_padded(self, rows: Tensor, expert_ids: Tensor, gates: Tensor) -> Tensor:
        # The GPU kernels pass over the padding's ids. The torch backend would spread NaN to the weights.
        if select_backend(self.backend, rows.device, rows.dtype, *self._running).backend == "torch":
            expert_ids = expert_ids.clamp(min=0)
        return routed_experts(rows, expert_ids, gates, *self._running, backend=self.backend)

    def _gradient_sink(self, name: str) -> Tensor | None:
        """Stands in for the masters of the experts that this rank runs, with their shape and no memory."""
        if self.frozen:
            return None
        master, peers = self.get_parameter(name), self._groups.peers
        shape = (peers.size() * self._share, *master.shape[1:])
        sink = local(master).new_zeros(()).expand(shape).requires_grad_()
        if self._keeps_gradients:
            sink.grad = total = sink.new_zeros(shape)
            accumulate_in_place([sink])
            own = collectives.own_chunk(total, peers)
        else:
            own = total = torch.zeros_like(local(master))
            transfers = self._groups.transfers
            sink.register_post_accumulate_grad_hook(lambda sink: transfers.start(sink, own, peers))
        master.grad = sharded_like(master, own)
        self.totals.append(total)
        return sink
