"""Reading documents from files, as people save them."""

import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath

from hydralm.common.errors import UserError
from hydralm.data.config import SourceConfig
from hydralm.data.readers.delimited import read_delimited
from hydralm.data.readers.json_records import read_json, read_json_lines
from hydralm.data.readers.parquet import read_parquet
from hydralm.data.readers.reading import Reading
from hydralm.data.readers.streams import COMPRESSION_SUFFIXES, inner_name, open_bytes
from hydralm.data.readers.text import read_text

__all__ = ["data_files", "format_of", "is_code", "read_file"]

_FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".json": "json",
    ".csv": "csv",
}
_CODE_SUFFIX = re.compile(
    r"\.(pyi?|pyx|c|h|cc|hh|[ch]pp|cxx|cuh?|cs|java|kt|scala|go|rs|swift|mm?|[jt]sx?|mjs|vue|rb|php|pl|lua|r|jl"
    r"|hs|mli?|exs?|erl|clj|lisp|zig|dart|f90|sh|bash|sql|s?css|cmake|proto|lean|s?v|asm)"
)
_ABOUT_THE_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")


def format_of(name: str) -> str | None:
    path = PurePath(name.lower())
    if path.suffix in COMPRESSION_SUFFIXES:
        path = path.with_suffix("")
    return _FORMAT_OF_SUFFIX.get(path.suffix)


def is_code(path: Path) -> bool:
    return _CODE_SUFFIX.fullmatch(path.suffix.lower()) is not None


def data_files(key: str, config: SourceConfig, files: list[Path]) -> list[Path]:
    """Which of a folder's files to read. Beside tables or records, a README describes the data."""
    if config.format in (None, "code"):
        known = [file for file in files if format_of(file.name) or file.suffix.lower() == ".zip"]
        # A script beside data is not data.
        no_data = all(file.stem.lower() in _ABOUT_THE_DATA for file in known)
        if config.format == "code" or (no_data and any(map(is_code, files))):
            known = [file for file in files if is_code(file) or format_of(file.name) == "text"]
        if not known:
            suffixes = sorted({file.suffix or "(none)" for file in files})
            tokens = " For token files, use data=indexed." if ".bin" in suffixes else ""
            raise UserError(
                f"{key}.path={config.path} has no file of a known format, only the extensions "
                f"{', '.join(suffixes[:10])}. Pick files with a glob, or set {key}.format=text to read them "
                f"all as text.{tokens}"
            )
        files = known
    data = [file for file in files if file.stem.lower() not in _ABOUT_THE_DATA]
    formats = {config.format or ("code" if is_code(file) else format_of(file.name)) for file in data}
    return data if formats - {"text", "code"} else files


def read_file(path: Path, reading: Reading, alone: bool) -> Iterator[str]:
    """The documents of one file. `alone` says that it is its source's only one."""
    config = reading.config
    try:
        match config.format or format_of(inner_name(path)) or _format_of_content(path, reading.key):
            case "json":
                yield from read_json(path, reading)
            case "jsonl":
                yield from read_json_lines(path, reading)
            case "csv":
                yield from read_delimited(path, reading, ",")
            case "tsv":
                yield from read_delimited(path, reading, "\t")
            case "parquet":
                yield from read_parquet(path, reading)
            case _:
                # One document could not be split into training and validation.
                automatic = "passage" if alone else "file"
                yield from read_text(
                    path, reading, automatic if config.text_unit == "auto" else config.text_unit, alone
                )
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {path}, which may be damaged or cut short: {error}.") from error


def _format_of_content(path: Path, key: str) -> str:
    """An unknown extension means text, such as source code, unless the file looks otherwise."""
    with open_bytes(path) as stream:
        head = stream.read(64)
    if not is_code(path) and re.match(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"', head):
        raise UserError(
            f"{path} looks like JSON, but its name does not say so. Set {key}.format to json or text."
        )
    return "parquet" if head.startswith(b"PAR1") else "text"
