"""The runs of many work folders, in `submit runs` and in the dashboard."""

import json
import os
import shutil
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from submitter import InputError, Pipeline
from submitter.api.listing import Search, WorkFolders, find_runs
from submitter.dashboard import routes
from submitter.dashboard.app import make_app

from .test_server import BEARER, TOKEN


@pytest.fixture
def runs(project):
    """By label, oldest first: two runs in the folder `a`, and between them one in `b`."""
    found = {}
    for label, folder, rate, code in (("First try", "a", 0.001, 0), ("dune", "b", 0.1, 1), ("Second try", "a", 1, 0)):
        nodes = {"fit": {"command": f"echo {{{{ params.rate }}}} {{{{ params.show }}}}; exit {code}"}}
        file = project.write(f"{folder}/p.json", {"params": {"rate": rate, "show": folder}, "nodes": nodes})
        found[label] = Pipeline.load(file).submit(label=label)
        found[label].wait()
    return found


def labels(answer):
    return [run["label"] for run in answer["runs"]]


def test_search(project, runs):
    def found(**typed):
        search = Search.parse({name: text.split() for name, text in typed.items()})
        return [run["label"] for run in find_runs(WorkFolders([], True), search, None, print)]

    def get(query):
        return client.get(f"/api/runs?{query}", headers=BEARER).json

    client, today = make_app(WorkFolders([], True), TOKEN).test_client(), time.strftime("%Y-%m-%d")
    header = project.folder / "a/.submit/runs/1/run.json"
    header.write_text(
        json.dumps(json.loads(header.read_text()) | {"created": time.mktime((2020, 5, 17, 23, *[0] * 4, -1))})
    )
    assert found() == found(label="p") == found(param="rate") == ["Second try", "dune", "First try"]
    assert found(label="TRY") == found(param="show=a") == found(state="succeeded") == ["Second try", "First try"]
    assert found(label=runs["dune"].id) == found(state="failed,paused") == ["dune"]
    assert found(param="rate=1e-3") == found(until="2020-05-17") == found(until="9d") == ["First try"]
    assert found(since="2020-05-18", until=today) == found(since="2020-05-17T23:30") == ["Second try", "dune"]
    assert found(param="rate=true") == found(param="rate=1 show=b") == found(until="2020-05-16") == []
    for bad in ({"state": "done"}, {"since": "2020-13-01"}, {"until": "14:00:00"}, {"since": "1d", "until": "2d"}):
        with pytest.raises(InputError):
            found(**bad)
    assert (labels(get("label=try&limit=1")), labels(get("state=failed&param=show=b"))) == (["Second try"], ["dune"])
    assert "Did you mean 'failed'?" in get("state=faled")["error"]
    assert labels(project.json("runs", "--all", "--label", "try", "--param", "rate=1", "--since", "1h")) == [
        "Second try"
    ]


def test_folders_that_are_named_gone_or_unreadable(project, runs):
    (project.folder / "link").symlink_to("a")
    works = [word for name in ("a", "b", "link", "typo") for word in ("--work", f"{name}/.submit")]
    done = project.cli("runs", *works)
    assert [line.split("/")[-1] for line in done.stdout.splitlines()[1:]] == ["a", "b", "a"]
    assert "typo/.submit is no work folder" in done.stderr
    shutil.rmtree(project.folder / "b")
    assert project.cli("runs", "--all").stderr == ""
    project.write("b/.submit/runs", "not a folder")
    project.write("a/.submit/runs/1/run.json", "{")
    done = project.cli("runs", "--all", "--json")
    assert labels(json.loads(done.stdout)) == ["Second try"]
    assert "b/.submit cannot be read" in done.stderr and "run 1 in" in done.stderr
    client = make_app(WorkFolders([], True), TOKEN).test_client()
    assert labels(client.get("/api/runs", headers=BEARER).json) == ["Second try"]


@pytest.mark.skipif(os.getuid() != 0, reason="changing a file's owner needs root")
def test_a_colleagues_run_in_a_shared_folder_is_not_mine(project, runs):
    os.chown(project.folder / "a/.submit/runs/1/run.json", 65534, 65534)
    assert len(list(WorkFolders([], True).newest_first())) == 3
    os.unlink(f"{os.environ['XDG_STATE_HOME']}/dag-submitter/runs/{runs['First try'].id}")
    assert [header.label for _, header in WorkFolders([], True).newest_first()] == ["Second try", "dune"]


def test_numbers_and_ids_that_repeat(project, runs, monkeypatch):
    def get(path):
        return client.get(path, headers=BEARER)

    shutil.copytree(project.folder / "b", project.folder / "copy", symlinks=True)
    original, copy, dune = str(project.folder / "b/.submit"), str(project.folder / "copy/.submit"), runs["dune"].id
    client = make_app(WorkFolders([copy], True), TOKEN).test_client()
    refs = {run["work"]: run["ref"] for run in get("/api/runs?label=dune").json["runs"]}
    assert refs[original] == dune != refs[copy]
    assert {get(f"/api/runs/{ref}").json["work"]: ref for ref in refs.values()} == refs
    assert get("/api/runs/2").json["label"] == "Second try"
    assert refs[copy] in get("/api/runs/1").json["error"]
    for path in ("", "/node?name=fit", "/task?node=fit", "/failures", "/grid"):
        page = get(f"/runs/{refs[copy]}{path}").text
        assert page.count(f"/runs/{dune}") == page.count(f"/runs/{refs[copy]}") > 0, path
    assert "moved or copied" in client.post(f"/api/runs/{refs[copy]}/resume", headers=BEARER).json["error"]

    samples = [sample for family in text_string_to_metric_families(get("/metrics").text) for sample in family.samples]
    assert len({(sample.name, *sample.labels.values()) for sample in samples}) == len(samples)
    assert {sample.labels["work"] for sample in samples if sample.name == "submit_failed_tasks"} == {original, copy}

    monkeypatch.setattr(routes, "RUNS_PER_PAGE", 1)
    assert "state=succeeded&amp;page=2" in get("/?state=succeeded").text
    for query, last in (("page=4", 4), ("page=9", 4), ("state=succeeded&page=2", 2), ("state=succeeded&page=9", 2)):
        assert "First try" in (page := get(f"/?{query}").text) and f"Page {last}, the last" in page
