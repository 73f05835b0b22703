"""Finding the tokenizer that `data.tokenizer` names: a file, a folder or a model on the hub."""

import json
from pathlib import Path
from typing import Any

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.common.settings import require
from hydralm.data.hub import hub_file
from hydralm.data.tokenizer import SPEC_FILE, Tokenizer, holds_saved_vocabulary

TEMPLATE_FILE = "chat_template.jinja"
_CONFIG_FILE = "tokenizer_config.json"
_USUAL_EOD_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


def named_tokenizer(name: str, eod_token: str | None) -> Tokenizer:
    path = Path(name).expanduser()
    folder = path.parent if path.name == SPEC_FILE else path
    if eod_token is None and holds_saved_vocabulary(folder):
        return Tokenizer.load(folder)

    spec_file, config_file = _locate(name)
    try:
        config = json.loads(config_file.read_bytes()) if config_file else {}
        wanted = eod_token or _declared_eod_token(config)
        candidates = _USUAL_EOD_TOKENS if wanted is None else (wanted, *_USUAL_EOD_TOKENS)
        tokenizer = Tokenizer.from_spec(spec_file.read_text("utf-8-sig"), candidates)
    except Exception as error:  # tokenizers 0.x raises plain Exceptions
        raise UserError(
            f"data.tokenizer={name}: {spec_file} cannot be read as a Hugging Face {SPEC_FILE} "
            f"({type(error).__name__}: {error})."
        ) from error
    if eod_token is not None:
        require(tokenizer.has_token(eod_token), "data.eod_token", eod_token, f"is not a token of {name}")
    tokenizer.chat_template = _declared_template(config) or _template_beside(name, spec_file)
    return tokenizer


def read_template(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read the chat template {file}: {error}.") from None


def _template_beside(name: str, spec_file: Path) -> str | None:
    file: Path | None = spec_file.with_name(TEMPLATE_FILE)
    if not Path(name).expanduser().exists():
        try:
            file = hub_file(name, TEMPLATE_FILE, key="data.tokenizer")
        except UserError:  # a cached tokenizer must go on working without a network
            console.print(f"note: the hub does not say whether {name} has a chat template, so none is kept.")
    return read_template(file) if file and file.is_file() else None


def _declared_template(config: dict[str, Any]) -> str | None:
    template = config.get("chat_template")
    if isinstance(template, list):
        return next((each["template"] for each in template if each["name"] == "default"), None)
    return template


def _locate(name: str) -> tuple[Path, Path | None]:
    path = Path(name).expanduser()
    if path.exists():
        spec_file = path / SPEC_FILE if path.is_dir() else path
        config_file = spec_file.with_name(_CONFIG_FILE)
        return spec_file, config_file if config_file.is_file() else None
    if name.endswith(".json") or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"data.tokenizer={name} does not exist.")
    downloaded = hub_file(name, SPEC_FILE, key="data.tokenizer")
    if downloaded is None:
        raise UserError(f"data.tokenizer={name} has no {SPEC_FILE} on the hub. Name a model that has one.")
    return downloaded, hub_file(name, _CONFIG_FILE, key="data.tokenizer")


def _declared_eod_token(config: dict[str, Any]) -> str | None:
    token = config.get("eos_token")
    return token["content"] if isinstance(token, dict) else token
