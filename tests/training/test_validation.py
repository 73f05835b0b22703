import json

import pytest

from hydralm.common.settings import SettingError
from hydralm.config.overrides import load_config
from hydralm.data import prepare
from hydralm.experiments.report.comparison import compare
from hydralm.experiments.report.runs import read_runs
from hydralm.experiments.report.tables import tables
from hydralm.runs.folder import RunFolder
from tests.inference.conftest import command  # noqa: F401
from tests.support.runs import write_corpus


@pytest.fixture(scope="module")
def blends(runs, tmp_path_factory):
    """Two runs on other blends, with other tokenizers, and one named set."""
    home = tmp_path_factory.mktemp("blends")
    a, b, book = (write_corpus(home / f"{n}.jsonl", seed, 60) for seed, n in enumerate(("a", "b", "book"), 1))
    for weight in (1, 3):
        blend = f"data.blend=[{{path:{a},weight:{weight}}},{{path:{b},weight:1}}]"
        settings = [
            "model.pattern=*-",
            f"model.vocab_size={270 + weight}",
            "data.path=null",
            "eval.tokens=64",
        ]
        runs.train(home / "runs" / str(weight), *settings, blend, f"+data.validation.book={book}")
    return home


def test_sources_and_named_sets_score_in_training_as_in_eval(blends, command):  # noqa: F811
    run = blends / "runs/3"
    logged, scores = RunFolder(run).read_metrics()[-1], json.loads(command("eval", run, "--json"))
    sets, summary = scores["sets"], json.loads((run / "summary.json").read_text())
    assert [sets[name]["tokens"] for name in ("source.a", "source.b")] == [48, 16]
    assert sets["book"]["documents"] == 60
    assert (summary["val_tokens"], summary["val_documents"]) == (scores["tokens"], scores["documents"])
    assert logged["val_loss"] == pytest.approx(
        0.75 * sets["source.a"]["loss"] + 0.25 * sets["source.b"]["loss"]
    )
    for name, each in sets.items():
        assert logged[f"val_loss/{name}"] == pytest.approx(each["loss"], rel=1e-5)
        assert summary[f"val_bits_per_byte/{name}"] == pytest.approx(each["bits_per_byte"], rel=1e-5)
    alone = json.loads(command("eval", run, "data=files", f"data.path={blends}/book.jsonl", "--json"))
    assert alone["loss"] == pytest.approx(sets["book"]["loss"])


def test_a_report_ranks_blends_on_a_named_set(blends):
    shown = {table.name: table.rows for table in tables(compare(read_runs(blends / "runs")))}
    measures = [row["measure"].removeprefix("bits per byte on ") for row in shown["validation_sets"]]
    assert measures == ["book", "book", "source.a", "source.a", "source.b", "source.b"]
    verdicts = {row["measure"]: row["verdict"] for row in shown["differences"]}
    assert "unequal data" in verdicts["bits per byte"] and "unequal" not in verdicts["bits per byte on book"]


def test_the_race_keeps_the_documents_of_the_release_and_other_runs_hold_out_more(runs):
    def held_out(*overrides):
        corpus = ["data=files", f"data.path={runs.home}/corpus.jsonl", f"data.cache_dir={runs.home}/cache"]
        config = load_config([*corpus, *overrides])
        return prepare(config.data, 270)._stores[0].validation_fraction, config.eval.sampling

    assert held_out("experiment=race") == (0.02, "whole")
    assert held_out() == (0.1, "spread")
    assert held_out("data.validation_fraction=0.03") == (0.03, "spread")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.validation.book=a.txt"], r"needs a plus: \+data.validation.book=a.txt"),
        (["+data.validation.book={path:a.txt,split:test}"], "data.validation.book.split=test has no effect"),
        (["+data.validation.my.book=a.txt"], "data.validation.my.book is not a setting"),
        (["data=recall", "+data.validation.book=a.txt"], "synthetic task"),
        (["eval.sampling=random"], "one of: whole, spread"),
        (["eval.limit=5"], "no effect without eval.tasks"),
    ],
)
def test_bad_settings_are_refused(overrides, message):
    with pytest.raises(SettingError, match=message):
        load_config(overrides)


def test_a_sets_path_is_kept_as_it_was_typed():
    assert load_config(["+data.validation.a=~/données/1.10"]).data.validation["a"].path == "~/données/1.10"
