"""What saving, pruning and loading read and hash, on one rank and on several."""

import hashlib
import json
import os
import shutil
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from hydralm.common import files
from hydralm.common.errors import UserError
from hydralm.parallel.world import join_world
from hydralm.runs import shards
from hydralm.runs.checkpoint import ALONE, CheckpointWriter, latest_checkpoint, list_checkpoints
from tests.support.ranks import train_on_ranks

STATE = {f"weight{index}": torch.full((1000,), float(index)) for index in range(6)}


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(shards, "FILE_BYTES", 8000)
    monkeypatch.setattr(shards, "BLOCK_BYTES", 1500)


@contextmanager
def counting():
    """The tensors' files that are opened for reading, and the sizes of the blocks hashed for writing."""
    counts, path_open = SimpleNamespace(read=[], hashed=[]), Path.open

    def counted_open(path, mode="r", *args, **kwargs):
        if path.suffix == ".safetensors" and "r" in mode:
            counts.read.append(str(path))
        return path_open(path, mode, *args, **kwargs)

    def sha256():
        inner = hashlib.sha256()
        return SimpleNamespace(
            update=lambda block: counts.hashed.append(len(block)) or inner.update(block),
            hexdigest=inner.hexdigest,
        )

    with (
        mock.patch.object(Path, "open", counted_open),
        mock.patch.object(shards, "hashlib", SimpleNamespace(sha256=sha256)),
    ):
        yield counts


def save(folder, *steps, keep=2, state=STATE):
    with closing(CheckpointWriter(folder, keep, ALONE)) as writer:
        for step in steps:
            writer.save(step, state)


def names(folder):
    return sorted(path.name.replace("0000000", "") for path in folder.iterdir())


def tensor_files(folder, step):
    return sorted(map(str, folder.glob(f"step-{step:08d}/*.safetensors")))


def size(paths):
    return sum(map(os.path.getsize, paths))


def flip_a_bit(path, *, silently):
    """A disk's own error leaves the modification time as it was."""
    stat, data = Path(path).stat(), bytearray(Path(path).read_bytes())
    data[-1] ^= 1
    Path(path).write_bytes(data)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns + (0 if silently else 10**9)))


def test_the_files_are_safetensors_with_the_sums_that_the_manifest_gives(tmp_path):
    state = STATE | {
        "odd": torch.arange(3, dtype=torch.uint8),
        "half": torch.randn(5, 3).bfloat16(),
        "transposed": torch.randn(4, 6).T,
        "scalar": torch.tensor(7),
        "empty": torch.ones(0, 3),
        "flags": torch.tensor([True, False]),
    }
    save(tmp_path, 1, state=state)
    (saved,), paths = list_checkpoints(tmp_path), list(map(Path, tensor_files(tmp_path, 1)))
    assert len(paths) == 4
    sums = json.loads((saved.path / "manifest.json").read_text())["sha256"]
    assert sums == {path.name: files.checksum(path) for path in paths}
    for found in (saved.read(""), {name: t for path in paths for name, t in load_file(path).items()}):
        torch.testing.assert_close(found, state, rtol=0, atol=0)


def test_a_save_hashes_each_byte_once_and_reads_none_even_of_an_earlier_launch(tmp_path):
    save(tmp_path, 1, 2)
    list_checkpoints(tmp_path)[0].copy_to(tmp_path / "branch", permanent=False)
    for folder in (tmp_path / "branch", tmp_path):
        with counting() as counts:
            save(folder, 3, 4)
        assert not counts.read
        assert sum(counts.hashed) == size(tensor_files(folder, 3) + tensor_files(folder, 4))
        assert [each.step for each in list_checkpoints(folder)] == [4, 3]


def test_a_save_holds_the_values_of_its_own_moment_in_the_memory_that_was_reserved(tmp_path):
    values = torch.ones(1000)
    with closing(CheckpointWriter(tmp_path, 2, ALONE)) as writer:
        writer.reserve({"values": values})
        with mock.patch("torch.empty_like", side_effect=AssertionError):
            for step in (1, 2):
                writer.save(step, {"values": values})
                values += 1
    assert [each.read("")["values"].unique().item() for each in list_checkpoints(tmp_path)] == [2, 1]


def test_checkpoints_without_a_stamp_or_their_times_are_verified_once_and_then_pruned(tmp_path):
    save(tmp_path / "first", 1, 2, 3, keep=3)
    folder = shutil.copytree(tmp_path / "first", tmp_path / "copy")
    os.utime(tensor_files(folder, 2)[0], (0, 0))
    manifest = folder / "step-00000003/manifest.json"
    manifest.write_text(manifest.read_text().replace("stamp", "other"))
    doubtful = tensor_files(folder, 2) + tensor_files(folder, 3)
    with counting() as counts:
        save(folder, 4, 5, 6, keep=3)
    assert sorted(counts.read) == doubtful
    assert names(folder) == ["step-4", "step-5", "step-6"]


def edit_a_file(folder):
    flip_a_bit(tensor_files(folder, 2)[1], silently=False)


