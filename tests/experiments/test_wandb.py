"""A sweep's offline wandb runs, read back, and the dashboard that shows them."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import wandb

from hydralm.experiments.dashboard import SECTIONS
from hydralm.experiments.jobs import jobs_in
from tests.experiments.support import TINY_TASK, hydralm, read_wandb

METRICS = {metric for panels in SECTIONS.values() for metrics in panels.values() for metric in metrics}


def only(records, kind):
    return [getattr(record, kind) for record in records if record.HasField(kind)]


def test_each_job_has_its_own_run_with_its_status_and_the_dashboards_metrics(trained):
    text = Path("text.jsonl")
    text.write_text("".join(json.dumps({"text": f"{n} squared is {n * n}."}) + "\n" for n in range(99)))
    data = ["data=files", f"data.path={text}", "data.cache_dir=cache", "model.vocab_size=260"]
    often = ["logger.health_every=1", "checkpoint.every=1", "train.steps=3", "train.max_skipped_steps=1"]
    arms = ["model.pattern=E", "optim.lr=1e30,1e-3", "logger=wandb", "run_dir=my-sweep"]
    assert hydralm("train", "-m", *TINY_TASK, *data, *often, *arms) == 1

    finished, diverged = sorted(jobs_in(Path("my-sweep")), key=lambda job: not job.finished)
    good, bad = read_wandb(finished.path), read_wandb(diverged.path)
    assert [only(records, "exit")[0].exit_code for records in (good, bad)] == [0, 1]
    good_run, bad_run = only(good, "run")[0], only(bad, "run")[0]
    assert good_run.run_id != bad_run.run_id
    assert good_run.run_group == bad_run.run_group == "my-sweep"
    config = {item.key: json.loads(item.value_json) for item in good_run.config.update}
    assert config["resolved"]["kernels"] == finished.read_summary()["kernels"]
    assert "tokens" in {metric.step_metric for metric in only(good, "metric")}

    steps = [
        {".".join(i.nested_key) or i.key: json.loads(i.value_json) for i in h.item}
        for h in only(good, "history")
    ]
    assert [step["loss"] for step in steps] == [step["loss"] for step in finished.read_metrics()]
    assert METRICS - {key for step in steps for key in step} == {"mfu", "memory_mib"}  # which need a GPU


@pytest.fixture
def logged_out(monkeypatch, tmp_path):
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_ENTITY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("NETRC", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))


@pytest.fixture
def saved_views(logged_out, monkeypatch):
    """A mock of wandb's server on 127.0.0.1, and the views that it has been asked to save."""
    views = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            answer = {"data": {"viewer": {"id": "1", "entity": "ada", "username": "ada"}}}
            if "upsertView" in request["query"]:
                view = request["variables"]
                if view["entityName"] == "strangers":
                    answer = {"errors": [{"message": "permission denied"}]}
                else:
                    views.append(view)
                    answer = {"data": {"upsertView": {"view": {"id": "1", "name": view["name"]}}}}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    pytest.importorskip("wandb_workspaces")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        wandb.teardown()  # it reads the environment once
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        yield views
        wandb.teardown()
        server.shutdown()


def test_the_definition_prints_without_a_login_and_saving_asks_for_one(logged_out, capsys):
    assert hydralm("dashboard", "--print", "--project", "mine") == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["project"], printed["x_axis"], printed["sections"]) == ("mine", "tokens", SECTIONS)
    assert hydralm("dashboard") == 1
    assert "wandb login" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::DeprecationWarning:wandb_workspaces")
def test_the_workspace_is_saved_with_every_panel(saved_views, capsys):
    assert hydralm("dashboard", "--group", "my-sweep") == 0
    assert "/ada/hydralm?nw=" in capsys.readouterr().out
    (view,) = saved_views
    section = json.loads(view["spec"])["section"]
    panels = [panel["config"] for part in section["panelBankConfig"]["sections"] for panel in part["panels"]]
    assert {metric for panel in panels for metric in panel["metrics"]} == METRICS
    assert {panel["xAxis"] for panel in panels} == {"tokens"}
    assert "my-sweep" in json.dumps(section["runSets"])

    assert hydralm("dashboard", "--entity", "strangers") == 1
    assert "permission denied" in capsys.readouterr().err
