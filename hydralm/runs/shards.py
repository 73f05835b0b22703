"""A rank's safetensors files, which are hashed on their way to the disk.

They are what `dcp.HuggingFaceStorageWriter` writes. That class copies each file in memory while it holds the
interpreter's lock, which stalls training, and it opens a CUDA context on GPU 0 from every rank.
"""

import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

FILE_BYTES = 2**28  # a file ends with the tensor that takes it past this
BLOCK_BYTES = 2**22  # still in the processor's cache when it is written
THREADS = 8  # one of them hashes more slowly than a good disk writes
LENGTH_BYTES = 8  # a file starts with its header's length, and the header is padded to a multiple of this

Part = tuple[WriteItem, Tensor]


class ShardWriter(dcp.FileSystemWriter):
    """Once every rank has written, the leader calls `commit` with the SHA-256 sums of all files by name."""

    def __init__(self, folder: Path, commit: Callable[[dict[str, str]], None]) -> None:
        super().__init__(folder)
        self._folder, self._commit = folder, commit

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return [replace(plan, storage_data=rank) for rank, plan in enumerate(plans)]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        def write(number: int, parts: list[Part]) -> WriteResult:
            path = self._folder / f"rank-{plan.storage_data:05d}-{number:05d}.safetensors"
            checksum = _write_file(path, parts)
            return WriteResult(parts[0][0].index, path.stat().st_size, (path.name, checksum))

        files = list(_in_files(plan, planner))
        results: Future[list[WriteResult]] = Future()
        with ThreadPoolExecutor(THREADS, thread_name_prefix="shard") as threads:
            results.set_result(list(threads.map(write, range(len(files)), files)))
        return results

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        self._commit(dict(sorted(result.storage_data for of_rank in results for result in of_rank)))


def _in_files(plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Iterator[list[Part]]:
    parts, filled = [], 0
    for item in plan.items:
        tensor = planner.resolve_data(item)
        assert isinstance(tensor, Tensor)
        parts.append((item, tensor))
        filled += tensor.nbytes
        if filled >= FILE_BYTES or item is plan.items[-1]:
            yield sorted(parts, key=lambda part: -part[1].itemsize)  # so that each tensor is aligned
            parts, filled = [], 0


def _write_file(path: Path, parts: list[Part]) -> str:
    checksum = hashlib.sha256()
    with path.open("wb") as file:
        for block in _blocks(parts):
            checksum.update(block)
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
    return checksum.hexdigest()


def _blocks(parts: list[Part]) -> Iterator[bytes | memoryview]:
    yield _header(parts)
    for _, tensor in parts:
        if tensor.numel():
            values = tensor.contiguous().view(-1).view(torch.uint8).numpy().data
            yield from (values[start : start + BLOCK_BYTES] for start in range(0, len(values), BLOCK_BYTES))


def _header(parts: list[Part]) -> bytes:
    entries, places, start = {}, {}, 0
    for item, tensor in parts:
        assert item.tensor_data is not None
        name, span = item.index.fqn, [start, start + tensor.nbytes]
        entries[name] = {"dtype": _dtype_name(tensor.dtype), "shape": tensor.shape, "data_offsets": span}
        places[name] = {"saved_offsets": item.tensor_data.chunk.offsets}
        start += tensor.nbytes
    about = {"format": "pt", "DCP_VERSION": "1.0", "DCP_SHARDING_INFO": json.dumps(places)}
    text = json.dumps({"__metadata__": about, **entries}).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    ((_, entry),) = safetensors.deserialize(safetensors.torch.save({"": torch.empty(1, dtype=dtype)}))
    return entry["dtype"]
