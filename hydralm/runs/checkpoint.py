"""Checkpoints: atomic, checksummed, and written behind the training loop's back.

`torch.distributed.checkpoint` writes them as safetensors. Its default format keeps an index in a
pickle, and loading that could run code.
"""

import json
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.common.files import checksum, require_known_format, sync, to_json, write_atomically
from hydralm.common.locks import Lock, file_lock
from hydralm.parallel.tensors import local
from hydralm.parallel.world import World, host_group

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
KEEP = "keep"  # an empty file that saves its checkpoint from pruning
FILE_BYTES = 2**30  # the writer holds a whole file in memory


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step-"))

    @property
    def permanent(self) -> bool:
        return (self.path / KEEP).exists()

    def copy_to(self, folder: Path, permanent: bool) -> None:
        """Into another run's checkpoints. On one file system, the two share their tensors' files."""
        draft = _hidden(folder / self.path.name)
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        for file in self.path.glob("*.safetensors"):
            try:
                os.link(file, draft / file.name)
            except OSError:
                sync(shutil.copyfile(file, draft / file.name))
        sync(shutil.copyfile(self.path / MANIFEST, draft / MANIFEST))  # each run locks its own
        if permanent:
            (draft / KEEP).touch()
        sync(draft)
        draft.rename(folder / self.path.name)
        sync(folder)

    def damage(self) -> str | None:
        """What is wrong with the files, or None if they are as they were written."""
        try:
            manifest = json.loads((self.path / MANIFEST).read_text(encoding="utf-8"))
            require_known_format(self.path, manifest["format_version"], FORMAT_VERSION)
            step, expected = manifest["step"], dict(manifest["sha256"])
            found = _checksums(self.path)
        except (OSError, ValueError, KeyError, TypeError) as error:
            return f"it cannot be read ({type(error).__name__}: {error})"
        for name in sorted(expected.keys() | found.keys()):
            if expected.get(name) != found.get(name):
                return f"{name} {'fails its checksum' if name in found else 'is missing'}"
        return None if step == self.step else f"it holds step {step}"

    def hold(self, holding: ExitStack) -> None:
        """Keep it from being pruned until `holding` closes. It may be gone already: check `damage` next."""
        with suppress(OSError):
            holding.enter_context(file_lock(self.path / MANIFEST, shared=True, timeout=None))

    def load_into(self, tensors: Mapping[str, Tensor]) -> None:
        with _dcp_errors():
            dcp.load(dict(tensors), storage_reader=dcp.HuggingFaceStorageReader(str(self.path)), no_dist=True)

    def read(self, prefix: str) -> dict[str, Tensor]:
        """The tensors whose names start with `prefix`, on the CPU and without it."""
        try:
            return self._read(prefix)
        finally:
            if not self.path.exists():  # the reader takes a missing folder for an empty checkpoint
                raise UserError(
                    f"{self.path} was deleted while it was being read, as can happen to a run in training on "
                    "a file system without locks. Try again, or copy the run first."
                )

    def _read(self, prefix: str) -> dict[str, Tensor]:
        index = dcp.HuggingFaceStorageReader(str(self.path)).read_metadata().state_dict_metadata
        tensors = {
            name: torch.empty(entry.size, dtype=entry.properties.dtype)
            for name, entry in index.items()
            if name.startswith(prefix) and isinstance(entry, TensorStorageMetadata)
        }
        self.load_into(tensors)
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}


def is_checkpoint(path: Path) -> bool:
    """By its name alone."""
    return bool(re.fullmatch(r"step-\d+", path.name))


def list_checkpoints(folder: Path) -> list[Checkpoint]:
    """Newest first."""
    found = [Checkpoint(path) for path in folder.glob("step-*") if is_checkpoint(path)]
    return sorted(found, key=lambda checkpoint: -checkpoint.step)


def latest_checkpoint(folder: Path, holding: ExitStack | None = None) -> Checkpoint | None:
    """The newest sound checkpoint. Damaged ones are named and passed over.

    A run that is still training does not prune it for as long as `holding` is open.
    """
    checkpoints = list_checkpoints(folder)
    for checkpoint in checkpoints:
        if holding is not None:
            checkpoint.hold(holding)
        if (damage := checkpoint.damage()) is None:
            return checkpoint
        if not checkpoint.path.exists():  # it has just been pruned, so there is a newer one
            return latest_checkpoint(folder, holding)
        console.print(f"warning: passing over the damaged checkpoint {checkpoint.path}: {damage}.")
    if checkpoints:
        raise UserError(
            f"Every checkpoint in {folder} is damaged. Restore one, or start again in a new run_dir."
        )
    return None


