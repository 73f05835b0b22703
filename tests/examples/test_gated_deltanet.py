"""A mixer from another package does all that a built-in one does, with no edit to hydralm."""

import contextlib
import functools
import importlib.metadata
import json
import shutil
import subprocess
import sys

import pytest
import torch

import hydralm
from hydralm.cli import main
from hydralm.common.torch_internals import compiled_graphs
from hydralm.model.regions import compile_model
from tests.examples.conftest import EXAMPLE
from tests.support.models import gradients, random_batch, tiny_model
from tests.support.numerics import assert_close
from tests.support.ranks import train_on_ranks
from tests.support.runs import PROCESSES, assert_same_run, column, saved_tensors

PLUGIN = "plugins=[gated_deltanet]"
MODEL = [PLUGIN, "+model.mixers.G={type:gated_deltanet,heads:2,key_dim:16,value_dim:16}"]
MODEL += ["model.pattern=G-G", "model.streams.kind=none"]
TRAINING = [*MODEL, "optim=muon", "optim.lr=0.02", "train.steps=12", "checkpoint.every=8"]
GREEDY = ["--prompt", "the cat", "--max-tokens", "8", "--temperature", "0", "device=cpu"]

pytestmark = pytest.mark.usefixtures("plugin")


@pytest.fixture(scope="module")
def run(runs, plugin, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gated_deltanet") / "run"
    runs.train(folder, *TRAINING)
    return folder


def test_it_trains_with_muon(run):
    losses, saved = column(run, "loss"), saved_tensors(run)
    assert sum(losses[-3:]) / 3 < losses[0] - 0.5
    (momentum,) = (name for name in saved if name.endswith("0.mixer.module.qkv_proj.weight.momentum"))
    assert saved[momentum].any()


def test_it_resumes_to_the_same_bits(run, runs, tmp_path):
    shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(max((tmp_path / "run" / "checkpoints").glob("step-*")))
    (tmp_path / "run" / "summary.json").unlink()
    runs.train(tmp_path / "run", *TRAINING)
    assert_same_run(tmp_path / "run", run)


def test_two_ranks_train_the_same_model(run, runs, tmp_path):
    train_on_ranks(2, runs, [(tmp_path, *TRAINING)])
    assert column(tmp_path, "loss") == pytest.approx(column(run, "loss"), rel=1e-4)


def test_its_layers_share_one_compiled_graph_in_bf16():
    overrides = [*MODEL, "model.pattern=GGG", "model.init.output_scale=1", "model.init.head_std=0.02"]
    eager, compiled = (tiny_model(*overrides, dtype=torch.bfloat16) for _ in range(2))
    torch.compiler.reset()
    compile_model(compiled, "regional", backend="aot_eager")
    before = compiled_graphs()
    for seed in range(2):  # other documents
        batch = random_batch(seq_len=70, seed=seed)
        got, expected = (
            torch.cat([g.flatten() for g in gradients(m, batch).values()]) for m in (compiled, eager)
        )
        assert_close(got, expected, 1e-3)
    assert compiled_graphs() - before == 3  # the embedding, the layers and the head


def test_it_generates_the_same_text_from_its_export(run, tmp_path, capsys):
    main(["export", str(run), str(tmp_path / "export"), PLUGIN])
    texts = []
    for folder in (run, tmp_path / "export"):
        capsys.readouterr()
        main(["generate", str(folder), PLUGIN, *GREEDY])
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] and len(texts[0].strip()) > len("the cat")

    model, _ = hydralm.load(tmp_path / "export", "cpu")
    tokens, state = torch.randint(model.config.vocab_size, (2, 9)), model.new_state(2, 9)
    steps = [model(chunk, state=state) for chunk in tokens.split([6, 1, 1, 1], dim=1)]
    assert_close(torch.cat(steps, dim=1), model(tokens), 1e-5)


@pytest.mark.parametrize("backend", ["torch", "fla"])
def test_it_is_planned(backend, plugin, monkeypatch, capsys):
    monkeypatch.setattr(plugin.op, "obstacle", lambda *_: "")  # a plan runs no kernel
    main(
        ["plan", "model=hydra_tiny", *MODEL, f"+kernels.gated_delta_rule={backend}", "compile=none", "--json"]
    )
    plan = json.loads(capsys.readouterr().out)
    region, mixer = plan["regions"]["gated_deltanet_G"], tiny_model(*MODEL).mixers[0]
    assert plan["kernels"]["gated_delta_rule"] == backend
    assert region["parameters"] == 2 * (
        sum(p.numel() for p in mixer.parameters()) + 64
    )  # and its norm's gain
    assert region["traced_flops_per_token"] > 6 * region["parameters"] and region["activations"] > 0


def test_it_passes_check(monkeypatch, capsys):
    monkeypatch.setattr("hydralm.checking.compare.milliseconds", lambda *_, **__: 1.0)
    monkeypatch.setattr("hydralm.kernels.backend._interpreting", lambda: False)
    main(
        [
            "check",
            "model=hydra_tiny",
            *MODEL,
            "train.seq_len=150",
            "train.batch_size=2",
            "device=cpu",
            "--json",
        ]
    )
    results = json.loads(capsys.readouterr().out)["results"]
    tests = {
        f"gated_deltanet_G {name}" for name in ("causality", "isolation", "decoding", "gradients", "layer")
    }
    assert {"gated_delta_rule", *tests} <= {each["case"] for each in results if each["status"] == "ok"}


def generate_into(log, run, path):
    sys.path += path
    with log.open("w") as file, contextlib.redirect_stdout(file), contextlib.redirect_stderr(file):
        main(["generate", str(run), *GREEDY])


def generate_in_a_new_process(run, log, *path):
    child = PROCESSES.Process(target=functools.partial(generate_into, log, run, [*map(str, path)]))
    child.start()
    child.join(120)
    return child.exitcode, log.read_text()


def test_a_run_names_the_plugin_that_it_lacks_and_does_not_import_it(run, tmp_path):
    if list(importlib.metadata.entry_points(group="hydralm.mixers", name="gated_deltanet")):
        pytest.skip("the example is installed")
    status, text = generate_in_a_new_process(run, tmp_path / "log")
    assert status == 1 and "needs the plugin gated_deltanet" in text and "Traceback" not in text


def test_once_installed_it_is_found_by_its_entry_point(run, tmp_path):
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    build = f"from setuptools.build_meta import build_wheel; build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    status, text = generate_in_a_new_process(run, tmp_path / "log", *tmp_path.glob("*.whl"))
    assert status == 0 and "the cat" in text
