"""How a run is spread over its ranks."""

from dataclasses import dataclass

from hydralm.common.settings import require, require_positive

SHARD_NAMES = ("auto", "optimizer", "all", "node")


@dataclass(frozen=True)
class ParallelConfig:
    ep: int = 1  # ranks that split the experts
    # Ranks that split each weight: all, node, or a number; 1 replicates. `optimizer` keeps the weights
    # whole and splits only their optimizer. `auto` is `optimizer` if that fits, and otherwise `all`.
    shard: int | str = "all"
    timeout_seconds: float = 600.0  # for which a rank may hang before the job ends

    def check(self) -> None:
        require_positive("parallel.timeout_seconds", self.timeout_seconds)
        require_positive("parallel.ep", self.ep)
        known = self.shard in SHARD_NAMES if isinstance(self.shard, str) else self.shard > 0
        require(known, "parallel.shard", self.shard, f"must be {', '.join(SHARD_NAMES)} or a number of ranks")
