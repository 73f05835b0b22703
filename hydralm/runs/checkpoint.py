"""Checkpoints: atomic, checksummed, and written behind the training loop's back.

`torch.distributed.checkpoint` divides the tensors between the ranks, in safetensors files. Its default format
keeps an index in a pickle, and loading that could run code.
"""

import hashlib
import json
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from hydralm.common.console import console
from hydralm.common.errors import UserError
from hydralm.common.files import checksum, require_known_format, sync, to_json, write_atomically
from hydralm.common.locks import Lock, file_lock
from hydralm.common.torch_internals import foreach_zero_
from hydralm.parallel.tensors import local
from hydralm.parallel.world import World, host_group
from hydralm.runs.shards import THREADS, ShardWriter

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
KEEP = "keep"  # an empty file that saves its checkpoint from pruning
SUSPECT = "suspect"  # an empty file that makes pruning verify its checkpoint first
ALONE = World(torch.device("cpu"))
UNREADABLE = (OSError, ValueError, KeyError, TypeError)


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

    def damage(self, world: World = ALONE) -> str | None:
        """What is wrong with the files, or None if they are as they were written. The ranks divide them."""
        expected = world.from_leader(self._checksums_to_verify)
        if isinstance(expected, str):
            return expected

        def fault(name: str) -> str | None:
            try:
                return None if checksum(self.path / name) == expected[name] else f"{name} fails its checksum"
            except OSError as error:
                return _unreadable(error)

        with ThreadPoolExecutor(THREADS) as threads:
            own = list(threads.map(fault, list(expected)[world.rank :: world.size]))
        if any(own):
            with suppress(OSError):  # a disk's own errors change no modification time
                (self.path / SUSPECT).touch()
        return min((fault for faults in world.from_all(own) for fault in faults if fault), default=None)

    def _checksums_to_verify(self) -> dict[str, str] | str:
        """By name, with the largest file first. Or else the damage that shows without reading a file."""
        try:
            manifest = self._manifest()
            step, expected = manifest["step"], dict(manifest["sha256"])
            sizes = {file.name: file.stat().st_size for file in self.path.glob("*.safetensors")}
            if name := min(expected.keys() ^ sizes.keys(), default=None):
                return f"{name} is {'not in the manifest' if name in sizes else 'missing'}"
        except UNREADABLE as error:
            return _unreadable(error)
        if step != self.step:
            return f"it holds step {step}"
        return {name: expected[name] for name in sorted(sizes, key=lambda name: -sizes[name])}

    def _manifest(self) -> dict[str, Any]:
        manifest = json.loads((self.path / MANIFEST).read_text(encoding="utf-8"))
        require_known_format(self.path, manifest["format_version"], FORMAT_VERSION)
        return manifest

    def stamps(self) -> tuple[str | None, str]:
        """As it was saved, and as it is now. They differ if anything has written to it in between."""
        try:
            manifest = self._manifest()
            now = _stamp(self.path, manifest["step"], manifest["sha256"])
            return manifest.get("stamp") if manifest["step"] == self.step else None, now
        except UNREADABLE as error:
            return None, _unreadable(error)

    def set_aside(self) -> None:
        """Rename a damaged one, which is then neither resumed from nor pruned."""
        name = f"damaged-{self.path.name}"
        taken = len(list(self.path.parent.glob(f"{name}*")))
        aside = self.path.rename(self.path.with_name(f"{name}-{taken + 1}" if taken else name))
        console.print(f"warning: the damaged checkpoint {self.path.name} is kept as {aside}.")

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


