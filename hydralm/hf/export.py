"""Writing a folder that transformers loads."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from torch import Tensor
from transformers import GenerationConfig

from hydralm.hf.card import model_card
from hydralm.hf.configuration import HydraLMConfig
from hydralm.hf.modeling import HydraLMForCausalLM
from hydralm.hf.tokenizer import convert_tokenizer
from hydralm.model.config import ModelConfig
from hydralm.runs.export import new_folder, save_weights
from hydralm.runs.pretrained import PREFIX
from hydralm.runs.source import Source


def write_pretrained(path: Path, source: Source, config: ModelConfig, weights: Mapping[str, Tensor]) -> None:
    """`weights` are those of `config`, with their MXFP4 experts packed."""
    tokenizer = source.tokenizer
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eod)
    with new_folder(path) as draft:
        HydraLMConfig(
            model=asdict(config),
            max_position_embeddings=source.seq_len,
            packed_experts=True,
            has_text=tokenizer.has_text,
            architectures=[HydraLMForCausalLM.__name__],
            dtype="float32",
            **ends,
        ).save_pretrained(draft)
        GenerationConfig(**ends).save_pretrained(draft)
        if tokenizer.has_text:
            convert_tokenizer(tokenizer).save_pretrained(draft)
        (draft / "README.md").write_text(model_card(source, config, path.resolve().name), encoding="utf-8")
        save_weights({PREFIX + name: tensor for name, tensor in weights.items()}, draft)
