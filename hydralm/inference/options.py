"""What a caller chooses about generated text. It is checked without PyTorch."""

from dataclasses import dataclass

from hydralm.common.settings import require, require_non_negative, require_positive

MAX_TOKENS = 256  # unless the caller says otherwise
MAX_TOKENS_LIMIT = 1_000_000  # the key/value cache and the random numbers are allocated up front


@dataclass(frozen=True)
class Sampling:
    """How each token is chosen. The temperature applies first, then top-k, then top-p."""

    temperature: float = 1.0  # 0 always takes the likeliest token
    top_k: int | None = None  # keep only this many of the likeliest
    top_p: float = 1.0  # keep only the fewest whose probabilities add up to this
    seed: int | None = None  # None gives new text every time

    def __post_init__(self) -> None:
        require_non_negative("temperature", self.temperature)
        require(self.top_k is None or self.top_k >= 1, "top_k", self.top_k, "must be at least 1")
        require(0 < self.top_p <= 1, "top_p", self.top_p, "must be above 0 and at most 1")
        require_non_negative("seed", self.seed or 0)


def check_max_tokens(max_tokens: int) -> None:
    require_positive("max_tokens", max_tokens)
    require(max_tokens <= MAX_TOKENS_LIMIT, "max_tokens", max_tokens, f"must be at most {MAX_TOKENS_LIMIT:,}")
