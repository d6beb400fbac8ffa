import json
import os
import pty
import subprocess

import pytest

from submitter import InputError, Pipeline, Run, RunFailed
from submitter.testing import after, eventually
from tests.helpers import STUDIO, SUBMIT

FAILING = {
    "[bold]a": {"command": "echo out $SUBMIT_CHUNK $SUBMIT_ATTEMPT; [ $SUBMIT_CHUNK = 0 ]", "chunks": 2, "retries": 1},
    "b": {"command": "true", "needs_each": "[bold]a"},
}


def test_plan_lists_nodes_in_order_and_writes_nothing(project):
    project.pipeline(
        {
            "depth": {"command": "d", "needs_each": ["features"], "gpu": "intensive", "chunks": 3},
            "features": {"command": "f", "chunks": {"size": 100, "block": 40}},
            "later": {"command": "l", "chunks": {"from": "{{ nodes.depth.out }}/list"}},
        }
    )
    features, depth, later = project.json("plan", "pipeline.json", "--engine", STUDIO)["nodes"]
    expected = {"name": "depth", "needs": [], "needs_each": ["features"], "tasks": 3, "slots": [1, 2], "gpus": [1, 1]}
    expected |= {"memory_mb": None, "features": ["cuda16G"], "exclude_hosts": ["rr*", "rs*"]}
    assert depth.items() >= expected.items()
    assert (features["tasks"], later["tasks"], later["needs"]) == (3, None, ["depth"])
    assert "cuda16G, not rr*, not rs*" in project.cli("plan", "pipeline.json", "--engine", STUDIO).stdout
    assert (
        "--dependency=aftercorr:JOB"
        in project.cli("pipeline.json", "--engine", STUDIO, "--dry-run", env={"PATH": ""}).stdout
    )
    assert "-c f bash" in project.cli("--dry-run", "pipeline.json").stdout
    assert os.listdir(project.folder) == ["pipeline.json"]


def test_a_failure_shows_the_task_its_reason_and_its_log(project):
    project.pipeline(FAILING)
    done = project.cli("pipeline.json", code=1)
    assert "[bold]a  failed" in done.stdout
    assert "failed after 2 attempts (exit): it exited with code 1\n  | out 1 2" in done.stderr
    assert project.cli("logs").stdout == "out 1 2\n"
    assert project.cli("logs", "pipeline.json", "[bold]a", 1, "--attempt", 1).stdout == "out 1 1\n"
    assert project.cli("logs", "[bold]a").stdout == "==> [bold]a[0] <==\nout 0 1\n==> [bold]a[1] <==\nout 1 2\n"
    assert project.cli("explain", "b:1").stdout == "b[1] is blocked: [bold]a[1] failed.\n"
    assert "Did you mean '[bold]a'?" in project.cli("logs", "bolda", code=2).stderr
    assert "no chunk 2" in project.cli("explain", "b", 2, code=2).stderr
    project.cli("wait", code=1)


def test_an_escape_sequence_is_shown_and_not_obeyed(project):
    retitle = "\x1b]0;title\x07"
    project.pipeline({"a": {"command": "echo {{ chunk.item }}", "chunks": [retitle], "outputs": "{{ chunk.item }}"}})
    said = [
        project.cli("pipeline.json", code=1).stderr,
        project.cli("explain").stdout,
        project.cli("plan", f"{retitle}.json", code=2).stderr,
    ]
    assert [("?]0;title?" in text, "\x1b" in text) for text in said] == [(True, False)] * 3


def test_status_json_has_the_documented_keys(project):
    project.pipeline({"a": {"command": "true"}})
    status = project.run("--label", "shot {projectName}")
    assert (status["label"], status["engine"], status["state"]) == ("shot pipeline", "local", "succeeded")
    task = status["nodes"]["a"]["tasks"][0]
    expected = {"chunk": 0, "state": "succeeded", "reused": False, "attempts": 1, "exit_code": 0, "reason": None}
    assert task.items() >= expected.items()
    assert {"job", "host", "slots", "started", "ended"} <= task.keys()
    assert (
        project.json("status")
        == project.json("status", status["run"])
        == project.json("wait", "pipeline.json")
        == status
    )
    elsewhere = subprocess.check_output([SUBMIT, "status", status["run"], "--json"], cwd="/")
    assert json.loads(elsewhere) == status


