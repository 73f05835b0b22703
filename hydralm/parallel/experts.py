"""An expert bank spread over ranks.

A rank *owns* a few whole experts: their masters, gradients and optimizer state. It *runs* the experts
of its `expert_shard` peers too, from their packed bytes, which it gathers once per optimizer step.
FSDP would gather the fp32 masters instead, for every micro-batch.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from hydralm.kernels.experts import ExpertWeights, routed_experts
from hydralm.model.expert_bank import PROJECTIONS, ExpertBank, QuantisationError
from hydralm.parallel.dispatch import dispatch
from hydralm.parallel.tensors import local


class ExpertGroups(NamedTuple):
    owners: DeviceMesh  # [replicas, expert_shard · ep]
    dispatch: dist.ProcessGroup  # ranks that run different experts
    peers: dist.ProcessGroup  # ranks that run the same experts and own different ones


class ShardedBank(ExpertBank):
    """Its state dict has the keys and the global shapes of the bank that it replaces."""

    _owned: ExpertBank

    def __init__(self, whole: ExpertBank, groups: ExpertGroups, dtype: torch.dtype) -> None:
        experts, width, hidden = whole.shapes["down_proj"]
        share = experts // groups.owners.size(1)
        first = share * groups.owners.get_local_rank(1)
        settings = {"weights": whole.weights, "scale_rule": whole.scale_rule, "backend": whole.backend}
        with torch.device("meta"):
            super().__init__(experts, width, hidden, **settings)  # type: ignore[arg-type]
            owned = ExpertBank(share, width, hidden, **settings)  # type: ignore[arg-type]
        state = {name: tensor[first : first + share] for name, tensor in whole.state_dict().items()}
        owned.to_empty(device=next(iter(state.values())).device).load_state_dict(state)

        for name, _ in list(self.named_buffers()):
            setattr(self, name, None)
        for name, tensor in owned.state_dict().items():
            shared = DTensor.from_local(tensor, groups.owners, [Replicate(), Shard(0)], run_check=False)
            setattr(self, name, shared if self.frozen else nn.Parameter(shared))
        vars(self)["_owned"] = owned  # not a child: the DTensors above already hold its memory
        self._groups, self._dtype, self._share = groups, dtype, share
        self.waits_for_host = groups.dispatch.size() > 1  # to learn the sizes of the all-to-all
        self._sinks = [self._gradient_sink(name) for name in PROJECTIONS]
        self._running: list[ExpertWeights] = []
        self.repack()

    @torch.no_grad()
    def repack(self, quantise: bool = True) -> None:
        if "_owned" not in vars(self):  # still on the meta device
            return
        self._owned.repack(quantise)
        self.quantised = self._owned.quantised
        self._running = [
            ExpertWeights(
                self._gather(own.values), None if own.scales is None else self._gather(own.scales), sink
            )
            for own, sink in zip(self._owned.operands(self._dtype), self._sinks, strict=True)
        ]

    def forward(self, x: Tensor, expert_ids: Tensor, gates: Tensor) -> Tensor:
        if not self.waits_for_host:
            return self._run(x, expert_ids, gates)
        return self._dispatch(x, expert_ids, gates)

    def quantisation_error(self) -> QuantisationError:
        """Of this rank's own experts."""
        return self._owned.quantisation_error()

    def reduce_over_replicas(self) -> None:
        """Once per step, after the last micro-batch."""
        if self._groups.owners.size(0) > 1:
            for master in self.parameters():
                dist.all_reduce(local(master.grad), group=self._groups.owners.get_group(0))  # type: ignore[arg-type]

    def _run(self, x: Tensor, expert_ids: Tensor, gates: Tensor) -> Tensor:
        return routed_experts(x, expert_ids, gates, *self._running, backend=self.backend)

    @torch.compiler.disable
    def _dispatch(self, x: Tensor, expert_ids: Tensor, gates: Tensor) -> Tensor:
        # Owner o is peer o // ep of the dispatch group's rank o % ep.
        ep, per_rank = self._groups.dispatch.size(), self._share * self._groups.peers.size()
        owner, index = expert_ids // self._share, expert_ids % self._share
        places = owner % ep * per_rank + owner // ep * self._share + index
        return dispatch(x, places, gates, self._run, per_rank, self._groups.dispatch)

    def _gather(self, own: Tensor) -> Tensor:
        peers = self._groups.peers
        if peers.size() == 1:
            return own.detach()
        gathered = own.new_empty(peers.size() * len(own), *own.shape[1:])
        dist.all_gather(list(gathered.chunk(peers.size())), own.detach(), group=peers)
        return gathered

    def _gradient_sink(self, name: str) -> Tensor | None:
        """Stands in for the masters of the experts that this rank runs, with their shape and no memory."""
        if self.frozen:
            return None
        master, peers = self.get_parameter(name), self._groups.peers
        sink = local(master).new_zeros(()).expand(peers.size() * self._share, *master.shape[1:])

        def hand_to_owners(sink: Tensor) -> None:
            assert sink.grad is not None and master.grad is not None
            grad, sink.grad = sink.grad.contiguous(), None
            own = grad if peers.size() == 1 else torch.empty_like(grad[: self._share])
            if peers.size() > 1:
                dist.reduce_scatter(own, list(grad.chunk(peers.size())), group=peers)
            local(master.grad).add_(own)

        sink.requires_grad_().register_post_accumulate_grad_hook(hand_to_owners)
        return sink
