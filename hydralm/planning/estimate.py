"""A run on a named GPU, as the object that `hydralm plan --json` prints."""

from typing import Any

import torch

from hydralm.common.cards import CARDS, Card
from hydralm.config.defaults import Plan, with_defaults
from hydralm.config.schema import RunConfig, with_changes
from hydralm.model.costs import flops_per_token, size_of
from hydralm.parallel.layout import plan_layout
from hydralm.planning.fitting import GIB
from hydralm.planning.planner import Planner
from hydralm.planning.speed import CALIBRATED_CARD
from hydralm.planning.traffic import Links, bytes_by_kind
from hydralm.planning.weights import state_of


def estimate(config: RunConfig, gpu: str, ranks: int, links: Links) -> dict[str, Any]:
    """Fills in `config`'s defaults as training on that GPU would. Memory and traffic are one rank's bytes."""
    card = CARDS[gpu]
    train = config.train
    cap_gib = min(train.memory_cap_gib or card.memory_gib, card.memory_gib)
    capacity = int(cap_gib * GIB)
    automatic = train.micro_batch_size == "auto"
    layout = plan_layout(config, ranks, min(links.node_size, ranks))
    config = with_defaults(
        with_changes(config, {"train.memory_cap_gib": cap_gib}), torch.device("cuda"), ranks
    )
    plan = Plan.of(config)
    planner = Planner(config, layout, config.kernels)
    if config.parallel.shard == "auto":
        planner.shard_unless_it_fits(1 if automatic else plan.micro_batch_size, capacity)
    choices = planner.model.kernel_choices(torch.device("meta"))

    def tokens_per_s(rows: int) -> float:
        """Communication is added in full, as if none of it overlapped the computation."""
        return plan.tokens_per_step / (
            planner.computing_seconds(rows, card) + planner.sending_seconds(rows, links)
        )

    largest, chosen = planner.largest_micro_batch(capacity), planner.automatic_micro_batch(capacity)
    rows = max(chosen, 1) if automatic else plan.micro_batch_size
    memory, sent = planner.memory(rows), bytes_by_kind(planner.traffic(rows))
    model_flops = flops_per_token(planner.model, plan.seq_len)
    regions = _regions(planner, rows, card)
    return {
        "model": config.model.name,
        "pattern": config.model.pattern,
        **size_of(planner.model)._asdict(),
        "flops_per_token": model_flops,
        "traced_flops_per_token": sum(region["traced_flops_per_token"] for region in regions.values()),
        "kernels": {op: choice.backend for op, choice in choices.items()},
        "gpu": gpu,
        "layout": planner.layout._asdict(),
        "steps": plan.steps,
        "seq_len": plan.seq_len,
        "batch_size": plan.batch_size,
        "micro_batch_size": rows,
        "regions": regions,
        "memory": memory._asdict() | {"total": sum(memory)},
        "capacity": capacity,
        "fits": rows <= largest,
        "largest_micro_batch": largest,
        "auto": {"micro_batch_size": chosen, "tokens_per_s": tokens_per_s(chosen)} if chosen else None,
        "tokens_per_s": tokens_per_s(rows),
        "mfu": tokens_per_s(rows) * model_flops / (1e12 * card.tflops * ranks),
        "speed_basis": "calibrated" if gpu == CALIBRATED_CARD else "datasheet",
        "step_seconds": {
            "computing": planner.computing_seconds(rows, card),
            "sending": planner.sending_seconds(rows, links),
        },
        "bytes_sent": sent | {"total": sum(sent.values())},
        "node_size": links.node_size,
        "link_gb_per_s": links.within_node,
        "network_gb_per_s": links.between_nodes,
    }


def _regions(planner: Planner, rows: int, card: Card) -> dict[str, dict[str, Any]]:
    """Each figure is the first member's, times the members."""
    model, costs, seconds = planner.model, planner.costs(rows), planner.region_seconds(rows, card)
    kept = list(zip(planner.order, planner.activations(rows).kept, strict=True))
    regions = {}
    for name, members in planner.regions.items():
        state = state_of(planner.member_weights[name], planner.layout, planner.config.optim)
        each = {**size_of(model, members[0])._asdict(), **state._asdict()}
        regions[name] = {
            "members": len(members),
            **{key: len(members) * value for key, value in each.items()},
            "activations": sum(size for owner, size in kept if owner == name),
            "traced_flops_per_token": len(members) * costs[name].flops // (rows * planner.seq_len),
            "seconds_per_pass": seconds[name],
        }
    return regions
