"""The schema of the config key `task`, which `data=parity`, `permutations` and `recall` fill in."""

from dataclasses import dataclass, field

from hydralm.common.settings import require, require_choice, require_positive

MAX_ITEMS = 6  # 720 permutations; the table of their products grows with the square


@dataclass(frozen=True)
class TaskConfig:
    name: str | None = None  # state_tracking or recall; None trains on `data`
    items: int = 3  # state tracking composes permutations of this many; 2 is parity
    pairs: int = 8  # recall's key-value pairs in a sequence
    symbols: int = 32  # recall draws from this many keys, and as many values
    test_lengths: list[int] = field(default_factory=lambda: [1, 2, 4, 8])  # multiples of train.seq_len

    def check(self) -> None:
        if self.name is not None:
            require_choice("task.name", self.name, ("state_tracking", "recall"))
        require(2 <= self.items <= MAX_ITEMS, "task.items", self.items, f"must be from 2 to {MAX_ITEMS}")
        require_positive("task.pairs", self.pairs)
        fix = f"must be at least task.pairs={self.pairs}, since no key appears in two pairs"
        require(self.symbols >= self.pairs, "task.symbols", self.symbols, fix)
        fix = "must list multiples of train.seq_len, such as [1,2,4]"
        require(min(self.test_lengths, default=0) >= 1, "task.test_lengths", self.test_lengths, fix)
