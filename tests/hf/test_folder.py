import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import tokenizers
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer

import hydralm
from hydralm.data.hub import is_hub_name
from hydralm.hf.tokenizer import convert_tokenizer
from tests.data.mock_hub import MockHub
from tests.support.docs import python_examples

TOKENS = torch.arange(8)[None]
ROOT = Path(__file__).parents[2]


def test_the_tokenizer_starts_a_text_as_training_did(run, folder, tokenizer):
    ours, text = hydralm.Tokenizer.load(run), " The cat , é 日本\n\n sleeps ."
    assert tokenizer.eos_token_id == tokenizer.pad_token_id == ours.eod
    assert tokenizer(text).input_ids == [ours.eod, *ours.encode(text)]
    assert tokenizer.decode(tokenizer(text).input_ids, skip_special_tokens=True) == text
    assert hydralm.load(folder)[1].encode(text + tokenizer.eos_token) == ours.encode(
        text + tokenizer.eos_token
    )


def test_a_vocabulary_without_an_end_token_gets_one(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1}, unk_token="?"))
    convert_tokenizer(hydralm.Tokenizer.from_spec(words.to_str(), [])).save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.eos_token_id == 2 and tokenizer("a").input_ids == [2, 1]


def test_the_card_has_the_runs_figures_and_no_path(run, folder):
    card, summary = ModelCard.load(folder / "README.md"), json.loads((run / "summary.json").read_text())
    assert card.data.library_name == "transformers" and card.data.pipeline_tag == "text-generation"
    for figure in (f"{summary['val_loss']:.4f}", f"{summary['parameters']:,}", f"{summary['tokens']:,}"):
        assert f"| {figure} |" in card.text
    assert not any(str(run.parent).encode() in file.read_bytes() for file in folder.iterdir())


def test_the_manuals_example_runs(folder, capsys):
    example = python_examples("ecosystem.md")[0].replace("exports/first", str(folder))
    exec(compile(example, "ecosystem.md", "exec"), {})
    assert "def main(" in capsys.readouterr().out


def test_the_commands_and_init_from_take_the_folder(runs, run, folder, command, tmp_path):
    sample = ("--prompt", "the cat", "--seed", 0, "--max-tokens", 5)
    assert command("generate", folder, *sample) == command("generate", run, *sample)
    runs.train(tmp_path, f"init_from={folder}", "train.steps=1")
    first, second = (json.loads((path / "summary.json").read_text()) for path in (run, tmp_path))
    assert second["initial_val_loss"] == pytest.approx(first["val_loss"], abs=1e-5)


def test_a_released_run_exports(command, tmp_path):
    run = ROOT / "tests/stored/v1/dynamic-run"
    command("export", run, tmp_path, "--format", "hf")
    logits = AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS).logits
    torch.testing.assert_close(logits, hydralm.load(run, "cpu")[0](TOKENS))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "Upgrade hydralm"),
        ({"model_type": "llama"}, "of the type llama"),
        ({"bos_token_id": None}, "is damaged"),
        (
            {"model": {"pattern": "X", "mixers": {"X": {"type": "x", "plugin": "this"}}}},
            "needs the plugin this",
        ),
    ],
)
def test_a_bad_config_is_refused_and_imports_nothing(folder, refusal, tmp_path, changes, message):
    file = shutil.copytree(folder, tmp_path / "copy") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    assert message in refusal("generate", file.parent) and "this" not in sys.modules


def test_damaged_weights_and_a_missing_extra_are_named(run, folder, refusal, tmp_path, monkeypatch):
    file = shutil.copytree(folder, tmp_path / "copy") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    assert "model.safetensors is damaged" in refusal("generate", file.parent)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "hydralm[hf]" in refusal("export", run, tmp_path / "out", "--format", "hf")


def test_a_mistyped_path_is_not_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    assert is_hub_name("someone/model-1.5")
    assert not any(map(is_hub_name, ["runs/frist", "model", "./a/b", "a/b/c", "../b", "~/b", Path("a/b")]))


def test_a_hub_name_loads_in_hydralm_and_with_remote_code(folder, model, tmp_path):
    shutil.copytree(folder, tmp_path / "hub/someone/model")
    (tmp_path / "hub/someone/llama").mkdir()
    (tmp_path / "hub/someone/llama/config.json").write_text('{"model_type": "llama"}')
    with MockHub(tmp_path / "hub") as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()}
        env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        client = [sys.executable, "-m", "tests.hf.hub_client", "someone/model", tmp_path]
        process = subprocess.run(client, env=env, cwd=ROOT, capture_output=True, text=True, timeout=300)
        hub.shutdown()

    assert process.returncode == 0, process.stderr
    results = json.loads(process.stdout.splitlines()[-1])
    for library in ("hydralm", "transformers"):
        torch.testing.assert_close(torch.tensor(results[library]), model(TOKENS).logits)
    torch.testing.assert_close(hydralm.load(tmp_path / "again", "cpu")[0](TOKENS), model(TOKENS).logits)
    assert results["end"] == model.config.eos_token_id and not results["imported"]
    assert "does not exist here, and the hub did not give it" in results["someone/typo"]
    assert "of the type llama" in results["someone/llama"]
    assert [file.name for file in (tmp_path / "saved").glob("*.py")] == ["modeling_hydralm.py"]
