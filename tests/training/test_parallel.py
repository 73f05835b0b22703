"""Real gloo ranks on 127.0.0.1 train the model that one process trains."""

import json
import os
import shutil
import signal
import time

import pytest
import torch
import torch.distributed as dist

from hydralm.common.cuda_graphs import Captured
from hydralm.common.settings import SettingError
from hydralm.config.defaults import with_defaults
from hydralm.config.overrides import load_config
from hydralm.model.router import Router
from hydralm.parallel.layout import plan_layout
from hydralm.runs.folder import RunFolder
from hydralm.training.trainer import Trainer
from tests.support.models import EVERY_PART
from tests.support.numerics import assert_close
from tests.support.ranks import run_ranks, train_on_ranks
from tests.support.runs import column, saved_tensors

# The first sublayer mixes identical streams, so its gradient is rounding error, which a smaller ε amplifies.
COMMON = ["optim.eps=1e-8", "train.steps=5", "checkpoint.every=3", "logger.health_every=2"]
MODELS = {
    "mxfp4": [
        "optim=muon",
        "model.streams.kind=dynamic",
        "model.streams.n=3",
        "model.streams.sinkhorn_iterations=2",
    ],
    "bf16": ["model.pattern=*E", "model.moe.weights=bf16", "model.moe.balance=aux_loss"],
    # Without MXFP4, whose codes can flip when sums are taken in another order.
    "parts": [*EVERY_PART, "model.moe.weights=bf16", "+model.mixers.F.weights=bf16"],
    "delayed": ["model.pattern=E", "model.moe.quantise_from_step=2"],
    "frozen": ["model.pattern=*E", "model.moe.weights=mxfp4_frozen", "init_from={home}/bf16"],
}
RECOMPUTED = ["train.recompute=[mamba,m2rnn,attention,moe,mlp]", "model.streams.recompute=true"]
WHOLE, SHARDED = "parallel.shard=optimizer", "parallel.shard=all"
LAYOUTS = {
    "replicated": (2, "mxfp4", ["parallel.shard=1", "train.micro_batch_size=1"]),
    "whole": (2, "mxfp4", ["train.micro_batch_size=1"]),
    "whole-parts": (2, "parts", [WHOLE, "parallel.ep=2", "train.micro_batch_size=1"]),
    "whole-delayed": (2, "delayed", [WHOLE]),
    "whole-on-nodes": (4, "mxfp4", [WHOLE]),
    "sharded": (2, "mxfp4", [SHARDED, "train.micro_batch_size=1", *RECOMPUTED]),
    "experts": (2, "mxfp4", [SHARDED, "parallel.ep=2", *RECOMPUTED]),
    "sharded-for-lack-of-room": (2, "bf16", ["train.memory_cap_gib=0.001"]),
    "sharded-parts": (2, "parts", [SHARDED, "parallel.ep=2"]),
    "sharded-delayed": (2, "delayed", [SHARDED]),
    "sharded-frozen": (2, "frozen", [SHARDED]),
    "experts-frozen": (2, "frozen", [WHOLE, "parallel.ep=2"]),
    "sharded-compiled": (2, "bf16", [SHARDED, "compile=regional"]),
    "experts-compiled": (2, "bf16", [WHOLE, "parallel.ep=2", "compile=regional", "train.recompute=[moe]"]),
    "sharded-experts": (4, "mxfp4", [SHARDED, "parallel.ep=2"]),
    "node-sharded": (4, "mxfp4", ["parallel.shard=node"]),
    "node-sharded-experts": (4, "bf16", ["parallel.shard=node", "parallel.ep=2"]),
    "replicated-experts": (4, "frozen", ["parallel.shard=1", "parallel.ep=4"]),
}
# The run that each number of ranks resumes, and in which layout.
RESUMED = {2: ("mxfp4", WHOLE), 4: ("whole", SHARDED)}


