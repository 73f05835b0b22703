"""Writing a folder that transformers loads."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from torch import Tensor
from transformers import GenerationConfig

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.data import Tokenizer
from hydralm.data.chat_format import ChatFormat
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
    chat = _chat_format(tokenizer)
    stops = {"eos_token_id": chat.stop_tokens} if chat else {}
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
        GenerationConfig(**ends | stops).save_pretrained(draft)
        if tokenizer.has_text:
            convert_tokenizer(tokenizer, chat.source if chat else None).save_pretrained(draft)
        (draft / "README.md").write_text(model_card(source, config, path.resolve().name), encoding="utf-8")
        save_weights({PREFIX + name: tensor for name, tensor in weights.items()}, draft)


def _chat_format(tokenizer: Tokenizer) -> ChatFormat | None:
    """A model that was never trained on its tokenizer's template may not be able to use it."""
    try:
        return None if tokenizer.chat_template is None else ChatFormat(tokenizer)
    except UserError as error:
        console.print(f"warning: the export has no chat template. {error}")
        return None
