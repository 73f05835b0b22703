"""The settings under `model.streams`."""

from dataclasses import dataclass

from hydralm.common.settings import require, require_choice
from hydralm.kernels.mhc import MAX_STREAMS

DEFAULT_ITERATIONS = {"static": 5, "dynamic": 20}
# Both backends unroll Sinkhorn when compiled.
MAX_ITERATIONS = 50


@dataclass
class StreamsConfig:
    kind: str = "static"  # static, dynamic or none
    n: int = 2  # ignored by kind none
    sinkhorn_iterations: int | None = None  # unset: 5 for static streams, 20 for dynamic ones
    recompute: bool = False  # rebuild most sublayers' streams in the backward pass

    @property
    def count(self) -> int:
        """How many streams each token carries."""
        return 1 if self.kind == "none" else self.n

    @property
    def iterations(self) -> int:
        return self.sinkhorn_iterations or DEFAULT_ITERATIONS[self.kind]

    def check(self, width: int) -> None:
        require_choice("model.streams.kind", self.kind, ("static", "dynamic", "none"))
        require(1 <= self.n <= MAX_STREAMS, "model.streams.n", self.n, f"must be from 1 to {MAX_STREAMS}")
        require(
            self.sinkhorn_iterations is None or 1 <= self.sinkhorn_iterations <= MAX_ITERATIONS,
            "model.streams.sinkhorn_iterations",
            self.sinkhorn_iterations,
            f"must be from 1 to {MAX_ITERATIONS}, or null for the default",
        )
