"""config.json, as transformers sees it."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from hydralm.common.files import require_known_format
from hydralm.common.settings import parse_settings
from hydralm.model.config import ModelConfig
from hydralm.model.registry import load_plugins
from hydralm.runs.pretrained import FORMAT_VERSION, MODEL_TYPE

REMOTE_MODULE = "modeling_hydralm"
REMOTE_CODE = '''"""For trust_remote_code=True. The model's code is in the hydralm package."""

from hydralm.hf import HydraLMConfig, HydraLMForCausalLM
'''


class HydraLMConfig(PreTrainedConfig):
    """`model` holds every setting under `model.`, and `max_position_embeddings` is the training length."""

    model_type = MODEL_TYPE
    keys_to_ignore_at_inference = ["cache", "past_key_values"]  # noqa: RUF012

    def __init__(
        self,
        model: dict[str, Any] | None = None,
        max_position_embeddings: int = 1024,
        packed_experts: bool = False,  # MXFP4 experts are held as blocks and scales, without masters
        has_text: bool = True,  # false if the model was trained on token ids alone
        format_version: int = FORMAT_VERSION,
        **options: Any,
    ) -> None:
        require_known_format(Path("config.json"), format_version, FORMAT_VERSION)
        self.model = model or asdict(ModelConfig())
        self.max_position_embeddings, self.format_version = max_position_embeddings, format_version
        self.packed_experts, self.has_text = packed_experts, has_text
        super().__init__(**options)

    @property
    def vocab_size(self) -> int:
        return self.architecture().vocab_size

    @property
    def hidden_size(self) -> int:
        return self.architecture().width

    @property
    def num_hidden_layers(self) -> int:
        return len(self.architecture().pattern)

    def architecture(self) -> ModelConfig:
        load_plugins()
        return parse_settings(ModelConfig, self.model, "model.")

    def save_pretrained(self, save_directory: str | Path, **options: Any) -> None:
        self.auto_map = {
            "AutoConfig": f"{REMOTE_MODULE}.HydraLMConfig",
            "AutoModelForCausalLM": f"{REMOTE_MODULE}.HydraLMForCausalLM",
        }
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        Path(save_directory, f"{REMOTE_MODULE}.py").write_text(REMOTE_CODE, encoding="utf-8")
        super().save_pretrained(save_directory, **options)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Does nothing. A registered class would have its source file copied into each saved folder."""