def latest_checkpoint(
    folder: Path, holding: ExitStack | None = None, world: World = ALONE
) -> Checkpoint | None:
    """The newest sound checkpoint. Damaged ones are named and passed over.

    A run that is still training does not prune it for as long as `holding` is open.
    """
    checkpoints = world.from_leader(lambda: list_checkpoints(folder))
    for checkpoint in checkpoints:
        if holding is not None:
            checkpoint.hold(holding)
        if (damage := checkpoint.damage(world)) is None:
            return checkpoint
        if not world.from_leader(checkpoint.path.exists):  # it has just been pruned, so there is a newer one
            return latest_checkpoint(folder, holding, world)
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
        self._world = replace(world, hosts=host_group()) if world.distributed else world
        self._verified: dict[Checkpoint, str] = {}  # each with the stamp that it had then
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None
        self._staged: dict[str, Tensor] = {}
        for leftover in folder.glob(".step-*") if world.leads else ():
            shutil.rmtree(leftover)

    def reserve(self, tensors: Mapping[str, Tensor]) -> None:
        """Get the host memory ready in the background. Its first use takes many times as long as a copy."""
        self._staged = {name: torch.empty_like(tensor, device="cpu") for name, tensor in tensors.items()}
        self._writing = self._thread.submit(foreach_zero_, list(map(local, self._staged.values())))

    def save(self, step: int, tensors: Mapping[str, Tensor], permanent: bool = False) -> None:
        if not self._staged:
            self.reserve(tensors)
        self.wait()
        for name, tensor in tensors.items():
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
        final = Checkpoint(self.folder / f"step-{step:08d}")
        draft, group = _hidden(final.path), self._world.hosts
        writer = ShardWriter(draft, lambda checksums: _commit(final, checksums, permanent))
        try:
            with _dcp_errors():
                dcp.save(self._staged, storage_writer=writer, process_group=group, no_dist=group is None)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise UserError(
                f"Cannot write {final.path}: {error.strerror or error}. The earlier checkpoints are intact: "
                "free some space, and run the same command to resume."
            ) from None
        for checkpoint, stamp in self._world.from_leader(lambda: list(self._in_doubt(step))):
            if checkpoint.damage(self._world) is None:
                self._verified[checkpoint] = stamp
            elif self._world.leads:
                checkpoint.set_aside()
        if self._world.leads:
            self._prune(step)

    def _older(self, step: int) -> list[Checkpoint]:
        return [checkpoint for checkpoint in list_checkpoints(self.folder) if checkpoint.step < step]

    def _in_doubt(self, step: int) -> Iterator[tuple[Checkpoint, str]]:
        """Those to verify before pruning, which must neither delete a damaged one nor count on it."""
        older = self._older(step)
        for checkpoint in older if len(older) >= self.keep else ():
            if not checkpoint.permanent:
                saved, now = checkpoint.stamps()
                if now not in (saved, self._verified.get(checkpoint)):
                    yield checkpoint, now

    def _prune(self, step: int) -> None:
        """Delete the checkpoints that are older than the `keep` newest."""
        for checkpoint in (each for each in self._older(step)[self.keep - 1 :] if not each.permanent):
            with file_lock(checkpoint.path / MANIFEST) as lock:
                if lock is Lock.BUSY:  # another process is reading it, so a later save prunes it
                    continue
                # Hidden first, so that a crash cannot leave half a checkpoint under a real name.
                hidden = checkpoint.path.rename(_hidden(checkpoint.path))
            shutil.rmtree(hidden)


def _commit(final: Checkpoint, checksums: dict[str, str], permanent: bool) -> None:
    draft = _hidden(final.path)
    manifest = {"format_version": FORMAT_VERSION, "step": final.step, "sha256": checksums}
    stamp = _stamp(draft, final.step, checksums)
    write_atomically(draft / MANIFEST, to_json(manifest | {"stamp": stamp}, indent=2))
    if permanent:
        (draft / KEEP).touch()
    sync(draft)
    draft.rename(final.path)
    sync(final.path.parent)


def _stamp(folder: Path, step: int, checksums: dict[str, str]) -> str:
    """Changes with the manifest, and with the name, size or modification time of any other file."""
    stats = {file.name: file.stat() for file in folder.iterdir() if file.name not in (MANIFEST, KEEP)}
    versions = {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}
    return hashlib.sha256(json.dumps([step, checksums, versions], sort_keys=True).encode()).hexdigest()


def _hidden(path: Path) -> Path:
    return path.with_name(f".{path.name}")


def _unreadable(error: Exception) -> str:
    return f"it cannot be read ({type(error).__name__}: {error})"


@contextmanager
def _dcp_errors() -> Iterator[None]:
    """Raise the cause itself: DCP wraps it in a BaseException that no ordinary handler would catch."""
    warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")
    try:
        yield
    except CheckpointException as wrapped:
        raise next(iter(wrapped.failures.values()))[0] from None
