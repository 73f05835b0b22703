"""The schema of the config key `data`."""

import io
import os
import re
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from hydralm.common.settings import (
    SettingError,
    require,
    require_choice,
    require_non_negative,
    require_positive,
)

FORMATS = ("text", "code", "json", "jsonl", "csv", "tsv", "parquet")
TOKEN_TYPES = ("uint16", "uint32")
TEXT_UNITS = ("auto", "file", "passage", "paragraph", "line")

_TEXT_SETTINGS = ("max_tokens", "max_document_mb")
_TABLE_SETTINGS = ("format", "encoding", "delimiter", "quoted")
HUB_SETTINGS = ("config", "split", "revision")
CHAT_SETTINGS = ("prompt_column", "completion_column")
_SETTINGS_OF_KIND = {
    "stdlib": _TEXT_SETTINGS,
    "packages": _TEXT_SETTINGS,
    "files": ("path", "exclude", "column", *_TABLE_SETTINGS, "text_unit", *_TEXT_SETTINGS),
    "hf": ("path", "column", *HUB_SETTINGS, *_TEXT_SETTINGS),
    "indexed": ("path", "exclude", "dtype"),
    "chat": ("path", "exclude", "column", *CHAT_SETTINGS, *HUB_SETTINGS, *_TABLE_SETTINGS, *_TEXT_SETTINGS),
}
_PATH_OF_KIND = {
    "files": "a file, a folder or a glob",
    "hf": "a data set on the hub, or a local folder",
    "indexed": "a .bin file of tokens, a folder of them or a glob",
    "chat": "a file, a folder, a glob or a data set on the hub",
}


@dataclass(frozen=True)
class SourceConfig:
    """Where documents come from, and how to read them."""

    kind: str | None = (
        None  # stdlib, packages, files, hf, indexed or chat; in a blend, None follows data.kind
    )
    path: str | None = None
    weight: float | None = None  # in a blend: this source's relative share of the training tokens
    column: str = "text"
    max_tokens: int | None = None  # stop reading after this many
    max_document_mb: float = 10.0

    format: str | None = None  # None goes by each file's extension
    encoding: str | None = None  # of the files that are not Unicode
    delimiter: str | None = None  # None takes it from the header row
    quoted: bool = True  # whether " encloses a cell in CSV and TSV
    text_unit: str = "auto"  # what makes a document in plain text

    config: str | None = None
    split: str = "train"
    revision: str | None = None

    # Keyword-only, so that the positions of DataConfig's own fields stay.
    exclude: str | None = field(default=None, kw_only=True)  # a glob of files and folders to leave out
    dtype: str | None = field(default=None, kw_only=True)  # of token files that do not say; None is uint16
    prompt_column: str = field(default="prompt", kw_only=True)
    completion_column: str = field(default="completion", kw_only=True)


