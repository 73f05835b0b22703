"""Sources of text: local files, a hub data set, Python's standard library, or installed packages."""

import glob
import hashlib
import os
import sysconfig
import tempfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict
from pathlib import Path

from hydralm.common.errors import UserError
from hydralm.data.cache import Cache, digest, file_version
from hydralm.data.config import CHAT_SETTINGS, HUB_SETTINGS, SourceConfig
from hydralm.data.hub import is_hub_name, quiet_datasets
from hydralm.data.hub_dataset import dataset_rows, saved_folder
from hydralm.data.paths import find_files
from hydralm.data.readers import data_files, format_of, is_code, read_file
from hydralm.data.readers.conversations import ConversationReading
from hydralm.data.readers.reading import Reading, describe_skipped


class TextSource(ABC):
    """`files` are the local files that the text comes from, if it is local."""

    def __init__(self, key: str, config: SourceConfig, cache: Cache, name: str, files: list[Path]) -> None:
        self.key = key
        self.config = config
        self.name = name
        self.files = files
        self.skipped: Counter[str] = Counter()  # records, by reason, in the latest reading
        self.skipped_files: dict[str, int] = {}
        self._digests = self._file_digests(cache)
        self._versions = [file_version(file) for file in files]

    @property
    def is_chat(self) -> bool:
        """Then its documents are `Conversation`s."""
        return self.config.kind == "chat"

    @property
    def content_key(self) -> str:
        """Changes with the documents, and not with the place of the files."""
        settings = asdict(self.config) | {"path": None, "weight": None}
        # The keys of format 1 lack these, and need none of them.
        for name in ("exclude", "dtype", *(() if self.is_chat else CHAT_SETTINGS)):
            del settings[name]
        return digest(settings, self._digests, self._layout())

    @property
    def size(self) -> int | None:
        """The bytes that `read` reports in all, if they are known."""
        return sum(size for _, size, *_ in self._versions)

    def read(self, advance: Callable[[float], None]) -> Generator[str, None, None]:
        self.skipped = Counter()
        empty = True
        kind = ConversationReading if self.is_chat else Reading
        for text in self._documents(kind(self.key, self.config, self.skipped, advance)):
            empty = False
            yield text
        if empty:
            raise UserError(
                f"{self.name} has no text. At least 2 documents are needed, with more tokens than "
                f"train.seq_len.{describe_skipped(self.skipped)}"
            )

    def check_unchanged(self) -> None:
        """What is made from a file that changed while it was read must not be cached under its old hash."""
        for file, version in zip(self.files, self._versions, strict=True):
            if not file.exists() or file_version(file) != version:
                raise UserError(f"{file} changed while it was being read. Run again once it is complete.")

    def _file_digests(self, cache: Cache) -> list[str]:
        return [cache.file_digest(file) for file in self.files]

    @abstractmethod
    def _layout(self) -> object:
        """What decides the documents, beside the settings and the files' bytes."""

    @abstractmethod
    def _documents(self, reading: Reading) -> Iterator[str]: ...


def text_source(key: str, config: SourceConfig, cache: Cache) -> TextSource:
    kinds = {"files": _Files, "hf": _HubDataset, "stdlib": _StandardLibrary, "packages": _Packages}
    if config.kind == "chat":
        kinds["chat"] = _HubDataset if _names_a_dataset(config) else _Files
    constructor: Callable[[str, SourceConfig, Cache], TextSource] = kinds[str(config.kind)]
    return constructor(key, config, cache)


def _names_a_dataset(config: SourceConfig) -> bool:
    path = str(config.path)
    has_settings = any(getattr(config, name) != getattr(SourceConfig, name) for name in HUB_SETTINGS)
    on_the_hub = is_hub_name(path) and format_of(path) is None
    return has_settings or on_the_hub or saved_folder(Path(path).expanduser(), config.split) is not None


class _Files(TextSource):
    def __init__(self, key: str, config: SourceConfig, cache: Cache) -> None:
        path = str(config.path)
        found = cache.without_own(find_files(key, path, config.exclude))
        files = data_files(key, config, found) if Path(path).expanduser().is_dir() else found
        super().__init__(key, config, cache, path, files)
        code = f"files of source code ({key}.format=code reads them)"
        left_out = set(found) - set(files)
        self.skipped_files = Counter(
            code if is_code(file) else "files that are not data" for file in left_out
        )

    def _layout(self) -> object:
        return [format_of(file.name) for file in self.files]

    def _documents(self, reading: Reading) -> Iterator[str]:
        for file in self.files:
            try:
                yield from read_file(file, reading, alone=len(self.files) == 1)
            except UserError as error:
                if len(self.files) == 1:
                    raise
                raise UserError(f"{error} To leave the file out, set {self.key}.exclude={file}.") from error