class CheckpointWriter:
    """The loop waits only for the copy to host memory. A thread does the rest."""

    def __init__(self, folder: Path, keep: int, world: World) -> None:
        self.folder = folder
        self.keep = keep
        self._leads = world.leads
        self._group = host_group() if world.distributed else None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None
        self._staged: dict[str, Tensor] = {}
        for leftover in folder.glob(".step-*") if world.leads else ():
            shutil.rmtree(leftover)

    def save(self, step: int, tensors: Mapping[str, Tensor], permanent: bool = False) -> None:
        self.wait()
        for name, tensor in tensors.items():
            if name not in self._staged:
                self._staged[name] = torch.empty_like(tensor, device="cpu")
            local(self._staged[name]).copy_(local(tensor))
        self._writing = self._thread.submit(self._write, step, permanent)

    def wait(self) -> None:
        """Finish the write in progress, and raise its error if it failed."""
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def raise_if_failed(self) -> None:
        if self._writing is not None and self._writing.done():
            self.wait()

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()

    def _write(self, step: int, permanent: bool) -> None:
        final = self.folder / f"step-{step:08d}"
        draft = _hidden(final)
        try:
            draft.mkdir(parents=True, exist_ok=True)
            writer = dcp.HuggingFaceStorageWriter(
                str(draft), _file_numbers(self._staged), save_distributed=True
            )
            with _dcp_errors():
                dcp.save(
                    self._staged,
                    storage_writer=writer,
                    process_group=self._group,
                    no_dist=self._group is None,
                )
            if not self._leads:
                return
            manifest = {"format_version": FORMAT_VERSION, "step": step, "sha256": _checksums(draft)}
            write_atomically(draft / MANIFEST, to_json(manifest, indent=2))
            if permanent:
                (draft / KEEP).touch()
            sync(draft)
            if final.exists():  # a damaged one, which the run passed over and has now reached again
                _set_aside(final)
            draft.rename(final)
            sync(self.folder)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise UserError(
                f"Cannot write {final}: {error.strerror or error}. The earlier checkpoints are intact: "
                "free some space, and run the same command to resume."
            ) from None
        self._prune(step)

    def _prune(self, step: int) -> None:
        """Delete sound checkpoints that are older than the `keep` newest. Damaged ones are never deleted."""
        older = [checkpoint for checkpoint in list_checkpoints(self.folder) if checkpoint.step < step]
        if len(older) < self.keep:
            return
        sound = []
        for checkpoint in older:
            if checkpoint.permanent or checkpoint.damage() is None:
                sound.append(checkpoint)
            else:
                _set_aside(checkpoint.path)
        for checkpoint in (each for each in sound[self.keep - 1 :] if not each.permanent):
            with file_lock(checkpoint.path / MANIFEST) as lock:
                if lock is Lock.BUSY:  # another process is reading it, so a later save prunes it
                    continue
                # Hidden first, so that a crash cannot leave half a checkpoint under a real name.
                hidden = checkpoint.path.rename(_hidden(checkpoint.path))
            shutil.rmtree(hidden)


def _hidden(path: Path) -> Path:
    return path.with_name(f".{path.name}")


def _set_aside(path: Path) -> None:
    taken = len(list(path.parent.glob(f"damaged-{path.name}*")))
    aside = path.rename(path.with_name(f"damaged-{path.name}" + (f"-{taken + 1}" if taken else "")))
    console.print(f"warning: the damaged checkpoint {path.name} is kept as {aside}.")


def _file_numbers(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    numbers, filled = {}, 0
    for name, tensor in tensors.items():
        numbers[name] = 1 + filled // FILE_BYTES
        filled += tensor.numel() * tensor.element_size()
    return numbers


def _checksums(folder: Path) -> dict[str, str]:
    return {path.name: checksum(path) for path in sorted(folder.glob("*.safetensors"))}


@contextmanager
def _dcp_errors() -> Iterator[None]:
    """Raise the cause itself: DCP wraps it in a BaseException that no ordinary handler would catch."""
    warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")
    try:
        yield
    except CheckpointException as wrapped:
        raise next(iter(wrapped.failures.values()))[0] from None
