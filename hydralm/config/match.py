"""The schema of the config key `match`."""

from dataclasses import dataclass, field

from hydralm.common.settings import require, require_choice, require_positive

FEED_FORWARD_WIDTHS = ("model.moe.width", "model.moe.shared_width", "model.mlp.width")


@dataclass
class MatchConfig:
    by: str = "none"  # none, active_parameters or flops (a token)
    target: int | None = None  # in a sweep, None is the cost of the model without the swept settings
    adjust: list[str] = field(default_factory=lambda: list(FEED_FORWARD_WIDTHS))  # scaled together

    def check(self) -> None:
        require_choice("match.by", self.by, ("none", "active_parameters", "flops"))
        if self.target is not None:
            require_positive("match.target", self.target)
            require(self.by != "none", "match.target", self.target, "needs match.by")
