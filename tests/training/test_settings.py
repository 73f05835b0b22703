"""Mistakes on the command line get one short message, before any work."""

from dataclasses import FrozenInstanceError

import pytest
import torch

import hydralm
from hydralm.cli import main
from hydralm.common.settings import SettingError
from hydralm.config.defaults import Plan, with_defaults
from hydralm.config.overrides import load_config
from hydralm.kernels.registry import OPS
from hydralm.model.costs import size_of
from tests.support.models import tiny_model

MISTAKES = [
    ("model.widht=64", "model.widht is not a setting. Did you mean model.width?"),
    ("+model.widht=64", "model.widht is not a setting. Did you mean model.width?"),
    ("++train.step=3", "Did you mean train.steps?"),
    ("lr=0.1", "Did you mean optim.lr?"),
    ("+model.mamba={rnak:2}", "model.mamba.rnak is not a setting"),
    ("+train.colour=red", "The settings there are: train.steps,"),
    ("model=hydra_huge", "model=hydra_huge is not a preset. Use one of: hydra, hydra_base,"),
    ("kernels=triton", "kernels=triton is not a preset. Use one of: auto, torch."),
    ("optim.lr=1,2", "Add -m to sweep"),
    ("seed=a(b", "Cannot read 'seed=a(b'"),
    ("train.steps=many", "train.steps=many should be a valid integer"),
    ("train.steps=1.5", "train.steps=1.5 should be a valid integer"),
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
    ("model.width=100", "model.mamba.head_dim=16 must divide model.mamba.expand × model.width"),
    ("model.attention.kv_heads=3", "model.attention.kv_heads=3 must divide model.attention.heads=4"),
    ("model.moe.top_k=9", "model.moe.top_k=9 must be at most model.moe.experts=4"),
    ("model.moe.width=100", "model.moe.width=100 must be a multiple of 32"),
    ("model.moe.weights=mxfp4_frozen", "add init_from"),
    ("model.depth=4", "model.depth=4 has no effect on this model"),
    ("model=hydra model.depth=0", "derived from a size of 0"),
    ("match.by=time", "set train.seconds"),
    ("model.pattern=W +model.mixers.W={type:attension}", "model.mixers.W.type=attension is not a registered"),
    ("model.pattern=W +model.mixers.W={type:attention,windw:4}", "model.mixers.W.windw is not a setting"),
    ("model.pattern=W +model.mixers.W={type:attention,window:0}", "model.mixers.W.window=0 must be greater"),
    ("plugins=[nowhere]", "The plugin nowhere cannot be imported"),
    ("+kernels.mamba=torch", "kernels.mamba=torch names no op"),
    ("init_from=nowhere", "nowhere"),
    ("parallel.ep=2", "parallel.ep=2 must divide the number of ranks, 1"),
    ("kernels.mamba3=triton", "kernels.mamba3=triton needs a CUDA GPU, and the device is cpu. Use"),
    ("kernels.experts=cuda", "kernels.experts=cuda needs a CUDA GPU"),
    ("kernels.muon=cuda", "kernels.muon=cuda is not a backend of muon. Use one of: auto, torch, triton."),
    ("model.pattern=- kernels.mamba3=trtion", "kernels.mamba3=trtion"),
]


@pytest.mark.parametrize(("arguments", "message"), MISTAKES, ids=[arguments for arguments, _ in MISTAKES])
def test_a_mistake_is_named_and_nothing_is_written(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(SystemExit) as stopped:
        main(
            [
                "train",
                "device=cpu",
                "model=hydra_tiny",
                f"data.cache_dir={tmp_path}/cache",
                *arguments.split(),
            ]
        )
    printed = capsys.readouterr().err
    assert stopped.value.code == 1
    *greeting, error = printed.splitlines()
    assert message in error and greeting in ([], [f"Starting hydralm {hydralm.__version__}."])
    assert not list(tmp_path.iterdir())


def test_an_unknown_command_lists_the_real_ones():
    with pytest.raises(SystemExit, match=r"(?s)'trian' is not a command.*prepare"):
        main(["trian"])


def test_kernels_switch_all_at_once_or_one_at_a_time():
    kernels = load_config(["kernels=torch"]).kernels
    assert {kernels.backend_of(op) for op in (*OPS, "of_a_plugin")} == {"torch"}
    kernels = load_config(["kernels=torch", "kernels.mhc=triton"]).kernels
    assert (kernels.mhc, kernels.mamba3) == ("triton", "torch")


def resolve(*overrides, device="cuda", ranks=1):
    return with_defaults(load_config([*overrides, "train.memory_cap_gib=80"]), torch.device(device), ranks)


def test_a_token_budget_becomes_steps():
    assert resolve("train.tokens=1e4", "train.seq_len=100", "train.batch_size=3").train.steps == 34


def test_a_budget_per_parameter_counts_the_active_ones():
    plan = Plan.of(resolve("model=hydra_tiny", "train.tokens_per_parameter=20", device="cpu"))
    active = size_of(tiny_model()).active_parameters
    assert 0 <= plan.steps * plan.tokens_per_step - 20 * active < plan.tokens_per_step


def test_defaults_follow_the_device_and_the_architecture_does_not():
    on_cpu, on_gpu = resolve(device="cpu"), resolve()
    assert Plan.of(on_cpu).tokens_per_step < Plan.of(on_gpu).tokens_per_step
    assert (on_cpu.compile.mode, on_gpu.compile.mode) == ("none", "regional")
    assert on_cpu.model == on_gpu.model == load_config().model


def test_neither_the_micro_batch_nor_the_ranks_change_the_default_batch():
    batches = resolve(), resolve("train.micro_batch_size=256"), resolve(ranks=4)
    assert len({config.train.batch_size for config in batches}) == 1
    with pytest.raises(SettingError, match="must be a multiple of the 6 ranks"):
        resolve(ranks=6)


@pytest.mark.parametrize("family", ["hydra", "transformer"])
def test_depth_sets_every_size_and_the_rules_follow(family):
    budget = "train.tokens_per_parameter=12", "train.seq_len=1024"
    small, large = (resolve(f"model={family}", f"model.depth={depth}", *budget) for depth in (5, 16))
    assert [(len(each.model.pattern), each.model.width) for each in (small, large)] == [(10, 384), (32, 1024)]
    assert large.train.batch_size > small.train.batch_size and large.optim.lr < small.optim.lr


def test_a_resolved_config_cannot_be_changed():
    with pytest.raises(FrozenInstanceError):
        resolve().train.steps = 3