def assert_matches(run_dir, expected_dir):
    for key in ("step", "loss", "grad_norm", "moe/max_load"):
        assert column(run_dir, key) == pytest.approx(column(expected_dir, key), rel=1e-4), key
    summaries = [json.loads((folder / "summary.json").read_text()) for folder in (run_dir, expected_dir)]
    for key in ("step", "val_loss", "val_bits_per_byte", "parameters"):
        assert summaries[0][key] == pytest.approx(summaries[1][key], rel=1e-4), key
    saved, expected = saved_tensors(run_dir), saved_tensors(expected_dir)
    torch.testing.assert_close(saved, expected, rtol=1e-2, atol=2e-3)
    # Most of the optimizer's state is far below that atol, so each tensor is also held to its own norm.
    states = [name for name in expected if name.startswith("optimizer.")]
    assert states
    # Masters that differ by 1e-7 can round to other MXFP4 codes, and one code moves a gradient by 2e-3.
    requantises = RunFolder(expected_dir).read_config().model.moe.weights == "mxfp4"
    for name in states:
        assert expected[name].any(), name
        assert_close(saved[name], expected[name], 1e-2 if requantises else 1e-3, name)


def rewound(run_dir, copy):
    shutil.copytree(run_dir, copy)
    shutil.rmtree(copy / "checkpoints/step-00000005")
    return copy


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("parallel")


@pytest.fixture(scope="module")
def settings(runs, home):
    """Each model's overrides. One process has trained it, in home/<model>."""
    settings = {
        name: [*COMMON, *(s.replace("{home}", str(home)) for s in overrides)]
        for name, overrides in MODELS.items()
    }
    for name, overrides in settings.items():
        runs.train(home / name, *overrides)
    return settings


@pytest.fixture(scope="module")
def trained(runs, home, settings):
    for ranks, (origin, layout) in RESUMED.items():
        jobs = [
            (home / name, *settings[model], *overrides)
            for name, (size, model, overrides) in LAYOUTS.items()
            if size == ranks
        ]
        resumed = (rewound(home / origin, home / f"resumed-on-{ranks}"), *settings["mxfp4"], layout)
        train_on_ranks(ranks, runs, [*jobs, resumed])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_matches_one_process(trained, home, layout):
    assert_matches(home / layout, home / LAYOUTS[layout][1])


def test_the_default_takes_the_layout_that_fits_and_says_which(trained, home):
    assert "2: whole weights" in (home / "whole/printed.txt").read_text()
    assert "2: weights sharded by FSDP2" in (home / "sharded-for-lack-of-room/printed.txt").read_text()


@pytest.mark.parametrize("ranks", RESUMED)
def test_ranks_resume_a_checkpoint_of_another_layout(trained, home, ranks):
    assert_matches(home / f"resumed-on-{ranks}", home / "mxfp4")


@pytest.mark.parametrize("layout", ["sharded-experts", "whole-on-nodes", "replicated-experts"])
def test_one_process_resumes_a_sharded_checkpoint(trained, runs, home, settings, layout, tmp_path):
    model = LAYOUTS[layout][1]
    runs.train(rewound(home / layout, tmp_path / "run"), *settings[model])
    assert_matches(tmp_path / "run", home / model)


def start_late_and_send_everything_to_rank_0(rank):
    time.sleep(rank)
    Router.reset_parameters = favour_the_first_experts


def favour_the_first_experts(router, reset=Router.reset_parameters):
    reset(router)
    router.bias[:2] = 10


def test_a_rank_without_tokens_does_not_hang_and_late_ranks_share_one_folder(runs, tmp_path, monkeypatch):
    overrides = [*COMMON, "model.pattern=E"]
    monkeypatch.chdir(tmp_path)
    jobs = [(None, *overrides, "parallel.ep=2", f"data.cache_dir={tmp_path}/cache")]
    train_on_ranks(2, runs, jobs, start_late_and_send_everything_to_rank_0)
    (shared,) = (tmp_path / "runs").iterdir()
    assert column(shared, "moe/idle_experts") == [0.5] * 5
    monkeypatch.setattr(Router, "reset_parameters", favour_the_first_experts)
    runs.train(tmp_path / "alone", *overrides)
    assert_matches(shared, tmp_path / "alone")