def lose_a_file(folder):
    Path(tensor_files(folder, 2)[1]).unlink()


def edit_a_sum(folder):
    path = folder / "step-00000002/manifest.json"
    path.write_text(path.read_text().replace('.safetensors": "', '.safetensors": "0', 1))


def let_a_reader_find_a_disk_error(folder):
    flip_a_bit(tensor_files(folder, 2)[1], silently=True)
    assert latest_checkpoint(folder).step == 1


@pytest.mark.parametrize("damage", [edit_a_file, lose_a_file, edit_a_sum, let_a_reader_find_a_disk_error])
def test_pruning_neither_deletes_a_damaged_checkpoint_nor_counts_on_it(tmp_path, damage):
    with closing(CheckpointWriter(tmp_path, 2, ALONE)) as writer:
        for step in (1, 2, 3):
            writer.save(step, STATE)
            writer.wait()
            if step == 2:
                damage(tmp_path)
    assert names(tmp_path) == ["damaged-step-2", "step-1", "step-3"]


def test_a_failed_write_leaves_no_draft_and_prunes_nothing(tmp_path):
    save(tmp_path, 1)
    with mock.patch("os.fsync", side_effect=OSError(5, "I/O error")), pytest.raises(UserError, match="I/O"):
        save(tmp_path, 2, keep=1)
    assert names(tmp_path) == ["step-1"]


class CountedRuns:
    """Each rank notes beside the run what it has read and hashed."""

    def __init__(self, runs):
        self.runs = runs

    def train(self, run_dir, *overrides):
        with counting() as counts, mock.patch.object(shards, "FILE_BYTES", 2**15):
            self.runs.train(run_dir, *overrides)
        Path(f"{run_dir}.{os.environ['RANK']}").write_text(json.dumps(vars(counts)))


def test_each_rank_hashes_what_it_writes_and_the_ranks_verify_each_file_once_between_them(runs, tmp_path):
    settings = ["model.pattern=*-", "optim.schedule=cosine", "checkpoint.every=1", "parallel.shard=optimizer"]
    runs.train(trunk := tmp_path / "trunk", *settings, "train.steps=3")
    resumed, damaged = (shutil.copytree(trunk, tmp_path / name) for name in ("resumed", "damaged"))
    flip_a_bit(tensor_files(damaged / "checkpoints", 3)[0], silently=True)
    jobs = {
        resumed: ([], tensor_files(resumed / "checkpoints", 3)),
        damaged: ([], [path for step in (2, 3) for path in tensor_files(damaged / "checkpoints", step)]),
        tmp_path / "branch": ([f"branch_from={trunk}"], tensor_files(trunk / "checkpoints", 3)),
        tmp_path / "tuned": ([f"init_from={trunk}"], tensor_files(trunk / "checkpoints", 3)),
    }
    sizes = {path: size([path]) for _, paths in jobs.values() for path in paths}
    arguments = [(folder, *settings, "train.steps=5", *more) for folder, (more, _) in jobs.items()]
    train_on_ranks(2, CountedRuns(runs), arguments)

    for (folder, (_, verified)), saves in zip(jobs.items(), (2, 3, 2, 5), strict=True):
        counts = [json.loads(Path(f"{folder}.{rank}").read_text()) for rank in range(2)]
        assert sorted(counts[0]["read"] + counts[1]["read"]) == verified
        for rank, count in enumerate(counts):
            assert sum(map(sizes.get, count["read"])) > 0.4 * sum(map(sizes.get, verified))
            own = folder.glob(f"checkpoints/step-00000005/rank-{rank:05d}-*")
            assert sum(count["hashed"]) == saves * size(own) > 0
    assert names(damaged / "checkpoints") == ["damaged-step-3", "step-3", "step-4", "step-5"]


@pytest.mark.gpu
def test_the_writers_threads_take_no_cuda_context(tmp_path, monkeypatch):
    """A new thread's device is GPU 0 on every rank, so any context that it took would be there."""
    from cuda.bindings import driver

    def noting_the_context(function):
        return lambda *args: (function(*args), contexts.append(int(driver.cuCtxGetCurrent()[1])))[0]

    contexts, values = [], torch.randn(64, 64, device="cuda")
    monkeypatch.setattr(shards, "_write_file", noting_the_context(shards._write_file))
    monkeypatch.setattr(CheckpointWriter, "_write", noting_the_context(CheckpointWriter._write))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with join_world(values.device) as world:
        sharded = DTensor.from_local(values, DeviceMesh.from_group(dist.group.WORLD, "cuda"), [Shard(0)])
        with closing(CheckpointWriter(tmp_path, 1, world)) as writer:
            writer.save(1, {"whole": values, "sharded": sharded})
    assert contexts == [0, 0, 0] and int(driver.cuCtxGetCurrent()[1])
    saved = latest_checkpoint(tmp_path).read("")
    assert torch.equal(saved["whole"], values.cpu()) and torch.equal(saved["sharded"], values.cpu())
