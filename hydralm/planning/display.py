"""An estimate as text."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from hydralm.common.cards import CARDS
from hydralm.parallel.layout import Layout

BASES = {
    "calibrated": "an estimate calibrated on one such GPU",
    "datasheet": "an estimate from the datasheet: nothing was measured on this GPU",
}
# Each column's heading, its key in a region, its unit and its decimals.
COLUMNS = (
    ("members", "members", 1, 0),
    ("parameters", "parameters", 1, 0),
    ("active", "active_parameters", 1, 0),
    ("MFLOP run", "traced_flops_per_token", 1e6, 1),
    ("ms", "seconds_per_pass", 1e-3, 1),
    ("weights", "weights", 2**20, 0),
    ("gradients", "gradients", 2**20, 0),
    ("optimizer", "optimizer", 2**20, 0),
    ("activations", "activations", 2**20, 0),
)


def describe(plan: Mapping[str, Any]) -> str:
    layout = plan["layout"]
    tokens = f"{plan['batch_size']} × {plan['seq_len']} tokens per step"
    batch = f"{tokens}, in micro-batches of {plan['micro_batch_size']}"
    head = {
        "model": f"{plan['model']}: {plan['pattern']}",
        "gpu": f"{CARDS[plan['gpu']].driver_name}, {_size(plan['capacity'])}",
        "ranks": Layout(**layout).describe() if layout["ranks"] > 1 else None,
        "kernels": _kernels(plan["kernels"]),
        "batch": batch,
    }
    foot = {
        "flops": f"{plan['flops_per_token'] / 1e6:,.1f} MFLOP per token count towards MFU",
        "memory": _memory(plan),
        "largest": _largest(plan),
        "speed": _speed(plan),
        "sent": _sent(plan["bytes_sent"]) if layout["ranks"] > 1 else None,
    }
    return "\n\n".join([_labelled(head), _table(plan["regions"]), _labelled(foot)])


def _kernels(backends: Mapping[str, str]) -> str:
    """Which GPU backend `auto` takes depends on the card, so the traced one is not named."""
    on_torch = [op for op, backend in backends.items() if backend == "torch"]
    ours = [op for op in backends if op not in on_torch]
    kinds = {"GPU kernels": ours, "torch": on_torch}
    return "; ".join(f"{kind} for {', '.join(ops)}" for kind, ops in kinds.items() if ops)


def _labelled(rows: Mapping[str, str | None]) -> str:
    return "\n".join(
        f"{label:<10}" + text.replace("\n", "\n" + " " * 10) for label, text in rows.items() if text
    )


def _table(regions: Mapping[str, Mapping[str, Any]]) -> str:
    total = {key: sum(region[key] for region in regions.values()) for _, key, *_ in COLUMNS}
    rows = [["region", *(heading for heading, *_ in COLUMNS)]]
    for name, figures in {**regions, "total": total}.items():
        rows.append([name, *(f"{figures[key] / unit:,.{decimals}f}" for _, key, unit, decimals in COLUMNS)])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows]
    return "\n".join(
        [*lines, "(FLOPs are per token, times per micro-batch, and memory is in MiB on each rank.)"]
    )


def _memory(plan: Mapping[str, Any]) -> str:
    memory, verdict = plan["memory"], "fits" if plan["fits"] else "DOES NOT FIT"
    return (
        f"{_size(memory['total'])} at the peak, with {_size(memory['working'])} of working memory: {verdict}"
    )


def _largest(plan: Mapping[str, Any]) -> str:
    if not (auto := plan["auto"]):
        return "no micro-batch fits. Try train.recompute, a shorter train.seq_len, or more --ranks"
    return (
        f"a micro-batch of {plan['largest_micro_batch']:,} fits; train.micro_batch_size=auto takes "
        f"{auto['micro_batch_size']:,}, for {_rounded(auto['tokens_per_s'])} tokens/s"
    )


def _speed(plan: Mapping[str, Any]) -> str:
    seconds = plan["steps"] * plan["batch_size"] * plan["seq_len"] / plan["tokens_per_s"]
    lines = [
        f"{_rounded(plan['tokens_per_s'])} tokens/s, MFU {plan['mfu']:.0%}, "
        f"{timedelta(seconds=round(seconds))} for {plan['steps']:,} steps",
        BASES[plan["speed_basis"]],
    ]
    # The MLP's torch backend is cuBLAS, whose speed is known.
    if any(backend == "torch" and op != "mlp" for op, backend in plan["kernels"].items()):
        lines.append("the torch backends' speed is a rough guess")
    if (ranks := plan["layout"]["ranks"]) > 1:
        computing, sending = (1e3 * plan["step_seconds"][part] for part in ("computing", "sending"))
        network = f", and {plan['network_gb_per_s']:g} between nodes" if ranks > plan["node_size"] else ""
        lines.append(f"a rank computes for {computing:,.1f} ms per step, and sends for {sending:,.1f} ms")
        lines.append(f"sending is unmeasured, and assumes links of {plan['link_gb_per_s']:g} GB/s{network}")
    return "\n".join(lines)


def _sent(sent: Mapping[str, int]) -> str:
    parts = (
        f"\n{_size(size):>10}  {name.replace('_', ' ')}"
        for name, size in sent.items()
        if size and name != "total"
    )
    return f"{_size(sent['total'])} per step by each rank{''.join(parts)}"


def _size(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def _rounded(estimate: float) -> str:
    return f"{float(f'{estimate:.3g}'):,.0f}"
