import json
import sys

import pytest
import torch
import yaml
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import hydralm.hf
from hydralm.cli import main
from hydralm.common.errors import UserError
from hydralm.evaluation import likelihood
from hydralm.evaluation.adapter import HarnessLM
from hydralm.evaluation.likelihood import Request, likelihoods
from hydralm.experiments.report.comparison import compare
from hydralm.experiments.report.runs import read_runs
from hydralm.experiments.report.tables import tables
from hydralm.runs.folder import RunFolder
from tests.hf.support import exported
from tests.support.runs import assert_same_run

# The run's training length is 16, which the third item exceeds.
ITEMS = [
    {"text": "the cat sees a", "choices": ["dog", "small old bird", "hill"], "gold": 0},
    {"text": "near the river ", "choices": ["runs", "sleeps"], "gold": 1},
    {"text": "a red bird hears the old dog and then " * 3 + "the", "choices": ["cat", "é 日"], "gold": 0},
    {"text": "hill", "choices": ["and then", "a"], "gold": 1},
]
ANSWER = "{{choices[gold]}}"
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "gold"},
    "predict": {"output_type": "loglikelihood", "doc_to_target": f" {ANSWER}"},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": ANSWER,
        "generation_kwargs": {"until": ["ee", "n "], "max_gen_toks": 6, "do_sample": False},
    },
}


@pytest.fixture
def tasks(tmp_path):
    items = tmp_path / "items.jsonl"
    items.write_text("".join(json.dumps(item) + "\n" for item in ITEMS))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(items)}}}
    shared |= {"test_split": "test", "doc_to_text": "text"}
    broken = {"broken": TASKS["roll"] | {"dataset_kwargs": {"data_files": str(tmp_path / "gone.jsonl")}}}
    for name, settings in (TASKS | broken).items():
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | shared | settings))
    return tmp_path


def leaves(nested):
    return (
        [leaf for part in nested for leaf in leaves(part)] if isinstance(nested, list | tuple) else [nested]
    )


def test_each_item_scores_as_in_the_harnesss_transformers_backend(run, tasks, command):
    backend = HFLM(str(exported(run)), device="cpu", batch_size=3)
    manager = TaskManager(include_path=tasks, include_defaults=False)
    expected = simple_evaluate(backend, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0)

    options = ("--include-path", tasks, "--samples", tasks / "samples.jsonl", "--json", "device=cpu")
    scores = json.loads(command("eval", run, "--tasks", ",".join(TASKS), *options))["tasks"]
    samples = [json.loads(line) for line in (tasks / "samples.jsonl").read_text().splitlines()]
    for task in TASKS:
        ours = leaves([sample["resps"] for sample in samples if sample["task"] == task])
        assert ours == pytest.approx(leaves([s["resps"] for s in expected["samples"][task]]), abs=1e-3)
        assert len(ours) >= len(ITEMS) and any(ours)
    assert {score["task"] for score in scores} == set(TASKS)
    for score in scores:
        value = expected["results"][score["task"]][f"{score['metric']},none"]
        assert score["value"] == pytest.approx(value, rel=1e-3) and score["items"] == len(ITEMS)


def test_packing_changes_no_score(loaded, monkeypatch):
    monkeypatch.setattr(likelihood, "ROW_MULTIPLE", 8)
    monkeypatch.setattr(likelihood, "LOGITS_AT_ONCE", 5)
    monkeypatch.setitem(likelihood.TOKENS_AT_ONCE, "cpu", 32)
    model, _ = loaded
    requests = [
        Request(*(torch.randint(256, (n,)).tolist() for n in (size, 1 + size % 3))) for size in range(1, 12)
    ]
    likeliest = model(torch.tensor([[5, 6]]))[0, -1].argmax().item()
    requests += [Request([5, 6], [likeliest]), Request([5, 6], [7]), Request([5], [6, likeliest])]
    results = likelihoods(model, requests)
    for (context, continuation), result in zip(requests, results, strict=True):
        logits = model(torch.tensor([context + continuation]))[0, len(context) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(continuation)), continuation].sum().item()
        assert result == (pytest.approx(expected, abs=1e-4), logits.argmax(-1).tolist() == continuation)
    assert results[-3].is_greedy


