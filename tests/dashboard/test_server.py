import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from submitter.dashboard.app import make_app
from submitter.store.readiness import TaskState
from submitter.testing import Bench, eventually
from submitter.views.state_styles import STATE_STYLES
from tests.clusters.cluster import free_ports
from tests.engines.conftest import wrap  # noqa: F401
from tests.helpers import REPOSITORY
from tests.views.conftest import MARKUP, program

from .conftest import Dashboard

TOKEN = "t" * 20
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture
def app(project):
    return make_app(str(project.folder / ".submit"), TOKEN)


def test_every_route_needs_the_token_and_actions_need_post(app, failed_run):
    for rule in app.url_map.iter_rules():
        method = "POST" if "POST" in rule.methods else "GET"
        path = rule.build({"run_id": failed_run, "action": "resume", "name": "live"}, append_unknown=False)[1]
        for query in ("", "?token=wrong", "?token=%FF"):
            assert app.test_client().open(path + query, method=method).status_code == 401, path
    assert app.test_client().get(f"/api/runs/{failed_run}/resume", headers=BEARER).status_code == 405


def test_host_origin_and_cookie(app, failed_run):
    client, cancel = app.test_client(), f"/api/runs/{failed_run}/cancel"
    assert client.get("/", headers={**BEARER, "Host": "rebound.example"}).status_code == 403
    assert client.get("/", headers={**BEARER, "Host": "localhost:4242"}).status_code == 200
    assert "HttpOnly" in client.get(f"/?token={TOKEN}").headers["Set-Cookie"]
    assert client.get("/api/runs").status_code == 200
    origins = [{}, {"Origin": "http://localhost:9"}, {"Origin": "null"}, {"Origin": "http://localhost"}]
    assert [client.post(cancel, headers=origin).status_code for origin in origins] == [403, 403, 403, 200]


def test_nothing_outside_the_work_folder_is_served(app, project, failed_run):
    secret = project.write("secret.svg", "hidden words")
    run, client = project.latest(), app.test_client()
    for path in (
        run.log_path(MARKUP),
        run.log_path(MARKUP, 1),
        project.folder / run.status().nodes[MARKUP].out / "plot.svg",
    ):
        path.unlink()
        path.symlink_to(secret)
    query = {"node": MARKUP, "name": MARKUP}
    assert client.get(f"/api/runs/{failed_run}/log", query_string=query, headers=BEARER).json["text"] == ""
    for path in ("", "/node", "/failures"):
        page = client.get(f"/runs/{failed_run}{path}", query_string=query, headers=BEARER).text
        assert "data:image" not in page and "hidden words" not in page
    for path in (
        "/assets/../../setup.cfg",
        "/runs/..",
        "/runs/1-aaaaaa",
        f"/api/runs/{failed_run}/log?node=first&role=../x",
    ):
        assert client.get(path, headers=BEARER).status_code == 404


def test_the_api(app, project, failed_run):
    def get(path, **query):
        return app.test_client().get(f"/api/runs{path}", query_string=query, headers=BEARER).json

    assert (get(""), get(f"/{failed_run}")) == (project.json("runs"), project.json("status"))
    assert [node["state"] for node in get("/1/nodes")["nodes"]] == ["succeeded", "failed", "blocked"]
    task = get("/1/task", node=MARKUP, chunk=1)
    assert ([attempt["reason"] for attempt in task["history"]], "retries are used" in task["explain"]) == (
        ["exit"] * 2,
        True,
    )
    assert get("/1/log", node=MARKUP, chunk=1, attempt=1, offset=1)["text"] == f"{MARKUP[1:]}\n"
    for order, first in (("", 0), ("attempts", 1), ("host", 0)):
        page = app.test_client().get("/runs/1/node", query_string={"name": MARKUP, "sort": order}, headers=BEARER).text
        assert page.index(f'id="task-{first}"') < page.index(f'id="task-{1 - first}"')
    assert "whole number" in get("/1/task", node=MARKUP, chunk="-1")["error"]


def test_the_style_sheet_colours_every_state(app):
    assert set(STATE_STYLES) == {*get_args(TaskState), "stalled", "cancelling"}
    style = app.test_client().get("/assets/style.css", headers=BEARER).text
    assert [state for state in STATE_STYLES if style.count(f".{state} {{ --state: #") != 2] == []


def test_labels_are_bounded(app, project):
    project.pipeline({f"n{index}": {"command": "true", "chunks": 0} for index in range(500)})
    project.run()
    families = text_string_to_metric_families(app.test_client().get("/metrics", headers=BEARER).text)
    assert len({sample.labels.get("node") for family in families for sample in family.samples} - {None}) == 51
    assert app.test_client().get("/runs/1", headers=BEARER).text.count('id="row-') == 500


