"""Finding the tokenizer that `data.tokenizer` names: a file, a folder or a model on the hub."""

import json
from pathlib import Path

from hydralm.common.errors import UserError
from hydralm.common.settings import require
from hydralm.data.hub import hub_file
from hydralm.data.tokenizer import SPEC_FILE, Tokenizer, holds_saved_vocabulary

_CONFIG_FILE = "tokenizer_config.json"
_USUAL_EOD_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


def named_tokenizer(name: str, eod_token: str | None) -> Tokenizer:
    path = Path(name).expanduser()
    folder = path.parent if path.name == SPEC_FILE else path
    if eod_token is None and holds_saved_vocabulary(folder):
        return Tokenizer.load(folder)

    spec_file, config_file = _locate(name)
    try:
        wanted = eod_token or _declared_eod_token(config_file)
        candidates = _USUAL_EOD_TOKENS if wanted is None else (wanted, *_USUAL_EOD_TOKENS)
        tokenizer = Tokenizer.from_spec(spec_file.read_text("utf-8-sig"), candidates)
    except Exception as error:  # tokenizers 0.x raises plain Exceptions
        raise UserError(
            f"data.tokenizer={name}: {spec_file} cannot be read as a Hugging Face {SPEC_FILE} "
            f"({type(error).__name__}: {error})."
        ) from error
    if eod_token is not None:
        require(tokenizer.has_token(eod_token), "data.eod_token", eod_token, f"is not a token of {name}")
    return tokenizer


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


def _declared_eod_token(config_file: Path | None) -> str | None:
    token = json.loads(config_file.read_bytes()).get("eos_token") if config_file else None
    return token["content"] if isinstance(token, dict) else token
