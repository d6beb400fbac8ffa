"""`retry`, `skip` and `update` on real Slurm, with no process of ours left on the login host."""

import subprocess

import pytest

from submitter import InputError
from submitter.testing import TRACE, Bench, after, eventually, states

pytestmark = pytest.mark.cluster


@pytest.fixture
def bench(slurm, project):
    bench = Bench(slurm.site(), project.folder)
    yield bench
    bench.cancel_all()


def queued(run, columns):
    """The run's pending work, as squeue shows it."""
    listing = subprocess.check_output(["squeue", "-h", "-t", "PD", "-o", f"%j {columns}"], text=True)
    rows = (line.split() for line in listing.splitlines() if run.id in line)
    return {row[0].split(".")[1]: row[1:] for row in rows if row[0].split(".")[1] not in ("follow-up", "guard")}


def test_one_frame_is_retried_one_skipped_and_a_later_node_gets_more_memory(bench, project):
    frame = "frames/{{ item.frame }}.txt"
    stages = f"1002.1) exit 3;; 1003.*) sleep 600;; 100[45].*) {after('gate')};;"
    command = f"{TRACE}; echo half > {frame}; case {{{{ item.frame }}}}.$SUBMIT_ATTEMPT in {stages} esac"
    render = {"chunks": {"frames": "1001-1006"}, "command": f"{command}; echo whole > {frame}", "outputs": [frame]}
    movie = {"command": "grep . frames/* > {{ out }}/cut", "needs": ["render"], "publish": {"cut": "cut"}}
    project.pipeline(
        {"render": {**render, "resources": {"slots": 1}}, "movie": {**movie, "resources": {"memory": "100M"}}}
    )
    (project.folder / "frames").mkdir()
    project.run("--engine", bench.profile())
    bench.runs.append(run := project.latest())
    wanted = ["succeeded", "failed", "running", "running", "running", "succeeded"]
    bench.until(run, lambda status: status.nodes["render"].states == wanted)

    project.cli("retry", "render@1002")
    project.cli("skip", "render@1003")
    project.cli("update", "movie", "--memory", "400M")
    wanted[1:3] = "succeeded", "skipped"
    bench.until(run, lambda status: status.nodes["render"].states == wanted)
    assert queued(run, "%m") == {"movie": ["400M"]}
    bench.open()

    status = bench.finish(run)
    assert bench.lines("cut") == [f"frames/{number}.txt:whole" for number in (1001, 1002, 1004, 1005, 1006)]
    assert sorted(bench.lines()) == [f"render.{chunk}" for chunk in (0, 1, 1, 2, 3, 4, 5)]
    assert status.nodes["movie"].task(0).memory_mb == 400


def test_a_pack_s_running_task_is_not_disturbed_by_what_is_done_to_the_others(bench):
    command = f"{TRACE}; case $SUBMIT_CHUNK.$SUBMIT_ATTEMPT in 0.1) exit 1;; 1.*) {after('gate')};; esac"
    run = bench.submit({"a": {"chunks": 4, "pack": 4, "command": command, "resources": {"memory": "100M"}}})
    bench.until(run, lambda status: status.nodes["a"].states[:2] == ["failed", "running"])
    run.retry({"a": [0]})
    bench.until(run, lambda status: status.nodes["a"].states[0] == "succeeded")
    run.skip({"a": [2]})
    run.update("a", memory="200M")
    assert states(run.status())["a"][1:3] == ["running", "skipped"]
    bench.open()
    assert [task.memory_mb for task in bench.finish(run).nodes["a"].tasks] == [100, 100, None, 200]
    assert bench.lines() == ["a.0", "a.1", "a.0", "a.3"]


def test_a_hung_frame_does_not_hold_up_a_node_with_max_parallel(bench):
    stages = f"0.1) exit 1;; 1.*) {after('end')};; 2.*) {after('gate')};;"
    command = f"{TRACE}; case $SUBMIT_CHUNK.$SUBMIT_ATTEMPT in {stages} esac"
    run = bench.submit({"a": {"chunks": 5, "max_parallel": 2, "command": command, "resources": {"memory": "100M"}}})
    bench.until(run, lambda status: status.nodes["a"].states[:3] == ["failed", "running", "running"])
    run.update("a", memory="200M")
    run.retry({"a": [0]})
    bench.open()
    bench.until(run, lambda status: status.nodes["a"].states == ["succeeded", "running"] + ["succeeded"] * 3)
    bench.open("end")
    assert [task.memory_mb for task in bench.finish(run).nodes["a"].tasks] == [200, 100, 100, 200, 200]


def test_a_task_whose_job_was_cancelled_in_the_scheduler_can_be_retried(bench):
    run = bench.submit({"a": {"chunks": 2, "command": f"{TRACE}; {after('gate')}", "resources": {"slots": 1}}})
    eventually(lambda: len(bench.lines()) == 2)
    subprocess.run(["scancel", job := run.status().nodes["a"].attempts(0)[0].job], check=True)
    eventually(lambda: job not in subprocess.check_output(["squeue", "-h", "-r", "-o", "%i"], text=True).split())
    assert run.retry({"a": [0]}).tasks == {"a": [0]}
    bench.open()
    assert [task.attempts for task in bench.finish(run).nodes["a"].tasks] == [2, 1]


def test_an_update_that_could_not_run_leaves_the_jobs_in_the_queue(bench):
    run = bench.submit({"a": {"command": "true"}}, paused=True)
    before = queued(run, "%i")
    for values in ({"queue": "nowhere"}, {"memory": "99T"}, {"slots": 9999}):
        with pytest.raises(InputError):
            run.update("a", **values)
    assert queued(run, "%i") == before and before


def test_priority_orders_the_user_s_runs_in_every_folder(bench, project):
    def submit(name):
        nodes = {"a": {"command": "true"}, "b": {"command": "false", "priority": 2}}
        return bench.submit(nodes, paused=True, work=project.folder / name)

    usual, urgent = submit("usual"), submit("urgent")
    kept = queued(urgent, "%i %y")
    urgent.update(priority=10)
    assert queued(urgent, "%i %y") == kept
    assert queued(usual, "%y") == queued(submit("later"), "%y") == {"a": ["12"], "b": ["10"]}
    assert urgent.id in usual.history()[0]["text"]
    urgent.update("a", priority=5)
    urgent.update(priority=-1)
    eventually(lambda: queued(usual, "%y") == {"a": ["2"], "b": ["0"]})
    assert queued(urgent, "%y") == {"a": ["1"], "b": ["4"]}