def signal_rank_1(rank, number):
    step = Trainer.step

    def interrupted(self, batch):
        if rank == 1 and self.steps_done == 3:
            os.kill(os.getpid(), number)
        return step(self, batch)

    Trainer.step = interrupted


def kill_rank_1(rank):
    signal_rank_1(rank, signal.SIGKILL)


def preempt_rank_1(rank):
    signal_rank_1(rank, signal.SIGUSR1)


@pytest.mark.parametrize(("fault", "codes"), [(kill_rank_1, [1, -signal.SIGKILL]), (preempt_rank_1, [0, 0])])
def test_when_one_rank_stops_all_do_and_a_restart_resumes(runs, home, settings, tmp_path, fault, codes):
    jobs = [(tmp_path, *settings["delayed"], "parallel.ep=2")]
    train_on_ranks(2, runs, jobs, fault, codes=codes)
    assert len(column(tmp_path, "step")) < 5
    train_on_ranks(2, runs, jobs)
    assert_matches(tmp_path, home / "delayed")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["parallel.ep=4"], "parallel.ep=4 must divide the number of ranks, 6"),
        (["parallel.ep=3"], "parallel.ep=3 must divide model.moe.experts=8"),
        (["parallel.shard=4"], "parallel.shard=4 must divide the number of ranks, 6"),
        (["train.batch_size=8"], "train.batch_size=8 must be a multiple of the 6 ranks"),
    ],
)
def test_sizes_that_do_not_divide_are_refused(overrides, message):
    config = load_config(overrides)
    with pytest.raises(SettingError, match=message):
        plan_layout(config, 6)
        with_defaults(config, torch.device("cpu"), 6)


ON_GPU = [
    *COMMON,
    "device=cuda",
    "compile=none",
    "optim=muon",
    "model.pattern=-ME",
    "train.seq_len=256",  # so that one token which rounding sends to another expert hardly counts
    "train.micro_batch_size=1",
]
# For each backend, the layouts' overrides and whether they replay CUDA graphs. FSDP on a GPU needs NCCL.
GPU_LAYOUTS = {
    "gloo": {"whole": ([WHOLE], True), "experts": ([WHOLE, "parallel.ep=2"], False)},
    "nccl": {
        "whole": ([WHOLE], True),
        "experts": ([WHOLE, "parallel.ep=2"], True),
        "sharded": ([SHARDED], False),
    },
}


def share_the_gpu(rank, backend, runs, jobs):
    # NCCL refuses two ranks of one host on one GPU. As two hosts, they talk through the loopback interface.
    os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_IB_DISABLE="1")
    replays, replay = [], Captured.replay
    Captured.replay = lambda graph: replays.append(None) or replay(graph)
    store, _, size = next(dist.rendezvous("env://"))
    for job, graphed in jobs:
        own_keys = dist.PrefixStore(job[0].name, store)
        dist.init_process_group(backend, store=own_keys, rank=rank, world_size=size)
        replays.clear()
        runs.train(*job)
        assert bool(replays) == graphed


@pytest.mark.gpu
@pytest.mark.parametrize("backend", GPU_LAYOUTS)
def test_two_ranks_on_one_gpu_match_one_process(runs, tmp_path, backend):
    runs.train(tmp_path / "plain", *ON_GPU)
    jobs = [
        ((tmp_path / name, *ON_GPU, *overrides), graphed)
        for name, (overrides, graphed) in GPU_LAYOUTS[backend].items()
    ]
    run_ranks(share_the_gpu, 2, backend, runs, jobs, start_method="spawn")
    runs.train(rewound(tmp_path / "whole", tmp_path / "resumed"), *ON_GPU)
    for name in (*GPU_LAYOUTS[backend], "resumed"):
        for key, tolerance in (("loss", 1e-3), ("grad_norm", 2e-2)):  # bf16, with sums in another order
            expected = column(tmp_path / "plain", key)
            assert column(tmp_path / name, key) == pytest.approx(expected, rel=tolerance), name
