"""What users stored with each release. These tests may grow, but the stored files never change."""

import json
import os
import shutil
import subprocess

import pytest

from submitter import Pipeline, Run
from submitter.api.pipeline import frozen_plan
from submitter.store.creation import draft_run, write_run
from tests.stored.runs.storing import HERE, unpack


@pytest.fixture(params=sorted(HERE.glob("format-*")), ids=lambda folder: folder.name)
def stored(request, tmp_path):
    return unpack(request.param, tmp_path / "project")


def holds(now, then):
    """Later versions may add keys."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def test_runs_show_what_they_showed_then(stored):
    statuses = json.loads((stored.folder / "statuses.json").read_text())
    assert [status["state"] for status in statuses] == ["succeeded", "failed", "succeeded"]
    for status in statuses:
        assert holds(Run.open(status["run"], work=stored.folder / ".submit").status().to_json(), status)
    assert stored.cli("logs", 2, "shot", 0).stdout == "it's 1.10 a b\n"
    assert "frame@0002 failed" in stored.cli("explain", 2).stdout
    assert [node["tasks"] for node in stored.json("report", 3)["nodes"]] == [3, 1]


def test_a_failed_run_resumes(stored):
    stored.write("mended", "")
    assert stored.json("resume", 2)["counts"] == {"succeeded": 8}
    assert (stored.lines(), stored.lines("ended")) == (["frame"], ["succeeded"])
    assert Run.open(stored.folder / "pipeline.yaml").role_logs("team")["worker.1"].read_text() == "1\n"


def test_results_are_reused(stored):
    stored.write("mended", "")
    nodes = stored.json("pipeline.yaml")["nodes"]
    rerun = [(name, task["chunk"]) for name, node in nodes.items() for task in node["tasks"] if not task["reused"]]
    assert rerun == [("frame", 1), ("team", 0)]
    texts = sorted(path.read_text() for path in (stored.folder / ".submit/latest/shot").glob("*/text"))
    assert texts == ["it's 1.10 a b\n", "it's 1.10 c\n"]
    assert all(task["reused"] for node in stored.json("farm.json")["nodes"].values() for task in node["tasks"])


def test_the_profile_means_the_same(stored):
    first = Pipeline.load(stored.folder / "farm.json").plan(engine=stored.folder / "profile.yaml")["nodes"][0]
    expected = {"slots": [1, 1], "gpus": [1, 1], "memory_mb": 200, "features": ["cuda16G"], "exclude_hosts": ["rs*"]}
    assert holds(first, expected)


def test_jobs_that_were_queued_before_an_upgrade_run_after_it(stored):
    run = stored.folder / ".submit/runs/4"
    scripts = {path.read_text().split("--job-name=")[1].split(".")[1]: path for path in run.glob("jobs/*.sh")}
    for node, element in (("a", 0), ("a", 1), ("b", 0)):
        job = json.loads(scripts[node].with_suffix(".id").read_text())
        facts = {"SLURM_ARRAY_JOB_ID": job, "SLURM_ARRAY_TASK_ID": str(element), "SLURMD_NODENAME": "gpu02"}
        subprocess.run(["bash", scripts[node]], env=os.environ | facts, check=True)
    assert [path.read_text() for path in sorted(run.glob("logs/*/*"))] == [*["second\n"] * 3, "after\n"]


def test_results_gain_a_record_when_they_are_first_checked(stored):
    stored.write("mended", "")
    stored.cli("pipeline.yaml", "--to=shot")
    os.utime(stored.folder / "shots.txt")
    first, _ = sorted(stored.folder.glob(".submit/latest/shot/*/text"))
    assert [stored.json("why", first)[key] for key in ("node", "item", "intact")] == ["shot", "a b", True]
    first.unlink()
    stored.cli("pipeline.yaml", "--to=shot")
    assert (stored.lines(), first.read_text()) == (["shot"], "it's 1.10 a b\n")


def test_a_run_that_has_waited_for_its_turn_leaves_results_without_a_record_trusted(tmp_path):
    stored = unpack(HERE / "format-1", tmp_path / "project")
    stored.write("mended", "")
    plan = frozen_plan(Pipeline.load(stored.folder / "pipeline.yaml"))
    turns = {node.key: ["2"] for node in plan.nodes}
    write_run(draft_run(plan, str(stored.folder / ".submit"), "", {}, turns=turns))
    assert stored.json("resume")["state"] == "succeeded"
    stored.cli("pipeline.yaml", "--to=shot")
    assert stored.lines() == ["frame"]


def test_a_result_without_a_record_is_not_trusted_once_a_lost_run_has_written_there(tmp_path):
    stored = unpack(HERE / "format-1", tmp_path / "project")
    stored.cli("pipeline.yaml", "--to=list", "--force")
    (stored.folder / ".submit/latest/list/shots").write_text("half")
    shutil.rmtree(stored.folder / ".submit/runs/5")
    stored.cli("pipeline.yaml", "--to=list")
    assert stored.lines() == ["list", "list"]


@pytest.mark.parametrize("pipeline", sorted(HERE.glob("format-*/files.yaml")), ids=lambda path: path.parent.name)
def test_records_of_outputs_and_of_published_and_temporary_files_still_hold(pipeline, tmp_path):
    stored = unpack(pipeline.parent, tmp_path / "project")
    frame, movie = stored.folder / "made/frames/2.txt", stored.folder / "made/movie.txt"
    assert [stored.json("why", frame)[key] for key in ("node", "item", "intact")] == ["render", "2", True]
    frame.unlink()
    stored.cli("files.yaml")
    assert (stored.take_trace(), frame.read_text()) == ([], "16 2\n")
    stored.cli("files.yaml", "--set=samples=64")
    assert (stored.take_trace(), movie.read_text()) == (["cache", "cache", "movie", "render", "render"], "64 1\n64 2\n")


def test_every_node_has_the_key_that_it_had_then(stored):
    def keys(run):
        plan = json.loads((stored.folder / ".submit/runs" / str(run).partition("-")[0] / "plan.json").read_text())
        return {node["name"]: node["key"] for node in plan["nodes"]}

    stored.write("mended", "")
    assert keys(stored.json("pipeline.yaml")["run"]) == keys(2)