@pytest.mark.slow
def test_prometheus_scrapes_a_run_and_answers_grafanas_queries(project, failed_run):
    dashboard, listen = Dashboard(project, "--token-file", "token"), f"127.0.0.1:{free_ports(1)}"
    metrics = requests.get(f"{dashboard.base}/metrics?token={dashboard.token}", timeout=60).content
    subprocess.run([program("promtool"), "check", "metrics"], input=metrics, check=True)
    job = {
        "job_name": "submit",
        "authorization": {"credentials_file": "token"},
        "static_configs": [{"targets": [dashboard.host]}],
    }
    project.write("prometheus.yml", {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]})
    argv = [
        program("prometheus"),
        "--config.file=prometheus.yml",
        f"--web.listen-address={listen}",
        "--storage.tsdb.path=data",
    ]
    project.started.append(subprocess.Popen(argv, cwd=project.folder, stderr=subprocess.DEVNULL))

    def answer(query):
        try:
            return requests.get(f"http://{listen}/api/v1/query", {"query": query}, timeout=60).json()["data"]["result"]
        except (requests.RequestException, KeyError):  # it is still starting
            return None

    values = {}
    for panel in json.loads((REPOSITORY / "examples/grafana/dashboard.json").read_text())["panels"]:
        query = panel["targets"][0]["expr"].replace("$pipeline", ".*")
        values[panel["title"]] = eventually(lambda query=query: answer(query), query)[0]["value"][1]
    assert (values["Progress of the latest run"], values["Failed tasks by reason"]) == ("0.6", "1")


@pytest.mark.cluster
def test_five_viewers_cause_one_scheduler_query(project, slurm, wrap):  # noqa: F811
    bench = Bench(slurm.site(), project.folder)
    run = bench.submit({"a": {"command": "true", "chunks": 1000}}, paused=True, engine=bench.profile(poll_s=600))
    assert any(name.startswith(f"pipeline.a.{run.id}") for name in slurm.queue("%j"))
    wrappers = wrap("squeue", "echo >> $here/queries")
    dashboard = Dashboard(project)

    def view(path):
        return requests.get(f"{dashboard.base}{path}?token={dashboard.token}", timeout=60).status_code

    with ThreadPoolExecutor(5) as viewers:
        assert set(viewers.map(view, ["/", "/runs/1", "/api/runs/1", "/metrics", "/api/runs"] * 5)) == {200}
    assert project.json("status")["state"] == "paused"
    assert (wrappers / "queries").read_text() == "\n"


def test_a_work_folder_that_is_created_again(app, project):
    project.pipeline({"a": {"command": "true"}})
    for _ in range(2):
        run = project.run()["run"]
        assert [found["run"] for found in app.test_client().get("/api/runs", headers=BEARER).json["runs"]] == [run]
        shutil.rmtree(project.folder / ".submit")


def test_a_hosts_run_is_neither_redone_nor_resumed_behind_a_later_one(app, project):
    graph = json.dumps({"project": "comp", "nodes": [{"name": "a", "uid": "1", "command": ["false"]}]})
    for _ in range(2):
        project.cli("host", input=graph)
        project.cli("wait", code=1)
    for action, cause in (("redo?node=a", "decides what is done"), ("resume", "since been submitted")):
        assert cause in app.test_client().post(f"/api/runs/1/{action}", headers=BEARER).json["error"]


def test_the_controls_in_the_api(app, project, failed_run):
    def post(action, code=200, **body):
        reply = app.test_client().post(f"/api/runs/1/{action}", json=body, headers=BEARER)
        assert reply.status_code == code, reply.json
        return reply.json

    for tasks in (None, {}, [], 3, "nope", {MARKUP: "9"}, {MARKUP: "0-99999999999"}, {MARKUP: []}, {MARKUP: [-1]}):
        post("skip", 409, tasks=tasks)
    assert "Did you mean 'dry_run'?" in post("resume", 409, dryrun=True)["error"]
    assert "needs a node" in post("update", 409, chunk=1, memory="1G")["error"]
    assert "none of these tasks is running" in post("skip", 409, state="running")["error"]
    assert "already ended" in post("pause", 409, dry_run=True)["error"]
    for arguments in ({"tasks": f"{MARKUP}@@x"}, {"node": MARKUP}, {"state": "failed"}, {"tasks": {MARKUP: [0, 1]}}):
        assert post("retry", dry_run=True, **arguments)["tasks"] == {MARKUP: "1"}
    redo = post("redo", dry_run=True, node=MARKUP, chunk=0)
    assert (redo["tasks"], "2 unrelated tasks" in redo["warnings"][0]) == ({MARKUP: "0-1", "last": "0-1"}, True)
    assert post("redo", dry_run=True, node="first")["warnings"] == []
    assert (project.latest().id, project.latest().history()) == (failed_run, [])

    # What was shown no longer holds once the pipeline file has been edited.
    shown = post("resume", dry_run=True)
    assert shown["tasks"] == {MARKUP: "1", "last": "1"}
    assert post("update", tasks="last", retries="2", slots=1, priority="3")["tasks"] == {"last": "1"}
    project.write("pipeline.json", "edited")
    assert "ignores the edits" in post("resume", 409, **shown["request"])["preview"]["warnings"][0]
    assert post("skip", **post("skip", state="failed", dry_run=True)["request"])["tasks"] == {MARKUP: "1"}
    assert project.latest().wait().state == "succeeded"
    history = app.test_client().get("/api/runs/1/history", headers=BEARER).json["history"]
    assert [entry["action"] for entry in history] == ["update", "skip"]