@dataclass(frozen=True)
class DataConfig(SourceConfig):
    """One source, or a `blend` of several, and what all sources share."""

    kind: str | None = "stdlib"
    blend: list[SourceConfig] = field(default_factory=list)
    tokenizer: str | None = None  # a hub name, a file or a folder; None trains one
    eod_token: str | None = None  # the named tokenizer's end-of-document token; None looks it up
    validation_fraction: float = 0.02
    cache_dir: str | None = None  # None is hydralm/ in the user's cache folder
    validation_documents: int = 0  # raises a source's fraction until it holds out about this many
    validation: dict[str, SourceConfig] = field(default_factory=dict)  # named sets, scored in full
    chat_template: str | None = None  # a Jinja file; None is the tokenizer's own template, or else ChatML
    special_tokens: list[str] = field(default_factory=list)  # of that template, beside those like <|this|>

    def check(self) -> None:
        fraction = self.validation_fraction
        require(0 < fraction <= 1, "data.validation_fraction", fraction, "must be above 0 and at most 1")
        require_non_negative("data.validation_documents", self.validation_documents)
        for name, named_set in self.validation_sets().items():
            key = f"data.validation.{name}"
            fix = "needs a name of letters, digits, - and _"
            require(bool(re.fullmatch(r"[\w-]+", name)), key, named_set.path, fix)
            require(
                named_set.weight is None, f"{key}.weight", named_set.weight, "applies only inside data.blend"
            )
            _check_source(key, named_set)
        if self.tokenizer is None:
            require(self.eod_token is None, "data.eod_token", self.eod_token, "needs data.tokenizer")
        for name in ("chat_template", "special_tokens"):
            value = getattr(self, name)
            require(not value or self.has_conversations, f"data.{name}", value, "needs data=chat")
        if self.blend:
            self._check_blend()
        else:
            require(self.weight is None, "data.weight", self.weight, "applies only inside data.blend")
        for key, source in self.sources().items():
            _check_source(key, source)

    def sources(self) -> dict[str, SourceConfig]:
        """Each source, by the config key that messages about it name."""
        if not self.blend:
            return {"data": SourceConfig(**{f.name: getattr(self, f.name) for f in fields(SourceConfig)})}
        default_kind = "files" if self.kind in ("stdlib", "packages") else self.kind
        return {
            f"data.blend.{index}": replace(source, kind=source.kind or default_kind)
            for index, source in enumerate(self.blend)
        }

    @property
    def has_conversations(self) -> bool:
        return any(source.kind == "chat" for source in self.sources().values())

    def source_names(self) -> list[str]:
        """For the metrics of a blend: each source's file name or kind, with its place if two share it."""
        names = [Path(s.path or str(s.kind)).name.partition(".")[0] for s in self.sources().values()]
        names = [re.sub(r"[^\w-]", "", name) for name in names]
        return [
            name if name and names.count(name) == 1 else f"{name}{place}" for place, name in enumerate(names)
        ]

    def validation_sets(self) -> dict[str, SourceConfig]:
        return {name: replace(each, kind=each.kind or "files") for name, each in self.validation.items()}

    def cache_folder(self) -> Path:
        if self.cache_dir is not None:
            return Path(self.cache_dir).expanduser()
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hydralm"

    def _check_blend(self) -> None:
        for name, value in _changed_settings(self).items():
            raise SettingError(f"data.{name}={value} has no effect beside data.blend: set it in an entry.")
        if len({source.weight is None for source in self.blend}) > 1:
            raise SettingError("data.blend needs a weight on every entry, or on none to blend by size.")


def _changed_settings(source: SourceConfig) -> dict[str, object]:
    return {
        f.name: getattr(source, f.name)
        for f in fields(SourceConfig)
        if f.name != "kind" and getattr(source, f.name) != f.default
    }


def _check_source(key: str, source: SourceConfig) -> None:
    kind = str(source.kind)
    require_choice(f"{key}.kind", kind, _SETTINGS_OF_KIND)
    selector = "data=" if key == "data" else f"{key}.kind="
    for name, value in _changed_settings(source).items():
        if name != "weight" and name not in _SETTINGS_OF_KIND[kind]:
            takers = " or ".join(selector + k for k, names in _SETTINGS_OF_KIND.items() if name in names)
            raise SettingError(f"{key}.{name}={value} has no effect with {selector}{kind}: use {takers}.")
    if kind in _PATH_OF_KIND and not source.path:
        raise SettingError(f"{selector}{kind} needs {key}.path: {_PATH_OF_KIND[kind]}.")
    if changed := sorted(_changed_settings(source).keys() & CHAT_SETTINGS):
        fix = f"names a list of messages, and conflicts with {key}.{changed[0]}"
        require(source.column == SourceConfig.column, f"{key}.column", source.column, fix)

    for name in ("weight", "max_tokens", "max_document_mb"):
        if getattr(source, name) is not None:
            require_positive(f"{key}.{name}", getattr(source, name))
    require_choice(f"{key}.text_unit", source.text_unit, TEXT_UNITS)
    if source.format is not None:
        require_choice(f"{key}.format", source.format, FORMATS)
    if source.dtype is not None:
        require_choice(f"{key}.dtype", source.dtype, TOKEN_TYPES)
    if source.delimiter is not None:
        usable = len(source.delimiter) == 1 and source.delimiter not in '"\r\n'
        require(usable, f"{key}.delimiter", source.delimiter, "must be one character, and not a quote")
    if source.encoding is not None:
        fix = "must name a text encoding, such as cp1252 or shift_jis"
        require(_is_text_encoding(source.encoding), f"{key}.encoding", source.encoding, fix)


def _is_text_encoding(name: str) -> bool:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding=name)
    except LookupError:
        return False
    return True
