"""Tests of the release use only what was released: the commands, the public names and the stored files."""

import dataclasses
import inspect
import json
import sysconfig
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

STORED = Path(__file__).parents[1] / "stored" / "v1"
TOLERANCE = 1e-4  # for other CPUs and other versions of PyTorch


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def contents(folder):
    """Each file's bytes and time of writing, without the locks."""
    files = [path for path in Path(folder).rglob("*") if path.is_file() and not path.name.endswith(".lock")]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def as_overrides(settings, prefix=""):
    """Nested settings as they are typed on the command line."""
    if not isinstance(settings, dict):
        return [f"{prefix.removesuffix('.')}={json.dumps(settings)}"]
    return [line for name, value in settings.items() for line in as_overrides(value, f"{prefix}{name}.")]


def use_corpus_as_standard_library(monkeypatch):
    """The default corpus was Python's own source, which differs between builds, so a fixed one stands in."""
    library, get_path = Path("library").resolve(), sysconfig.get_path
    library.mkdir()
    for number, record in enumerate(read_lines("corpus.jsonl")):
        (library / f"{number:02}.py").write_text(record["text"], encoding="utf-8")

    def path_of(name, *arguments, **options):
        return str(library) if name == "stdlib" else get_path(name, *arguments, **options)

    monkeypatch.setattr(sysconfig, "get_path", path_of)


def assert_continues(folder, before, expected):
    """The run kept its metrics `before`, and added the steps that the release went on to."""
    metrics = read_lines(Path(folder) / "metrics.jsonl")
    assert metrics[: len(before)] == before  # times included, so a run that started again would differ
    for step, released in zip(metrics[len(before) :], expected, strict=True):
        for key, value in released.items():
            tolerance = 10 * TOLERANCE if key == "grad_norm" else TOLERANCE
            assert step[key] == pytest.approx(value, rel=tolerance), f"{key} at step {released['step']}"
    assert read_json(Path(folder) / "summary.json")["status"] == "finished"


def fixed_tensor(name, shape, dtype="float32"):
    """Values that follow from the name alone. NumPy guarantees that `RandomState` never changes."""
    generator = np.random.RandomState(zlib.crc32(name.encode()))
    if dtype == "uint8":
        low, high = (121, 125) if name.endswith("_scales") else (0, 256)
        return torch.from_numpy(generator.randint(low, high, shape).astype(dtype))
    values = generator.standard_normal(shape)
    return torch.from_numpy((values * shape[-1] ** -0.5 + (len(shape) == 1)).astype(dtype))


def parameters_of(function):
    """[name, kind, default as text] for each parameter. A required one has the default None."""

    def text(default):
        if dataclasses.is_dataclass(default) and default == type(default)():
            return f"{type(default).__name__}()"  # its repr would change with each new field
        return None if default is inspect.Parameter.empty else repr(default)

    return [[p.name, p.kind.name, text(p.default)] for p in inspect.signature(function).parameters.values()]
