"""The time to save and load a model's training state, against a plain write and read of as many bytes.

    python scripts/checkpoint_speed.py FOLDER model=hydra_base

FOLDER is on the disk to measure, which needs room for two checkpoints. Nothing is left in it.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

# A checkout that is not installed works too.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from hydralm.common.process import quieten_dependencies
from hydralm.config.defaults import pick_device, with_defaults
from hydralm.config.overrides import load_config
from hydralm.config.schema import RunConfig
from hydralm.model.stack import meta_model
from hydralm.parallel.world import World
from hydralm.runs.checkpoint import CheckpointWriter, list_checkpoints
from hydralm.training.trainer import Trainer

BLOCK_BYTES = 2**24


def seconds(function: Callable[[], object]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def write_plainly(path: Path, size: int) -> None:
    block = memoryview(os.urandom(BLOCK_BYTES))
    with path.open("wb") as file:
        for start in range(0, size, BLOCK_BYTES):
            file.write(block[: size - start])
        file.flush()
        os.fsync(file.fileno())


def read_plainly(path: Path) -> None:
    block = bytearray(BLOCK_BYTES)
    with path.open("rb") as file:
        while file.readinto(block):
            pass


def drop_from_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def random_state(config: RunConfig, device: torch.device) -> dict[str, Tensor]:
    """The tensors that a trainer saves. A disk might compress the zeros of a new optimizer."""
    config = with_defaults(config, device)
    model = meta_model(config.model, config.kernels, torch.device("cpu"))
    trainer = Trainer(model, config, World(torch.device("meta")))
    state = {name: torch.empty_like(tensor, device=device) for name, tensor in trainer.state().items()}
    return {name: t.normal_() if t.is_floating_point() else t.random_() for name, t in state.items()}


def measure(folder: Path, config: RunConfig, saves: int) -> None:
    world = World(pick_device(config.device))
    state, plain = random_state(config, world.device), folder / "plain"
    size = sum(tensor.nbytes for tensor in state.values())
    print(f"{size / 1e9:.2f} GB in {len(state):,} tensors. Each save but the first also prunes a checkpoint.")

    with closing(CheckpointWriter(folder, 1, world)) as writer:
        writer.reserve(state)
        print(f"reserving host memory, which a run does during its first steps: {seconds(writer.wait):.2f} s")
        for step in range(1, saves + 1):
            written = seconds(partial(write_plainly, plain, size))
            if step == saves:
                drop_from_page_cache(folder)
                print(f"plain read: {seconds(partial(read_plainly, plain)):.2f} s")
            plain.unlink()
            pause = seconds(partial(writer.save, step, state))
            saved = pause + seconds(writer.wait)
            print(
                f"save {step}: {saved:.2f} s, of which training waits {pause:.2f} s. "
                f"Plain write: {written:.2f} s. Ratio: {saved / written:.2f}"
            )
    (checkpoint,) = list_checkpoints(folder)
    drop_from_page_cache(folder)
    began = time.perf_counter()
    if damage := checkpoint.damage():
        sys.exit(f"The checkpoint is damaged: {damage}.")
    verified = time.perf_counter() - began
    loaded = seconds(partial(checkpoint.load_into, state))
    print(f"load: {verified + loaded:.2f} s, of which verifying takes {verified:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--saves", type=int, choices=range(1, 10), default=3)
    args = parser.parse_args()
    quieten_dependencies()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        measure(Path(folder), load_config(args.overrides), args.saves)


if __name__ == "__main__":
    main()
