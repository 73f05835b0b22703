"""What one rank sends in a step, with ring collectives and balanced routing, and how long it takes."""

from typing import NamedTuple

from hydralm.parallel.capacity import HEADROOM
from hydralm.parallel.layout import Layout
from hydralm.planning.weights import FP32, Weights, size_of_matrices

KINDS = ("dense_weights", "dense_gradients", "expert_weights", "expert_gradients", "tokens", "muon_updates")
LINK_SHARE = 0.8  # a guess


class Links(NamedTuple):
    """The bandwidths of one rank, in GB/s one way."""

    node_size: int
    within_node: float
    between_nodes: float


class Transfer(NamedTuple):
    kind: str
    chunk: int  # the bytes that go to each other rank of the group
    ranks: int  # of the group
    stride: int  # between their numbers

    @property
    def sent(self) -> int:
        return (self.ranks - 1) * self.chunk

    def seconds(self, links: Links) -> float:
        gb_per_s = links.within_node
        if self.ranks * self.stride > links.node_size:
            # A ring leaves a node once, through the network cards of all its ranks there.
            cards = 1 if self.kind == "tokens" else max(1, links.node_size // self.stride)
            gb_per_s = min(gb_per_s, cards * links.between_nodes)
        return self.sent / (1e9 * gb_per_s * LINK_SHARE)


def traffic_of(weights: Weights, layout: Layout, micro_batches: int, exchanged: int) -> list[Transfer]:
    """`exchanged` is the size of the rows that one rank gives to all-to-alls in a step, without padding."""
    shard, peers, owners, ep = layout.shard, layout.expert_shard, layout.expert_owners, layout.ep
    replicas, expert_replicas = layout.ranks // shard, layout.ranks // owners
    whole, sharded = FP32 * weights.bucket_share(layout), FP32 * weights.sharded(layout) // shard
    masters = FP32 * weights.masters // owners
    gathered = 0 if layout.whole else weights.gathered_bytes // shard
    updates = 0 if layout.whole else FP32 * size_of_matrices(weights.dense_matrices) // shard
    # An all-reduce is a reduce-scatter and an all-gather.
    return [
        Transfer("dense_weights", whole + 2 * micro_batches * gathered, shard, 1),
        Transfer("dense_gradients", whole + micro_batches * sharded, shard, 1),
        Transfer("dense_gradients", 2 * (whole + sharded) // replicas, replicas, shard),
        Transfer("expert_weights", weights.packed_bytes // owners, peers, ep),
        Transfer("expert_gradients", (1 if layout.whole else micro_batches) * masters, peers, ep),
        Transfer("expert_gradients", 2 * masters // expert_replicas, expert_replicas, owners),
        Transfer("tokens", int(HEADROOM * exchanged) // ep, ep, 1),
        Transfer("muon_updates", updates, shard, 1),
    ]


def bytes_by_kind(transfers: list[Transfer]) -> dict[str, int]:
    return {kind: sum(each.sent for each in transfers if each.kind == kind) for kind in KINDS}
