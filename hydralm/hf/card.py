"""The model card: README.md, with the hub's metadata and the run's figures."""

import json
from typing import Any

import torch
import yaml

from hydralm.model.config import KernelConfig, ModelConfig
from hydralm.model.mixer import Size
from hydralm.model.stack import meta_model
from hydralm.runs.folder import RunFolder
from hydralm.runs.source import Source

# Keys of summary.json.
FIGURES = {
    "step": ("Training steps", "{:,}"),
    "tokens": ("Training tokens", "{:,}"),
    "val_loss": ("Validation loss, in nats", "{:.4f}"),
    "val_bits_per_byte": ("Validation bits per byte", "{:.4f}"),
    "device": ("Trained on", "{}"),
    "tokens_per_s": ("Training tokens per second", "{:,.0f}"),
}
USAGE = """## Use

The model's code is in the `hydralm` package: install it with its `hf` extra.
`NAME` is this folder, or its name on the hub. On a GPU, pass `device="cuda", dtype="bfloat16"` too.

```python
import hydralm.hf  # or pass trust_remote_code=True
from transformers import pipeline

generator = pipeline("text-generation", NAME)
print(generator("The", max_new_tokens=20)[0]["generated_text"])
```
"""


def model_card(source: Source, config: ModelConfig, name: str) -> str:
    """It names no local path, since it is meant to be published."""
    specs, size = config.specs(), Size.of(meta_model(config, KernelConfig(), torch.device("cpu")))
    rows = {
        "Parameters": f"{size.parameters:,}",
        "Active parameters per token": f"{size.active_parameters:,}",
        "Sublayers": f"`{config.pattern}`: " + ", ".join(f"`{k}` is {s.type_name}" for k, s in specs.items()),
        "Width": f"{config.width:,}",
        "Vocabulary": f"{config.vocab_size:,}",
        "Training length": f"{source.seq_len:,}",
    }
    if experts := config.expert_settings().values():
        rows["Experts"] = ", ".join(sorted({"bf16" if e.weights == "bf16" else "MXFP4" for e in experts}))
    summary = _summary(source)
    rows |= {label: form.format(summary[key]) for key, (label, form) in FIGURES.items() if summary.get(key)}

    metadata = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["hydralm"]}
    parts = [
        f"---\n{yaml.safe_dump(metadata)}---",
        f"# {name}",
        "A language model trained with hydralm.",
        "| figure | value |\n|---|---|\n"
        + "\n".join(f"| {label} | {value} |" for label, value in rows.items()),
    ]
    if summary.get("val_loss") and config != source.config:
        parts.append("The validation figures were measured before the experts were quantised.")
    if plugins := sorted({own["plugin"] for own in config.mixers.values() if "plugin" in own}):
        parts.append(f"Import the modules of its mixers before you load it: {', '.join(plugins)}.")
    parts.append(
        USAGE if source.tokenizer.has_text else "It was trained on token ids, and has no tokenizer.\n"
    )
    return "\n\n".join(parts)


def _summary(source: Source) -> dict[str, Any]:
    """That of the finished run whose last weights these are, or else only their step."""
    folder = RunFolder(source.path)
    summary = json.loads(folder.summary.read_bytes()) if source.checkpoint and folder.finished else {}
    return summary if summary.get("step") == source.step else {"step": source.step}
