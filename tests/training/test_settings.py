"""Mistakes on the command line get one short message, before any work."""

import pytest
import torch

from hydralm.cli import main
from hydralm.config.defaults import fill_defaults
from hydralm.config.overrides import load_config

MISTAKES = [
    ("model.widht=64", "model.widht is not a setting. Did you mean model.width?"),
    ("+model.widht=64", "model.widht is not a setting. Did you mean model.width?"),
    ("++train.step=3", "Did you mean train.steps?"),
    ("lr=0.1", "Did you mean optim.lr?"),
    ("+model.mamba={rnak:2}", "model.mamba.rnak is not a setting"),
    ("+train.colour=red", "The settings there are: train.steps,"),
    ("model=hydra_huge", "model=hydra_huge is not a preset. Use one of: hydra_base,"),
    ("kernels=triton", "kernels=triton is not a preset. Use one of: auto, torch."),
    ("optim.lr=1,2", "Add -m to sweep"),
    ("run_dir=a(b", "Cannot read 'run_dir=a(b'"),
    ("train.steps=many", "train.steps: Value 'many'"),
    ("train.steps=1.5", "train.steps: Value '1.5'"),
    ("train.steps=0", "train.steps=0 must be greater than 0"),
    ("train.steps=5 train.tokens=1e6", "give only one"),
    ("train.steps=5 optim.warmup_steps=5", "optim.warmup_steps=5 must be less than train.steps=5"),
    ("train.batch_size=2 train.micro_batch_size=4", "must be at most train.batch_size=2"),
    ("train.recompute=[mambo]", "train.recompute=mambo must be one of: mamba,"),
    ("optim.lr=-1", "optim.lr=-1.0 must be greater than 0"),
    ("optim.lr=nan", "optim.lr=nan must be greater than 0"),
    ("optim.beta2=1", "optim.beta2=1.0 must be at least 0 and less than 1"),
    ("seed=-1", "seed=-1 must be from 0"),
    ("model.pattern=MXE", "unknown letter 'X'; use M (mamba)"),
    ("model.pattern=''", "is empty"),
    ("model.streams.n=9", "model.streams.n=9 must be from 1 to 8"),
    ("model.mamba.rank=3", "model.mamba.rank=3"),
    ("model.width=100", "model.mamba.head_dim=64 must divide model.mamba.expand × model.width"),
    ("model.attention.kv_heads=4", "model.attention.kv_heads=4 must divide model.attention.heads=6"),
    ("model.moe.top_k=9", "model.moe.top_k=9 must be at most model.moe.experts=8"),
    ("model.moe.width=100", "model.moe.width=100 must be a multiple of 32"),
    ("model.moe.weights=mxfp4_frozen", "add init_from"),
    ("init_from=nowhere", "nowhere"),
    ("parallel.ep=2", "parallel.ep=2 must divide the number of ranks, 1"),
    ("kernels.mamba3=triton", "kernels.mamba3=triton needs a CUDA GPU, and the device is cpu. Use"),
    ("kernels.experts=cuda", "kernels.experts=cuda needs a CUDA GPU"),
    ("kernels.loss=cuda", "kernels.loss=cuda is not a backend of loss. Use one of: auto, torch, triton."),
    ("model.pattern=- kernels.mamba3=trtion", "kernels.mamba3=trtion"),
]


@pytest.mark.parametrize(("arguments", "message"), MISTAKES, ids=[arguments for arguments, _ in MISTAKES])
def test_a_mistake_is_named_and_nothing_is_written(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(SystemExit) as stopped:
        main(["train", "device=cpu", f"data.cache_dir={tmp_path}/cache", *arguments.split()])
    printed = capsys.readouterr().err
    assert stopped.value.code == 1
    assert message in printed and printed.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_an_unknown_command_lists_the_real_ones():
    with pytest.raises(SystemExit, match=r"(?s)'trian' is not a command.*prepare"):
        main(["trian"])


def test_kernels_switch_all_at_once_or_one_at_a_time():
    assert set(vars(load_config(["kernels=torch"]).kernels).values()) == {"torch"}
    kernels = load_config(["kernels=torch", "kernels.mhc=triton"]).kernels
    assert (kernels.mhc, kernels.mamba3) == ("triton", "torch")


def test_a_token_budget_becomes_steps():
    config = load_config(["train.tokens=1e4", "train.seq_len=100", "train.batch_size=3"])
    assert fill_defaults(config, torch.device("cpu")).steps == config.train.steps == 34


def test_defaults_follow_the_device_and_the_architecture_does_not():
    on_cpu, on_gpu = load_config(), load_config()
    plans = fill_defaults(on_cpu, torch.device("cpu")), fill_defaults(on_gpu, torch.device("cuda"))
    assert plans[0].tokens_per_step < plans[1].tokens_per_step
    assert (on_cpu.compile.mode, on_gpu.compile.mode) == ("none", "regional")
    assert on_cpu.model == on_gpu.model == load_config().model