class _HubDataset(TextSource):
    def __init__(self, key: str, config: SourceConfig, cache: Cache) -> None:
        path = str(config.path)
        self.folder = Path(path).expanduser()
        if self.folder.is_file():
            fix = (
                "Leave out config, split and revision" if config.kind == "chat" else "Read it with data=files"
            )
            raise UserError(f"{key}.path={path} is a file. {fix}.")
        local = self.folder.is_dir() or path.startswith((".", "/", "~"))
        super().__init__(key, config, cache, path, cache.without_own(find_files(key, path)) if local else [])

    @property
    def size(self) -> None:
        return None

    def _layout(self) -> object:
        # In a local folder, the files' names say which split they belong to.
        return [file.relative_to(self.folder).as_posix() for file in self.files] or self.name

    def _documents(self, reading: Reading) -> Iterator[str]:
        rows = dataset_rows(self.name, self.folder if self.files else None, reading)
        for text in reading.records(self.name, "row", enumerate(rows, 1)):
            reading.advance(len(text))
            yield text


class _StandardLibrary(TextSource):
    _LEFT_OUT = ("site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__")
    # These describe the installation, and would make the corpus differ from machine to machine.
    _GENERATED = ("_sysconfig", "sitecustomize", "config-")

    def __init__(self, key: str, config: SourceConfig, cache: Cache) -> None:
        root = sysconfig.get_path("stdlib")
        files: list[Path] = []
        for parent, folders, names in os.walk(root):
            folders[:] = [name for name in folders if self._wanted(name)]
            files += [Path(parent, name) for name in names if name.endswith(".py") and self._wanted(name)]
        if not files:
            raise UserError(f"This Python has no .py files in {root}. Use data=files data.path=YOUR_TEXT.")
        super().__init__(key, config, cache, "Python's standard library", sorted(files, key=Path.as_posix))

    def _wanted(self, name: str) -> bool:
        return name not in self._LEFT_OUT and not name.startswith(self._GENERATED)

    def _layout(self) -> None:
        return None

    def _documents(self, reading: Reading) -> Iterator[str]:
        # Unlike load_dataset("text"), from_text does not report to a download counter.
        with quiet_datasets() as datasets, tempfile.TemporaryDirectory() as scratch:
            paths = [glob.escape(str(file)) for file in self.files]
            rows = datasets.IterableDataset.from_text(paths, sample_by="document", cache_dir=scratch)
            for text in reading.records(self.name, "file", enumerate(rows, 1)):
                reading.advance(len(text))
                yield text


class _Packages(TextSource):
    # Smaller files are mostly empty `__init__.py`s, and larger ones are mostly generated tables.
    _SMALLEST_BYTES, _LARGEST_BYTES = 200, 400_000
    _NEAR_COPIES = "transformers/models"

    def __init__(self, key: str, config: SourceConfig, cache: Cache) -> None:
        root = Path(sysconfig.get_path("purelib"))
        files = sorted(file for file in root.rglob("*.py") if self._wanted(file))
        if not files:
            raise UserError(f"This Python has no .py files in {root}. Use data=files data.path=YOUR_TEXT.")
        super().__init__(key, config, cache, "Python's installed packages", files)

    def _wanted(self, file: Path) -> bool:
        if self._NEAR_COPIES in file.as_posix() or not file.is_file():
            return False
        return self._SMALLEST_BYTES <= file.stat().st_size <= self._LARGEST_BYTES

    def _file_digests(self, cache: Cache) -> list[str]:
        return [cache.joint_digest(self.files)]

    def _layout(self) -> None:
        return None

    def _documents(self, reading: Reading) -> Iterator[str]:
        seen = set()
        for file in self.files:
            content = file.read_bytes()
            reading.advance(len(content))
            checksum = hashlib.sha256(content).digest()
            if checksum in seen:
                reading.skipped["copies"] += 1
                continue
            seen.add(checksum)
            try:
                text = reading.document(str(file), content.decode())
            except UnicodeDecodeError:
                reading.skipped["files that are not UTF-8"] += 1
                continue
            if text:
                yield text
