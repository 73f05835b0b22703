"""A 12 GB card's whole job with hydra_base, on whichever GPU is here.

It runs in a process of its own, since the memory cap and the kernels' caches belong to the process.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import hydralm
from hydralm.cli import main
from hydralm.config.overrides import load_config
from hydralm.data import prepare
from hydralm.inference.loading import with_packed_experts
from hydralm.kernels import hardware, nvrtc
from hydralm.model.stack import meta_model
from hydralm.runs.export import write_export
from tests.inference.support import TOOLS, data_overrides, write_new_text
from tests.support.runs import Runs

CAP_GIB = 10
FINE_TUNING = (
    "model.moe.weights=mxfp4_frozen",
    f"train.memory_cap_gib={CAP_GIB}",
    "train.steps=30",
    "train.seq_len=4096",
    "train.batch_size=1",
    "eval.tokens=8192",
    # Compiling would take minutes. Recomputed streams save about as much memory.
    "compile=none",
    "model.streams.recompute=true",
)


@pytest.mark.gpu
def test_a_small_card_fine_tunes_exports_and_generates(tmp_path):
    # Triton would still pick Hopper's matrix instructions by itself.
    environment = os.environ | {"DISABLE_MMA_V3": "1"}
    job = [sys.executable, "-m", __name__, str(tmp_path)]
    subprocess.run(job, env=environment, cwd=Path(__file__).parents[2], check=True)

    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["status"] == "finished" and summary["memory_mib"] < CAP_GIB * 1024
    assert "torch" not in summary["kernels"].values()
    assert summary["val_loss"] < summary["initial_val_loss"] / 2
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("start", "tuned"))
    assert all(torch.equal(before[name], after[name]) for name in before if ".experts." in name)
    assert any(tool in (tmp_path / "sample.txt").read_text() for tool in TOOLS)


def export_untrained(folder, preset, device):
    """Stands in for a model from a larger machine."""
    config = load_config([preset, *data_overrides(folder / "corpus.jsonl")])
    tokenizer = prepare(config.data, config.model.vocab_size).tokenizer
    # So little text gives few tokens, and the head's memory counts: fill the vocabulary up.
    spec = json.loads(tokenizer.spec)
    spec["model"]["vocab"] |= {f"#{n}": n for n in range(tokenizer.vocab_size, config.model.vocab_size)}
    tokenizer = hydralm.Tokenizer(json.dumps(spec), config.model.vocab_size, tokenizer.eod)
    model = meta_model(config.model, config.kernels, device)
    model.initialise(device, seed=0)
    weights = with_packed_experts(model.state_dict(), config.model, device)
    write_export(folder / "start", config.model, tokenizer, 4096, weights)


def whole_job(folder, preset, device):
    runs = Runs(folder)
    export_untrained(folder, preset, device)
    text = write_new_text(folder / "new.jsonl", documents=600, most_sentences=40)
    inputs = (preset, f"init_from={folder / 'start'}", f"data.path={text}", f"device={device.type}")
    runs.train(folder / "run", *inputs, *FINE_TUNING)
    main(["export", str(folder / "run"), str(folder / "tuned")])
    sampling = hydralm.Sampling(0.7, top_k=5, seed=0)
    samples = hydralm.generate(
        *hydralm.load(folder / "tuned"), ["The", "The drill hits a"], max_tokens=48, sampling=sampling
    )
    (folder / "sample.txt").write_text("\n".join(samples))


if __name__ == "__main__":
    gpu = torch.device("cuda", 0)
    torch.cuda.set_per_process_memory_fraction(min(1.0, CAP_GIB * 2**30 / torch.cuda.mem_get_info()[1]))
    # A cubin runs only on the architecture that it was built for.
    architecture = nvrtc._architecture_of(gpu)
    with (
        mock.patch.object(nvrtc, "_architecture_of", lambda device: architecture),
        mock.patch.object(hardware, "_describe", lambda device: hardware.RTX_3060),
    ):
        whole_job(Path(sys.argv[1]), "model=hydra_base", gpu)
