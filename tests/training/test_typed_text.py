"""Text on the command line reaches its setting as it was typed, and sizes have limits."""

import pytest

from hydralm.cli import main
from hydralm.common.settings import SettingError
from hydralm.config.overrides import check_overrides, load_config
from hydralm.config.quoting import quoted
from hydralm.experiments import sweep

TEXTS = ["1.10", "1.0", "1e3", "1_000", "+5", "007", "true", "inf", "~/corpus", "données", "日本語 text"]
TEXTS += ["*.{py,cu}", "notes(1).txt", "it's", "a=b", "#1", ",", ";", "a\\é\\"]


@pytest.mark.parametrize("text", TEXTS)
def test_a_text_setting_holds_what_was_typed(text):
    config = load_config([f"run_dir={text}", "data=hf", f"data.path={text}", f"data.revision={text}"])
    assert config.run_dir == config.data.path == config.data.revision == text


def test_so_does_text_inside_a_list_or_a_dictionary():
    blend = "[{path:~/données, revision: 1.10,weight:1.50},{path:'a,{path:1.10}',weight:1}]"
    first, second = load_config(["data=hf", f"data.blend={blend}"]).data.blend
    assert (first.path, first.revision, first.weight) == ("~/données", "1.10", 1.5)
    assert second.path == "a,{path:1.10}"


@pytest.mark.parametrize(
    "argument",
    [
        *("run_dir=null", "run_dir='1.10'", "run_dir=runs/${seed}", "run_dir=${oc.env:A,b}", r"run_dir=a\,b"),
        *("run_dir=7", "model.norm=rmsnorm,layernorm", "optim.lr=1.10", "optim=glob(*)", "~run_dir"),
    ],
)
def test_what_hydra_reads_rightly_is_left_alone(argument):
    """A sweep's folder is named after a hash of its arguments."""
    assert quoted(argument) == argument


@pytest.fixture
def swept(tmp_path, monkeypatch):
    specs = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["hydralm"])
    monkeypatch.setattr(
        sweep, "run_apart", lambda job, spec, _: specs.append(spec) or job.record_end("finished")
    )

    def configs(*arguments):
        main(["train", "-m", *arguments])
        return [spec.config for spec in specs]

    return configs


@pytest.mark.parametrize("values", ["1.10,1.1,é", "choice(1.10, 1.1, é)"])
def test_a_sweep_keeps_each_value_and_its_folder(swept, tmp_path, values):
    assert [config.model.name for config in swept("run_dir=1.10", f"model.name={values}")] == [
        "1.10",
        "1.1",
        "é",
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["1.10"]


def test_a_glob_sweeps_over_presets(swept):
    assert sorted(config.optim.name for config in swept("optim=glob(*)")) == ["adamw", "muon"]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("optim=glob(sgd*)", "is not a preset"),
        ("seed=glob(*)", "seed has none"),
        ("optim=interval(0,1)", "names no presets"),
    ],
)
def test_a_sweep_over_nothing_is_refused(argument, message):
    with pytest.raises(SettingError, match=message):
        check_overrides([argument], sweeping=True)


@pytest.mark.parametrize(
    "arguments",
    [
        "model.moe.experts=100000",
        "model.pattern=F +model.mixers.F={type:moe,experts:100000}",
        "train.batch_size=1e9",
        "train.seq_len=1e9",
        "train.batch_size=65536 train.seq_len=65536",
        "model.vocab_size=1e9",
        "model.pattern=- model.width=1048576",
        "model=hydra model.depth=1e12",
    ],
)
def test_a_size_that_would_fill_memory_is_refused_with_its_limit(arguments):
    with pytest.raises(SettingError, match=r"must be at most [\d,]+\.$"):
        load_config(arguments.split())