def test_generation_stops_samples_and_refuses_what_it_lacks(loaded):
    lm = HarnessLM(*loaded, max_length=16)

    def write(**options):
        return lm.generate_until(
            [Instance("generate_until", {}, ("the cat", {"max_gen_toks": 6} | options), 0)] * 4
        )

    whole = write()[0]
    assert write(until=whole[3:6])[0] == whole[: whole.index(whole[3:6])]
    assert len(set(write(do_sample=True, temperature=5.0))) > 1
    for options, message in (({"num_beams": 2}, "num_beams=2"), ({"max_gen_toks": 16}, "Raise --max-length")):
        with pytest.raises(hydralm.UserError, match=message):
            write(**options)


def test_the_table_and_the_warning_about_cut_contexts(run, tasks, capsys):
    main(["eval", str(run), "--tasks=choose", f"--include-path={tasks}", "--limit=3"])
    printed = capsys.readouterr()
    header, first, *_ = (line.split() for line in printed.out.splitlines())
    assert header == ["task", "metric", "value", "stderr", "items", "shots"]
    assert first[:2] + first[4:] == ["choose", "acc", "3", "0"]
    assert "2 requests lost the start of their context to fit 16 tokens" in printed.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--tasks broken --include-path {}", "The task broken cannot be loaded"),
        ("--tasks choose --include-path {}/nowhere", "is not a folder"),
        ("--tasks choose --samples {}/nowhere/x.jsonl", "Cannot write"),
        ("--tasks choose data=stdlib", "data=stdlib has no effect"),
        ("--tasks choose,", "has an empty entry"),
        ("--tasks choose --limit 0", "not a whole number of 1 or more"),
        ("--limit 3", "--limit has no effect without --tasks"),
    ],
)
def test_mistakes_are_named(run, tasks, refusal, arguments, message):
    assert message in refusal("eval", run, *arguments.format(tasks).split())


def test_an_unknown_task_and_a_missing_extra_are_named(run, tasks, refusal, monkeypatch):
    def without_the_slow_defaults(include_path, **_):
        return TaskManager(include_path=include_path, include_defaults=False)

    monkeypatch.setattr("hydralm.evaluation.harness.TaskManager", without_the_slow_defaults)
    assert "Did you mean choose?" in refusal("eval", run, "--tasks", "chose", "--include-path", tasks)
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "hydralm[eval]" in refusal("eval", run, "--tasks", "choose")


def test_tasks_in_training_score_as_eval_does_and_change_nothing_else(runs, tasks, tmp_path, command):
    model, run = ["model.pattern=*E", "train.steps=4"], tmp_path / "runs/scored"
    runs.train(tmp_path / "plain", *model)
    runs.train(run, *model, "eval.tasks=[predict,write]", f"eval.include_path={tasks}", "eval.tasks_every=3")
    assert_same_run(run, tmp_path / "plain")
    scored = [line for line in RunFolder(run).read_metrics() if "tasks/predict/perplexity" in line]
    assert [line["step"] for line in scored] == [3, 4]
    laps = sum(scored[-1][f"time/{lap}"] for lap in ("data", "passes", "optimizer", "logging"))
    assert scored[-1]["step_time"] == pytest.approx(laps) and scored[-1]["time/tasks"] > 0
    for score in json.loads(
        command("eval", run, "--tasks", "predict,write", "--include-path", tasks, "--json")
    )["tasks"]:
        assert scored[-1][f"tasks/{score['task']}/{score['metric']}"] == pytest.approx(score["value"])
    (table,) = (table for table in tables(compare(read_runs(run.parent))) if table.name == "benchmarks")
    assert {f"tasks/{row['measure']}": row["mean"].value for row in table.rows}.items() < scored[-1].items()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["eval.tasks=[broken]"], "broken cannot be loaded"),
        (["eval.tasks=[write]", "eval.max_length=4"], "Raise eval.max_length"),
    ],
)
def test_a_task_that_cannot_run_stops_training_before_its_first_step(
    runs, tasks, tmp_path, overrides, message
):
    with pytest.raises(UserError, match=message):
        runs.train(tmp_path / "run", "model.pattern=-", f"eval.include_path={tasks}", *overrides)
    assert RunFolder(tmp_path / "run").read_metrics() == []


def test_tasks_in_training_need_the_extra(runs, tmp_path, monkeypatch):
    monkeypatch.setattr("hydralm.common.extras.find_spec", lambda _: None)
    with pytest.raises(UserError, match=r"eval.tasks needs lm_eval.*hydralm\[eval\]"):
        runs.train(tmp_path / "run", "eval.tasks=[arc_easy]")
    assert not (tmp_path / "run").exists()
