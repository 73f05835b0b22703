"""Reading a folder in transformers' format, which takes no transformers, and fetching one from the hub."""

import json
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from hydralm.common.errors import UserError
from hydralm.common.files import require_known_format
from hydralm.common.settings import parse_settings
from hydralm.data import Tokenizer
from hydralm.data.hub import summary
from hydralm.data.named_tokenizer import TEMPLATE_FILE, read_template
from hydralm.data.tokenizer import SPEC_FILE, VOCABULARY_FILE
from hydralm.model.config import ModelConfig
from hydralm.runs.export import CONFIG_FILE, WEIGHTS_FILE

FORMAT_VERSION = 1
MODEL_TYPE = "hydralm"
PREFIX = "model."
# Shards are found by their names. Their index is not read, since stored data must not choose a path.
SHARDS = "model-*-of-*.safetensors"


class Pretrained(NamedTuple):
    config: ModelConfig
    tokenizer: Tokenizer
    seq_len: int
    files: list[Path]

    def read_weights(self, prefix: str = "") -> dict[str, Tensor]:
        """The tensors whose names in the model start with `prefix`, on the CPU and without it."""
        prefix = PREFIX + prefix
        weights: dict[str, Tensor] = {}
        for path in self.files:
            try:
                with safe_open(path, "pt") as file:
                    names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
                    weights |= {name.removeprefix(prefix): file.get_tensor(name) for name in names}
            except SafetensorError as error:
                raise UserError(f"{path} is damaged: {error}.") from None
        return weights


def is_pretrained(path: Path) -> bool:
    try:
        return "model_type" in json.loads((path / CONFIG_FILE).read_bytes())
    except (OSError, ValueError, TypeError):
        return False


def read_pretrained(path: Path) -> Pretrained:
    file = path / CONFIG_FILE
    saved = json.loads(file.read_bytes())
    try:
        _require_ours(saved, path)
        require_known_format(file, saved["format_version"], FORMAT_VERSION)
        config = parse_settings(ModelConfig, saved["model"], "model.")
        seq_len, has_text = int(saved["max_position_embeddings"]), saved["has_text"]
        eod = int(
            saved["bos_token_id"]
        )  # fine-tuning may change the end token, but documents start with this
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged: {error!r}.") from None
    config.check()
    files = [path / WEIGHTS_FILE] if (path / WEIGHTS_FILE).is_file() else sorted(path.glob(SHARDS))
    if not files:
        raise UserError(f"{path / WEIGHTS_FILE} is missing.")
    spec = _read_spec(path / SPEC_FILE, config.vocab_size) if has_text else None
    template = read_template(path / TEMPLATE_FILE) if (path / TEMPLATE_FILE).is_file() else None
    return Pretrained(config, Tokenizer(spec, config.vocab_size, eod, template), seq_len, files)


def _require_ours(saved: dict[str, object], name: Path | str) -> None:
    if (kind := saved.get("model_type", MODEL_TYPE)) != MODEL_TYPE:
        raise UserError(f"{name} holds a model of the type {kind}, which is not from a hydralm export.")


def _read_spec(file: Path, vocab_size: int) -> str:
    if not file.is_file():
        raise UserError(f"{file} is missing. Save the tokenizer there too, with tokenizer.save_pretrained.")
    try:
        spec = file.read_text(encoding="utf-8")
        last = max((token["id"] for token in json.loads(spec)["added_tokens"]), default=0)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged: {error!r}.") from None
    if last >= vocab_size:
        raise UserError(f"{file} has the token id {last}, and the model has only {vocab_size} tokens.")
    return spec


def download(name: str) -> Path:
    """The folder of a model on the hub. Only data is fetched, and never code."""
    import huggingface_hub as hub

    try:
        # The config comes first, so that another library's weights are not fetched for nothing.
        _require_ours(json.loads(Path(hub.hf_hub_download(name, CONFIG_FILE)).read_bytes()), name)
        wanted = [CONFIG_FILE, WEIGHTS_FILE, SHARDS, SPEC_FILE, VOCABULARY_FILE, TEMPLATE_FILE]
        return Path(hub.snapshot_download(name, allow_patterns=wanted))
    except UserError:
        raise
    except Exception as error:  # the types depend on the HTTP library of the hub client's version
        raise UserError(
            f"{name} does not exist here, and the hub did not give it: {summary(error)}"
        ) from error