def test_each_pipeline_has_its_own_latest_run(project):
    assert "no run" in project.cli("status", code=2).stderr
    assert "Did you mean 'status'?" in project.cli("statsu", code=2).stderr
    for name in ("one.json", "two.json", "one.json"):
        project.cli(project.write(name, {"nodes": {"a": {"command": "true"}}}))
    assert [run["label"] for run in project.json("runs")["runs"]] == ["one", "two", "one"]
    assert project.json("status", "two.json")["run"] in project.cli("runs", "two.json").stdout
    assert project.json("status", "two.json")["run"].startswith("2-")


def test_explain_says_what_a_task_waits_for(project):
    project.pipeline(
        {
            "a": {"command": after("gate"), "chunks": 2, "max_parallel": 1, "cpu": "none", "ram": "none"},
            "big": {"command": "true", "cpu": "intensive"},
            "b": {"command": "true", "chunks": {"from": "{{ nodes.a.out }}/absent"}},
        }
    )
    project.run("--detach", "--slots", 2)
    text = eventually(lambda: "is running" in (text := project.cli("explain").stdout) and text)
    assert "a[1] waits for its turn: max_parallel lets 1 run at once." in text
    assert "big[0] is ready, and waits for room: 2 slots" in text
    assert "b waits for a (0 of 2 done)." in text
    project.write("gate", "")
    assert "absent: no such file" in project.cli("wait", code=1).stderr


def test_finally_runs_after_failure_and_its_own_failure_is_told(project):
    project.pipeline({"a": {"command": "false"}}, **{"finally": "cat > report; exit 4"})
    assert "'finally' command exited with 4" in project.cli("pipeline.json", code=1).stderr
    assert json.loads(project.lines("report")[0])["nodes"]["a"]["state"] == "failed"


def test_a_terminal_gets_a_live_table(project):
    project.pipeline({"watched": {"command": after("gate")}})
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(
        [SUBMIT, "pipeline.json"], cwd=project.folder, stdout=theirs, stderr=theirs, env=env
    ) as process:
        screen = b""
        while b"1 running" not in screen:
            screen += os.read(ours, 4096)
        project.write("gate", "")
    assert (process.returncode, b"watched" in screen) == (0, True)


def test_following_logs_and_watching_status(project):
    project.pipeline(
        {"a": {"command": f"echo try $SUBMIT_ATTEMPT; {after('gate')}; [ $SUBMIT_ATTEMPT = 2 ]", "retries": 1}}
    )
    project.run("--detach")
    logs, watch = project.start("logs", "-f", "a", "0"), project.start("status", "--watch")
    assert logs.stdout.readline() == "try 1\n"
    assert any("1 running" in line for line in watch.stderr)
    project.write("gate", "")
    assert (logs.stdout.read(), logs.wait()) == ("try 2\n", 0)
    assert ("succeeded" in watch.stdout.read(), watch.wait()) == (True, 0)


def test_the_python_api_builds_submits_and_watches(project):
    pipeline = Pipeline("demo", folder=project.folder, params={"word": "hi"})
    first = pipeline.add("first", "echo {{ params.word }} > {{ out }}/word")
    pipeline.add("second", ["cat", "{{ nodes.first.out }}/word"], chunks=2, needs=[first])
    with pytest.raises(InputError, match="twice"):
        pipeline.add("first", "true")
    with pytest.raises(TypeError, match="forse"):
        pipeline.submit(forse=True)
    seen = []
    run = pipeline.submit(params={"word": "ho"})
    assert run.wait(progress=seen.append).check().counts == {"succeeded": 3}
    assert (seen[-1].state, Run.open(project.folder).log("second", 1)) == ("succeeded", "ho\n")
    pipeline.add("third", "exit 3")
    with pytest.raises(RunFailed, match=r"third\[0\] \(exit\)"):
        pipeline.run().check()
