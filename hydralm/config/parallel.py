"""How a run is spread over its ranks."""

from dataclasses import dataclass

from hydralm.common.settings import require, require_positive


@dataclass(frozen=True)
class ParallelConfig:
    ep: int = 1  # ranks that split the experts
    shard: int | str = "all"  # ranks that split each weight: all, node, or a number; 1 replicates

    def check(self) -> None:
        require_positive("parallel.ep", self.ep)
        known = self.shard in ("all", "node") if isinstance(self.shard, str) else self.shard > 0
        require(known, "parallel.shard", self.shard, "must be all, node or a number of ranks")
