"""`hydralm plan`, and `train.micro_batch_size=auto`."""

import json
from unittest import mock

import pytest
import torch

from hydralm.cli import main
from hydralm.common.errors import UserError
from hydralm.config.schema import with_changes
from hydralm.model.costs import size_of
from hydralm.planning import fitting
from hydralm.planning.fitting import GIB
from hydralm.planning.planner import USABLE_SHARE
from hydralm.runs.folder import RunFolder
from tests.planning.support import SEQ_LEN, planner_for
from tests.support.models import tiny_model

SMALLEST = ["model=hydra_tiny", "model.pattern=-"]


@pytest.fixture
def plan(capsys):
    def run(*arguments):
        main(["plan", *arguments])
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in arguments else text

    return run


def test_the_regions_add_up_to_the_model_that_train_builds(plan):
    overrides = ["model.pattern=E-E", "model.moe.weights=bf16"]
    planned = plan("model=hydra_tiny", *overrides, "--json")
    regions = planned["regions"].values()
    for key, size in size_of(tiny_model(*overrides))._asdict().items():
        assert planned[key] == size == sum(region[key] for region in regions)
    memory = planned["memory"]
    for key in ("weights", "gradients", "optimizer", "activations"):
        assert memory[key] == sum(region[key] for region in regions)
    assert memory.pop("total") == sum(memory.values())
    assert planned["traced_flops_per_token"] == pytest.approx(planned["flops_per_token"], rel=0.01)
    assert planned["bytes_sent"]["total"] == 0


def test_hydra_large_needs_several_gpus(plan):
    alone = plan("model=hydra_large", "model.pattern=" + "E" * 24, "--gpu", "h100")
    assert "DOES NOT FIT" in alone and "no micro-batch fits" in alone
    shared = plan(
        "model=hydra_large", "model.pattern=" + "E" * 24, "--gpu", "h100", "--ranks", "8", "parallel.ep=2"
    )
    assert ": fits" in shared and "tokens\n" in shared and "unmeasured" in shared


def test_only_the_calibrated_gpu_says_so(plan):
    assert "calibrated" in plan(*SMALLEST, "--gpu", "H100")
    other = plan(*SMALLEST, "--gpu", "rtx3060")
    assert "estimate from the datasheet" in other and "calibrated" not in other


def test_nodes_and_links_are_options(plan):
    arguments = [*SMALLEST, "parallel.shard=node", "--ranks", "8", "--node-size", "4", "--json"]
    fast, slow = plan(*arguments), plan(*arguments, "--link", "0.01")
    assert fast["layout"]["shard"] == 4
    assert slow["tokens_per_s"] < fast["tokens_per_s"] / 2


def test_only_what_crosses_nodes_takes_the_network(plan):
    def sending(ranks, network):
        arguments = [*SMALLEST, "parallel.shard=optimizer", "--ranks", ranks, "--network", network, "--json"]
        return plan(*arguments)["step_seconds"]["sending"]

    assert sending("8", "1") == sending("8", "50") < sending("16", "50") < sending("16", "1")


def test_auto_keeps_the_weights_whole_if_they_fit(plan):
    overrides = ["model.pattern=-", "parallel.shard=auto", "kernels=torch", "compile.cuda_graphs=false"]
    planner = planner_for(*overrides, ranks=2, dtype=torch.float32)
    needed = sum(planner.memory(planner.config.train.micro_batch_size))
    for share, whole in ((1.01, True), (0.99, False)):
        config = with_changes(planner.config, {"train.memory_cap_gib": share * needed / USABLE_SHARE / GIB})
        with mock.patch.object(fitting, "SMALL_SHARE", 0):
            assert fitting.fitting_layout(config, planner.layout, torch.device("cpu")).whole == whole
    arguments = [*SMALLEST, "parallel.shard=auto", "--ranks", "2"]
    assert "2: whole weights" in plan(*arguments)
    assert "2: weights sharded by FSDP2" in plan(*arguments, "train.memory_cap_gib=0.1")


def test_a_plan_takes_the_architecture_of_init_from(plan, runs, tmp_path):
    summary = runs.train(tmp_path, "model.pattern=-", "train.steps=1")
    assert plan(f"init_from={tmp_path}", "--json")["parameters"] == summary["parameters"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpu", "voodoo2"], "h100"),
        (["--ranks", "0"], "--ranks must be greater than 0"),
        (["--link", "nan"], "--link must be greater than 0"),
        (["model.widht=3"], "Did you mean model.width"),
        (["--ranks", "4", "parallel.ep=3"], "parallel.ep=3 must divide the number of ranks"),
        (["kernels.m2rnn=triton"], "is not a backend of m2rnn"),
    ],
)
def test_mistakes_get_a_short_message(arguments, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["plan", "model=hydra_tiny", "model.pattern=R", *arguments])
    assert stop.value.code != 0
    assert message in capsys.readouterr().err


def test_the_backends_that_an_h100_takes_can_be_planned_by_name():
    """`train.micro_batch_size=auto` names them."""
    sizes = ["model.pattern=E", "model.width=1024", "model.moe.width=64"]
    sizes += ["model.streams.kind=dynamic", "model.streams.n=4"]
    cuda, triton = (
        planner_for(*sizes, f"kernels.mhc={name}", f"kernels.experts={name}") for name in ("cuda", "triton")
    )
    # Only `cuda` leaves writes pending, and so keeps the first layer's empty one.
    assert 0 < sum(cuda.memory(4)) - sum(triton.memory(4)) < 0.01 * sum(triton.memory(4))


def test_auto_trains_with_the_largest_micro_batch_that_fits(runs, tmp_path):
    overrides = ["model.pattern=-", "model.vocab_size=260", f"train.seq_len={SEQ_LEN}", "train.batch_size=12"]
    planner = planner_for(*overrides, "kernels=torch", "compile.cuda_graphs=false", dtype=torch.float32)
    room_for_five = (sum(planner.memory(5)) + 1000) / USABLE_SHARE / GIB
    overrides += ["train.steps=1", "train.micro_batch_size=auto"]
    runs.train(tmp_path / "fits", *overrides, f"train.memory_cap_gib={room_for_five}")
    assert RunFolder(tmp_path / "fits").read_config().train.micro_batch_size == 4
    with pytest.raises(UserError, match="one sequence needs"):
        runs.train(tmp_path / "none", *overrides, "train.memory_cap_gib=0.001")
