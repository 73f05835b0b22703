"""The schema of the config key `match`."""

from dataclasses import dataclass, field

from hydralm.common.settings import require, require_choice, require_positive

FEED_FORWARD_WIDTHS = ("model.moe.width", "model.moe.shared_width", "model.mlp.width")


@dataclass(frozen=True)
class MatchConfig:
    by: str = "none"  # none, active_parameters, flops (per token) or time
    target: int | None = None  # in a sweep, None is the cost of the model without the swept settings
    adjust: list[str] = field(default_factory=lambda: list(FEED_FORWARD_WIDTHS))  # scaled together

    @property
    def resizes(self) -> bool:
        """At equal time, the arms keep their sizes and differ in their steps."""
        return self.by in ("active_parameters", "flops")

    def check(self) -> None:
        require_choice("match.by", self.by, ("none", "active_parameters", "flops", "time"))
        if self.target is not None:
            require_positive("match.target", self.target)
            require(self.resizes, "match.target", self.target, "needs match.by=active_parameters or flops")
