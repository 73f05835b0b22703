"""What a whole sweep will cost, as the object that `hydralm plan -m --json` prints, and as text."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from hydralm.common.cards import CARDS
from hydralm.common.console import track
from hydralm.common.errors import UserError
from hydralm.config.schema import RunConfig, with_changes
from hydralm.config.sweeps import Arm
from hydralm.experiments.preview import as_trained
from hydralm.planning.display import BASES

Estimator = Callable[[RunConfig], dict[str, Any]]
HEADINGS = ("jobs", "parameters", "active", "tokens", "GiB", "each", "together")


def price_sweep(arms: Sequence[Arm], estimate: Estimator) -> dict[str, Any]:
    """An arm that would be refused has an `error` in place of its figures, and costs nothing."""
    plans: dict[str, dict[str, Any]] = {}

    def estimate_once(config: RunConfig) -> dict[str, Any]:
        """Tracing a model takes seconds, and a grid of learning rates does not change it."""
        if (key := repr(with_changes(config, {"optim.lr": None}))) not in plans:
            plans[key] = estimate(config)
        return plans[key]

    rows = []
    with track("planning", len(arms)) as advance:
        for arm in arms:
            rows.append({"overrides": arm.overrides, "jobs": arm.jobs, **_price(arm, estimate_once)})
            advance()
    priced = [row for row in rows if "plan" in row]
    if not priced:
        raise UserError(rows[0]["error"])
    seconds = sum(row["jobs"] * row["seconds"] for row in priced)
    return {
        "arms": rows,
        "jobs": sum(row["jobs"] for row in priced),
        "seconds": seconds,
        "gpu_hours": seconds * priced[0]["plan"]["layout"]["ranks"] / 3600,
    }


def _price(arm: Arm, estimate: Estimator) -> dict[str, Any]:
    """`tokens` and `seconds` are those of one job."""
    try:
        if not isinstance(arm.config, RunConfig):
            raise arm.config
        config = as_trained(arm.config, arm.overridden, arm.reference)
        plan = estimate(config)
    except UserError as error:
        return {"error": str(error)}
    tokens = plan["steps"] * plan["batch_size"] * plan["seq_len"]
    if config.train.seconds:
        tokens = config.train.seconds * plan["tokens_per_s"]
    return {"tokens": round(tokens), "seconds": tokens / plan["tokens_per_s"], "plan": plan}


def describe_sweep(sweep: Mapping[str, Any]) -> str:
    priced = [arm for arm in sweep["arms"] if "plan" in arm]
    rows = [HEADINGS, *map(_cells, priced)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    names = ["arm", *(_name(arm) + ": DOES NOT FIT" * (not arm["plan"]["fits"]) for arm in priced)]
    lines = ["  ".join([*map(str.rjust, row, widths), name]) for row, name in zip(rows, names, strict=True)]
    plan, jobs = priced[0]["plan"], sweep["jobs"]
    gpus = f"{plan['layout']['ranks']} × {CARDS[plan['gpu']].driver_name}"
    return "\n".join(
        [
            *lines,
            "",
            *(f"refused   {_name(arm)}: {arm['error']}" for arm in sweep["arms"] if "error" in arm),
            f"total     {jobs:,} job{'s' * (jobs != 1)}, {_time(sweep['seconds'])} on {gpus}: "
            f"{sweep['gpu_hours']:,.2f} GPU hours",
            f"          {BASES[plan['speed_basis']]}",
            "          training steps only: starting, compiling, validation and checkpoints come on top",
        ]
    )


def _cells(arm: Mapping[str, Any]) -> tuple[str, ...]:
    plan = arm["plan"]
    counts = arm["jobs"], plan["parameters"], plan["active_parameters"], arm["tokens"]
    times = _time(arm["seconds"]), _time(arm["jobs"] * arm["seconds"])
    return *(f"{count:,}" for count in counts), f"{plan['memory']['total'] / 2**30:,.1f}", *times


def _name(arm: Mapping[str, Any]) -> str:
    return " ".join(arm["overrides"]) or "all"


def _time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
