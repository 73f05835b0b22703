"""Which ranks hold what. Every rank is data-parallel, whatever else it does."""

import math
import os
from typing import NamedTuple

from hydralm.common.settings import require
from hydralm.config.schema import RunConfig


class Layout(NamedTuple):
    ranks: int
    shard: int  # ranks that split the dense parameters
    ep: int  # ranks that split the experts' work
    expert_shard: int  # ranks that do the same experts' work and split their masters
    whole: bool  # every rank keeps the dense weights whole, so that only their optimizer is split

    @property
    def expert_owners(self) -> int:
        """Ranks that hold one copy of the experts' masters between them."""
        return self.ep * self.expert_shard

    def describe(self) -> str:
        weights = "whole weights, their optimizer split" if self.whole else "weights sharded by FSDP2"
        return f"{self.ranks}: {weights} over {self.shard}, experts split over {self.ep}"


def plan_layout(config: RunConfig, ranks: int, node_size: int | None = None) -> Layout:
    """Refuses sizes that do not divide. `auto` gets whole weights here, and the planner may overrule that."""
    ep, named = config.parallel.ep, config.parallel.shard
    node = node_size or int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    # Within a node where possible: only a rank's share then crosses the network.
    owners = ranks if node == 1 or ranks % node else node
    shard = {"all": ranks, "node": node}.get(named, owners) if isinstance(named, str) else named
    for key, value, size in (("parallel.ep", ep, ep), ("parallel.shard", named, shard)):
        fix = f"must divide the number of ranks, {ranks}, which torchrun --nproc-per-node sets"
        require(ranks % size == 0, key, value, fix)
    counts = {f"{key}.experts": each.experts for key, each in config.model.expert_settings().items()}
    require(ep == 1 or bool(counts), "parallel.ep", ep, "needs experts, such as an E, in model.pattern")
    for key, count in counts.items():
        require(count % ep == 0, "parallel.ep", ep, f"must divide {key}={count}")
    if ranks > 1:
        fix = "cannot hold the communication between layers; use compile=regional"
        require(config.compile.mode != "full", "compile", "full", fix)
        require(not config.train.take_turns, "train.take_turns", True, "is for runs of one rank")
    # Masters are split as far as whole experts allow, and replicated beyond that.
    expert_shard = math.gcd(max(1, shard // ep), *(count // ep for count in counts.values()), ranks // ep)
    return Layout(ranks, shard, ep, expert_shard, whole=named in ("auto", "optimizer", 1))
