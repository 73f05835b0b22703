"""What summary.json says of a run."""

import statistics
from typing import Any

from hydralm.runs.divergence import divergence
from hydralm.runs.folder import RunFolder
from hydralm.tasks.accuracy import accuracy_by_length
from hydralm.training.validation import BENCHMARK_PREFIX


def outcome_of(folder: RunFolder, vocab_size: int) -> dict[str, str]:
    """The status of a run that reached its last step: `diverged` if it is worse than an untrained model."""
    records = folder.read_metrics()
    first = [record["loss"] for record in records[:1] if record["step"] == 1]
    loss = records[-1].get("val_loss") if records else None
    if loss is None or (cause := divergence(loss, vocab_size, first)) is None:
        return {"status": "finished"}
    return {"status": "diverged", "error": f"{cause} Try a lower optim.lr."}


def results_of(folder: RunFolder) -> dict[str, Any]:
    """From the metrics, so that a resumed run's summary covers its earlier launches too."""
    records = folder.read_metrics()
    last = records[-1] if records else {}
    validated: dict[str, Any] = next((record for record in reversed(records) if "val_loss" in record), {})
    results = {
        "step": last.get("step", 0),
        "tokens": last.get("tokens", 0),
        "loss": last.get("loss"),
        "val_loss": validated.get("val_loss"),
        "val_bits_per_byte": validated.get("val_bits_per_byte"),
        "initial_val_loss": folder.read_record().get("initial_val_loss"),
    }
    results |= {key: value for key, value in validated.items() if key.startswith("val_")}
    results |= {key: value for key, value in last.items() if key.startswith(BENCHMARK_PREFIX)}
    if accuracy := accuracy_by_length(validated):
        results["accuracy"] = accuracy
    if times := [record["step_time"] for record in records if "step_time" in record]:
        results["train_seconds"] = sum(times)
    for key, combine in (
        ("tokens_per_s", statistics.median),
        ("mfu", statistics.median),
        ("memory_mib", max),
    ):
        if values := [record[key] for record in records if key in record]:
            results[key] = combine(values)
    return results
