import json
import os
import random
import signal
import subprocess
import sys
import time

import pytest

from submitter import InputError, processes
from submitter.testing import TRACE, after, eventually
from tests.helpers import processes_in, task_states

STUBBORN = "setsid sleep 600 & trap '' TERM INT; echo $PPID >> trace; " + after("gate")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_cancels_and_leaves_no_process(project, number):
    project.pipeline(
        {"a": {"command": STUBBORN, "chunks": 2}, "b": {"command": "true", "needs": "a"}}, **{"finally": "cat > report"}
    )
    submit = project.start("pipeline.json", "--slots", "2", "--json")
    eventually(lambda: len(project.lines()) == 2)
    os.killpg(submit.pid, number)
    status = json.loads(submit.communicate()[0])
    assert (submit.returncode, status["state"], processes_in(project.folder)) == (130, "cancelled", [])
    assert task_states(status) == {"a": ["cancelled"] * 2, "b": ["cancelled"]}
    assert json.loads(project.lines("report")[0])["state"] == "cancelled"


def test_a_detached_run_outlives_submit(project):
    project.pipeline({"a": {"command": after("gate")}})
    assert project.run("--detach")["state"] in ("queued", "running")
    assert project.json("wait", "--timeout", 0, code=124)["state"] in ("queued", "running")
    project.write("gate", "")
    assert project.json("wait")["state"] == "succeeded"


def test_a_paused_run_has_no_process_until_it_is_resumed(project):
    project.pipeline({"a": {"command": TRACE}})
    assert (project.run("--paused")["state"], processes_in(project.folder)) == ("paused", [])
    assert (project.json("resume")["state"], project.lines()) == ("succeeded", ["a.0"])


def test_a_task_that_outlived_all_its_keepers_is_ended_before_it_runs_again(project):
    command = (
        "if [ $SUBMIT_ATTEMPT = 1 ]; then echo $$ $PPID > pids; exec sleep 600; fi; ! grep -qs sleep /proc/$OLD/cmdline"
    )
    project.pipeline({"a": {"command": command}})
    project.run("--detach")
    task, worker = map(int, eventually(lambda: project.lines("pids"))[0].split())
    keepers = [worker, project.latest()._state.driver["process"]["pid"]]
    processes.send(keepers, signal.SIGSTOP)
    processes.send(keepers, signal.SIGKILL)
    eventually(lambda: project.latest().status().state == "stalled")
    assert project.json("wait", code=1)["state"] == "stalled"
    project.cli("resume", env={**os.environ, "OLD": str(task)})
    assert processes.identify(task)["birth"] is None


def can_be_resumed(project):
    """False if the kill came while the run's folders were being made. Such a run has to be submitted again."""
    number = project.latest().id.partition("-")[0]
    return not (project.folder / f".submit/runs/{number}/unprepared").exists()


def test_a_submission_killed_while_making_its_folders_is_submitted_again(project):
    project.pipeline({"a": {"command": TRACE}})
    project.run()
    project.pipeline({"a": {"command": TRACE}, "b": {"command": TRACE}})
    dying = (
        "import os, submitter.store.creation as creation; from submitter import Pipeline\n"
        "creation.keep_records = lambda *_: os._exit(9)\n"
        "Pipeline.load('pipeline.json').submit()"
    )
    assert subprocess.run([sys.executable, "-c", dying], cwd=project.folder).returncode == 9
    assert not can_be_resumed(project)
    assert "its submission was cut short" in project.cli("resume", code=2).stderr
    assert project.run()["state"] == "succeeded"
    assert project.lines() == ["a.0", "b.0"]


@pytest.mark.slow
def test_fifty_kills_lose_and_redo_no_recorded_result(project):
    rng = random.Random(7)
    command = (
        f"exec 9> lock.$SUBMIT_NODE.$SUBMIT_CHUNK; flock -n 9 || echo twice >> trace; {TRACE}; sleep 0.0$((RANDOM % 3))"
    )
    project.pipeline(
        {
            "a": {"command": command, "chunks": 500},
            "b": {"command": command, "needs_each": "a"},
            "c": {"command": f"{TRACE}; {after('gate')}", "needs": "b"},
        }
    )
    recorded = {}
    for round_number in range(50):
        resume = recorded and rng.random() < 0.6 and can_be_resumed(project)
        victim = project.start(*(["resume"] if resume else ["pipeline.json", "--slots", "2"]))
        executed = len(project.lines())
        # Half of the kills land anywhere in start-up, the others while tasks run.
        if round_number % 2:
            eventually(lambda: len(project.lines()) > executed or victim.poll() is not None)  # noqa: B023
        time.sleep(rng.uniform(0, 0.1 if round_number % 2 else 0.9))
        assert victim.poll() is None, victim.communicate()
        driver = [int(line.split()[0]) for line in processes_in(project.folder) if "submitter.local.loop" in line]
        processes.send([victim.pid, *driver * rng.randrange(2)], signal.SIGKILL)
        victim.communicate()
        eventually(lambda: not processes_in(project.folder), "every process to end", timeout_s=30)
        try:
            status = project.latest().status()
        except InputError:
            continue
        done = {
            f"{t.node}.{t.chunk}": t.ended for n in status.nodes.values() for t in n.tasks if t.state == "succeeded"
        }
        assert recorded.items() <= done.items()
        assert not set(project.lines()[executed:]) & recorded.keys()
        recorded = done
    project.write("gate", "")
    executed = len(project.lines())
    assert project.json("resume" if can_be_resumed(project) else "pipeline.json")["state"] == "succeeded"
    assert not set(project.lines()[executed:]) & recorded.keys()
    assert "twice" not in project.lines()
    assert len(set(project.lines())) == 1001


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512k", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_gives_a_clear_error_and_the_run_resumes(project, small_disk):
    fill = f"[ $SUBMIT_CHUNK != 5 -o -e gate ] || cat /dev/zero > {small_disk}/filler 2> /dev/null || true"
    project.pipeline({"a": {"command": f"{TRACE}; {fill}", "chunks": 200}})
    error = project.cli("pipeline.json", "--work", small_disk, "--slots", 1, code=1).stderr
    assert "No space left on device" in error
    assert "Make room" in error
    assert processes_in(project.folder) == []
    before = project.json("status", "--work", small_disk)
    assert "No space left on device" in project.cli("resume", "--work", small_disk, code=1).stderr
    (small_disk / "filler").unlink()
    project.write("gate", "")
    assert project.json("resume", "--work", small_disk)["state"] == "succeeded"
    finished = [f"a.{chunk}" for chunk, state in enumerate(task_states(before)["a"]) if state == "succeeded"]
    assert (before["state"], len(finished) > 5) == ("stalled", True)
    assert all(project.lines().count(task) == 1 for task in finished)


def test_finally_leaves_no_process_and_a_second_interrupt_ends_it(project):
    command = "setsid sleep 600 & echo finally >> trace; wait"
    project.pipeline({"a": {"command": f"{TRACE}; sleep 600"}}, **{"finally": command})
    submit = project.start("pipeline.json")
    for lines in (1, 2):
        eventually(lambda: len(project.lines()) == lines)  # noqa: B023
        submit.send_signal(signal.SIGINT)
    assert submit.wait() == 130
    eventually(lambda: not processes_in(project.folder))
    assert project.json("status")["state"] == "cancelled"
