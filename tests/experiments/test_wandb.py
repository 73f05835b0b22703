"""wandb's settings, a sweep's offline runs, and the dashboard that shows them."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import wandb
from click.testing import CliRunner
from wandb.cli.cli import cli
from wandb.sdk.lib.wbauth import write_netrc_auth

from hydralm.config.schema import LoggerConfig, RunConfig
from hydralm.experiments.dashboard import SECTIONS, definition
from hydralm.experiments.jobs import jobs_in
from hydralm.training.tracking import Tracker, logged_in
from tests.experiments.support import TINY_TASK, hydralm, read_wandb

KEY = "0" * 40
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
    """A new user's home and working folder."""
    wandb.teardown()  # it reads its settings once
    for name in list(os.environ):
        if name.startswith(("WANDB_", "NETRC", "XDG_")) or "proxy" in name.lower():
            monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    yield
    wandb.teardown()


def wandb_command(*arguments):
    result = CliRunner().invoke(cli, arguments)
    assert result.exit_code == 0, result.output
    wandb.teardown()  # so that only the files remember it, as after a process of its own


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self.path)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(self.answer(json.loads(body)) if "graphql" in self.path else {}).encode())

    def answer(self, request):
        query, sent = request["query"], request.get("variables")
        if "upsertView" in query:
            if sent["entityName"] == "strangers":
                return {"errors": [{"message": "permission denied"}]}
            self.server.views.append(sent)
            return {"data": {"upsertView": {"view": {"id": "1", "name": sent["name"]}}}}
        if "upsertBucket" in query:
            self.server.runs.append(sent)
            project = {"name": sent.get("project"), "entity": {"name": sent.get("entity") or "ada"}}
            return {
                "data": {"upsertBucket": {"bucket": {"id": "1", "name": sent["name"], "project": project}}}
            }
        if "createRunFiles" in query:
            return {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}}
        return {"data": {"viewer": {"id": "1", "entity": "ada", "username": "ada"}}}

    def log_message(self, *_):
        pass


@pytest.fixture
def server(logged_out):
    """A mock of a self-hosted server on 127.0.0.1, after `wandb login --host`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests, server.runs, server.views = [], [], []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        wandb_command("login", "--host", server.url, KEY)
        server.requests.clear()
        yield server
        wandb.teardown()
        server.shutdown()


def tracked(**logger):
    """Log one step of a run, and return where it went."""
    Path("run").mkdir(exist_ok=True)
    tracker = Tracker()
    tracker.start(RunConfig(logger=LoggerConfig(**logger)), Path("run"), "abc", {})
    tracker.log({"tokens": 1, "loss": 2.0})
    tracker.finish({"status": "finished"})
    return tracker.whereabouts


def test_a_login_to_wandbs_default_host_is_found(logged_out):
    assert not logged_in()
    write_netrc_auth(host=wandb.Settings().base_url, api_key=KEY)  # as `wandb login` does, with no request
    assert logged_in()


def test_after_a_login_a_run_goes_online(server):
    assert logged_in() and not server.requests
    assert tracked() == f"{server.url}/ada/hydralm/runs/abc"
    assert server.runs[0]["displayName"] == "run"
    assert any(path.endswith("file_stream") for path in server.requests)


def test_after_wandb_offline_nothing_is_uploaded(server):
    wandb_command("offline")
    assert tracked() == "offline; to upload: wandb sync run/wandb/offline-run-*"
    assert len(only(read_wandb(Path("run")), "history")) == 1
    assert not server.requests


def test_after_wandb_disabled_nothing_is_written(server, capsys):
    wandb_command("disabled")
    assert tracked() is None
    assert not server.requests and not list(Path("run").iterdir())
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(("logger", "project"), [({}, "theirs"), ({"project": "typed"}, "typed")])
def test_wandbs_variables_beat_our_defaults_but_not_our_settings(logged_out, monkeypatch, logger, project):
    for name, value in {"PROJECT": "theirs", "ENTITY": "team", "NAME": "named", "MODE": "offline"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    assert "wandb login" in tracked(**logger)
    run = only(read_wandb(Path("run")), "run")[0]
    assert (run.project, run.entity, run.display_name) == (project, "team", "named")
    dashboard = definition("view", logger.get("project"), None, None)
    assert (dashboard["project"], dashboard["entity"]) == (project, "team")


def test_the_definition_prints_without_a_login_and_saving_asks_for_one(logged_out, capsys):
    assert hydralm("dashboard", "--print", "--project", "mine") == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["project"], printed["x_axis"], printed["sections"]) == ("mine", "tokens", SECTIONS)
    assert hydralm("dashboard") == 1
    assert "wandb login" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::DeprecationWarning:wandb_workspaces")
def test_the_workspace_is_saved_with_every_panel(server, capsys):
    pytest.importorskip("wandb_workspaces")
    assert hydralm("dashboard", "--group", "my-sweep") == 0
    assert f"{server.url}/ada/hydralm?nw=" in capsys.readouterr().out
    (view,) = server.views
    section = json.loads(view["spec"])["section"]
    panels = [panel["config"] for part in section["panelBankConfig"]["sections"] for panel in part["panels"]]
    assert {metric for panel in panels for metric in panel["metrics"]} == METRICS
    assert {panel["xAxis"] for panel in panels} == {"tokens"}
    assert "my-sweep" in json.dumps(section["runSets"])

    assert hydralm("dashboard", "--entity", "strangers") == 1
    assert "permission denied" in capsys.readouterr().err
