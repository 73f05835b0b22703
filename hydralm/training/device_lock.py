"""Runs that share a device can start side by side, and still be timed alone."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from hydralm.common.console import console
from hydralm.common.locks import Lock, file_lock
from hydralm.training.signals import StopRequest

# How long a waiting run may take to notice a signal.
PATIENCE_SECONDS = 0.5


@contextmanager
def device_lock(device: torch.device, stop: StopRequest) -> Iterator[None]:
    """Wait until no other run holds the device's lock, or for a signal. A run that is killed releases it."""
    announced = False
    while stop.signal is None:
        with file_lock(lock_file(device), timeout=PATIENCE_SECONDS) as lock:
            if lock is Lock.UNSUPPORTED:
                console.print(
                    f"warning: {lock_file(device).parent} has no file locks, so runs cannot take turns and "
                    "may slow each other. Set TMPDIR to a local folder."
                )
            if lock is not Lock.BUSY:
                yield
                return
        if not announced:
            console.print("Waiting for another run to release this device.")
            announced = True
    yield


def lock_file(device: torch.device) -> Path:
    # A GPU's index depends on CUDA_VISIBLE_DEVICES, and its UUID does not.
    name = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else device.type
    return Path(tempfile.gettempdir(), f"hydralm-turn-{os.getuid()}-{name}.lock")
