"""The command line answers before it imports PyTorch, and its help, completion and presets agree."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hydralm import cli
from hydralm.commands.manual import settings_by_section
from hydralm.config.overrides import flatten
from hydralm.config.presets import preset_names
from hydralm.config.schema import RunConfig

ROOT = Path(__file__).parents[1]
HELP = [["--help"], *([command, "--help"] for command in cli.COMMANDS), ["train", "seed=1", "-h"]]
REFUSALS = {
    "train trian.steps=1": "Did you mean train.steps?",
    "train model=hydra_smal": "is not a preset",
    "train train.steps=many": "should be a valid integer",
    "train model.mamba.rank=3 model.pattern=M": "model.mamba.rank=3 must be one of",
    "train model.pattern=W +model.mixers.W={type:attention,window:0}": "model.mixers.W.window=0",
    "train kernels.muon=cuda": "is not a backend of muon",
    "train data.path=x": "has no effect with data=stdlib",
    "train init_from=somewhere optim.lr=-1": "optim.lr=-1",
    "train -m seed=0,1 model.norm=a,b": "No arm of the sweep can run",
    "prepare data=files": "needs data.path",
    "plan model.streams.n=9": "must be from 1 to 8",
    "plan experiment=streams optim.beta1=2": "optim.beta1=2",
    "plan -m seed=range(3,3)": "The sweep has no jobs",
    "check model.moe.top_k=99": "must be at most",
    "eval run eval.tokens=0": "eval.tokens=0",
    "eval run --limit 3": "has no effect without --tasks",
    "generate run --temperature -1": "temperature=-1",
    "chat run device=tpu": "device=tpu",
    "export run out seed=1": "seed has no effect",
}
# Reports each command's exit status, its output, and which slow modules are loaded by then.
PROBE = """
import contextlib, io, json, sys
from hydralm.cli import main
answers = []
for arguments in json.loads(sys.argv[1]):
    status, text = 0, io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        try:
            main(arguments)
        except SystemExit as exit:
            status = exit.code
    slow = {"torch", "numpy", "wandb", "pydantic"} & set(sys.modules)
    answers.append([status, text.getvalue(), sorted(slow)])
print(json.dumps(answers))
"""


def test_help_and_refusals_come_without_pytorch(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    commands = json.dumps([*HELP, *map(str.split, REFUSALS)])
    answers = json.loads(subprocess.check_output([sys.executable, "-c", PROBE, commands], cwd=tmp_path))
    for command, (status, text, slow) in zip(HELP, answers, strict=False):
        assert (status, text[:14], slow) == (0, "usage: hydralm", []), command
    for (command, cause), (status, text, slow) in zip(REFUSALS.items(), answers[len(HELP) :], strict=True):
        assert status == 1 and cause in text and set(slow) <= {"pydantic"}, (command, text, slow)
    assert list(tmp_path.iterdir()) == []


def test_a_run_says_that_it_starts_before_it_composes_its_config(monkeypatch, capsys):
    monkeypatch.setattr("hydra.main", lambda *_, **__: sys.exit())
    monkeypatch.setattr(sys, "argv", ["hydralm"])
    with pytest.raises(SystemExit):
        cli.main(["train"])
    assert capsys.readouterr().err.startswith("Starting hydralm")


def test_the_help_describes_every_setting_and_no_other():
    described = set()
    for _, rows in settings_by_section():
        for first, *others in (keys.split(", ") for keys in rows):
            section = first.rpartition(".")[0]
            described |= {first, *(section + key if key.startswith(".") else key for key in others)}
    settings = {re.sub(r"(?<=^optim\.roles\.)\w+", "ROLE", key) for key in flatten(RunConfig())}
    assert described - set(preset_names()) == settings | {"model.mixers", "data.validation"}


def test_the_help_is_plain_text_with_the_presets(capsys):
    cli.main(["train", "--help"])
    text = capsys.readouterr().out
    assert re.search(r"\n  optim= +adamw, muon\n", text)
    assert re.search(r"\n  model\.norm +rmsnorm or layernorm\n", text)
    assert "](" not in text and "`" not in text


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """A folder of presets, whose name Hydra's grammar would refuse unquoted."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["hydralm"])
    for group, text in {
        "model": "name: mine\nwidth: 0",
        "data": "kind: files",
        "kernels": "loss: own",
    }.items():
        Path("mes,modèles", group).mkdir(parents=True)
        Path("mes,modèles", group, "mine.yaml").write_text(text)
    return "mes,modèles"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train model=mine", "model.width=0"),
        ("train model=mien", "mine"),
        ("plan model=mine", "model.width=0"),
        ("plan -m model=glob(mi*) seed=0,1", "model.width=0"),
        ("check model=mine", "model.width=0"),
        ("prepare data=mine", "needs data.path"),
        ("eval run data=mine", "needs data.path"),
        ("export run out --quantise data=mine", "needs data.path"),
        ("generate run kernels=mine", "kernels.loss=own"),
        ("chat run kernels=mine", "kernels.loss=own"),
    ],
)
def test_every_command_reads_the_users_presets(mine, capsys, command, cause):
    with pytest.raises(SystemExit):
        cli.main([*command.split(), "--config-dir", mine])
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("command", ["train", "plan"])
def test_a_missing_config_dir_is_refused(mine, capsys, command):
    with pytest.raises(SystemExit):
        cli.main([command, "-cd", "nowhere"])
    assert capsys.readouterr().err == "error: --config-dir nowhere is not a folder.\n"


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("hydralm p", "prepare plan"),
        ("hydralm train model.streams.k", "model.streams.kind="),
        ("hydralm plan --gpu h100 -m seed=0,1 optim=m", "optim=muon"),
        ("hydralm check -cd mes,modèles model=m", "model=mine"),
        ("hydralm plan --g", ""),
        ("hydralm generate ", ""),
    ],
)
def test_tab_completion(mine, monkeypatch, capsys, line, offered):
    monkeypatch.setenv("COMP_LINE", line)
    cli.main(["-sc", "query=bash"])
    assert capsys.readouterr().out.strip() == offered


@pytest.mark.parametrize(("program", "completed"), [("/bin/hydralm", "hydralm"), ("train.py", "python")])
def test_completion_is_installed_for_the_program_that_was_run(monkeypatch, capsys, program, completed):
    monkeypatch.setattr(sys, "argv", [program])
    cli.main(["train", "-sc", "install=bash"])
    script = capsys.readouterr().out + f"complete -p {completed}"
    assert "-F hydra_bash_completion" in subprocess.check_output(["bash", "-c", script], text=True)
