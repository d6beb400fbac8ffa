"""Whether a job lives, and where its retry goes: hung and bad hosts, parked jobs, and listings that lack jobs."""

import os
import signal
from contextlib import contextmanager, suppress
from subprocess import CalledProcessError

import pytest

from submitter import SchedulerError
from submitter.testing import TRACE, Bench, after, eventually
from tests.clusters.slurm import Slurm
from tests.engines.site_faults import FAILS_ONCE, running_task
from tests.helpers import processes_in

pytestmark = pytest.mark.cluster


@contextmanager
def hung(slurm, host):
    """Stop a host's slurmd, so that its jobs live on unseen, and mark the host down."""
    rows = map(str.split, (slurm.folder / "pids").read_text().splitlines())
    pid = next(int(row[0]) for row in rows if row[-1] == f"slurmd-{host}")
    os.kill(pid, signal.SIGSTOP)
    try:
        slurm.run("scontrol", "update", f"node={host}", "state=down", "reason=hung")
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize("again", ["requeued", "retried"])
def test_a_task_on_a_hung_host_stops_before_its_copy_starts(project, monkeypatch, again):
    first = f"echo $$ > pid; {after('gate')}; echo old > result"
    second = "[ ! -e /proc/$(< pid) ]; echo new > result"
    node = {"command": f"if [ -e pid ]; then {second}; else {first}; fi", "outputs": "result", "retries": 1}
    node |= {"resources": {"slots": 1}, "options": {"directives": ["--no-requeue"] * (again == "retried")}}
    with Slurm() as slurm:
        bench = Bench(slurm.use(monkeypatch).site(), project.folder)
        run = bench.submit({"a": node})
        task = running_task(bench, run)
        eventually(lambda: bench.lines("pid"))
        with hung(slurm, task.host):
            if again == "requeued":
                eventually(lambda: f"{task.job} PENDING" in slurm.queue("%i %T"))
                slurm.run("scontrol", "update", f"job={task.job}", "starttime=now")
            assert bench.finish(run).nodes["a"].task(0).attempts == 1 + (again == "retried")
            bench.open()
            eventually(lambda: not processes_in(project.folder), "the old runner to end")
        assert bench.lines("result") == ["new"]


def test_status_says_when_only_the_follow_up_is_cancelled(on_slurm, slurm):
    run = on_slurm.submit(
        {"a": {"command": f"{after('gate')}; [ $SUBMIT_ATTEMPT = 2 ]", "retries": 1, "cpu": "none", "ram": "none"}}
    )
    running_task(on_slurm, run)
    assert run.status(fresh=True).notes == []
    slurm.run("scancel", *(line.split()[0] for line in slurm.queue() if ".a." not in line))
    status = run.status(fresh=True)
    assert (status.state, "follow-up job is gone" in status.notes[0]) == ("running", True)
    run.resume()
    assert run.status(fresh=True).notes == []
    on_slurm.open()
    on_slurm.finish(run)


@pytest.mark.parametrize("state", ["SPECIAL_EXIT", "RESV_DEL_HOLD"])
def test_a_job_that_slurm_sets_aside_is_parked_with_the_reason(on_slurm, slurm, state):
    node = {"command": after("gate"), "resources": {"slots": 1}}
    if state == "SPECIAL_EXIT":
        run = on_slurm.submit({"a": node})
        slurm.run("scontrol", "requeuehold", "State=SpecialExit", running_task(on_slurm, run).job)
    else:
        slurm.run(
            "scontrol", "create", "reservation=gone", "starttime=now+1hour", "duration=9", "nodes=ws01", "users=root"
        )
        run = on_slurm.submit({"a": {**node, "options": {"reservation": "gone"}, "needs": "b"}, "b": node})
        slurm.run("scontrol", "update", "reservation=gone", "starttime=now", "endtime=now+1")
    [note] = eventually(lambda: run.status(fresh=True).notes)
    assert note.startswith(f"The job for a is set aside: Slurm says {state}")
    on_slurm.open()
    task = run.wait().nodes["a"].task(0)
    assert (task.state, task.reason, state in task.detail) == ("failed", "parked", True)


def test_a_host_of_another_cluster_decides_nothing(on_slurm, slurm, monkeypatch):
    run = on_slurm.submit({"a": {"command": f"{TRACE}; {after('gate')}", "retries": 3}})
    running_task(on_slurm, run)
    with Slurm(EXTRA_CONF="ClusterName=other") as other, monkeypatch.context() as elsewhere:
        other.use(elsewhere)
        there = type(run).open(on_slurm.folder)
        assert there.status(fresh=True).state == "running"
        for action in (there.resume, there.cancel):
            with pytest.raises(SchedulerError, match="this host belongs to the cluster other"):
                action()
        assert other.queue() == []
    on_slurm.open()
    on_slurm.finish(run)
    assert on_slurm.lines() == ["a.0"]


def test_a_listing_that_lacks_our_jobs_is_noticed_by_follow_ups_and_the_doctor(on_slurm, slurm, project, wrap):
    wrappers = wrap("squeue", "[ -e $here/mended ] || exit 0")
    run = on_slurm.submit({**FAILS_ONCE, "long": {"command": f"{TRACE}; {after('gate')}", "retries": 1}})
    assert eventually(lambda: [note for note in run.status().notes if "lacks the job that asked" in note])
    (wrappers / "mended").touch()
    on_slurm.open()
    assert (run.wait().state, sorted(on_slurm.lines())) == ("succeeded", ["a.0", "a.0", "long.0"])
    (wrappers / "mended").unlink()
    checks = project.json("doctor", "--engine", on_slurm.profile(), code=1)["checks"]
    assert [check["check"] for check in checks if check["result"] == "failed"] == ["visibility"]


def hosts_of(status, node):
    return [[attempt.host for attempt in status.nodes[node].attempts(c)] for c in range(status.nodes[node].total)]


def test_a_bad_host_is_avoided_by_retries_follow_ups_and_later_work(on_slurm, slurm, project):
    work = {"command": "[ $SUBMIT_HOST != ws01 ]", "chunks": 6, "cpu": "none", "ram": "none"}
    # `waiting` is in the queue before anything is known, and has no retry.
    nodes = {"a": {**work, "retries": 3}, "dependent": {**work, "needs": "a"}, "waiting": {**work, "needs": "gate"}}
    nodes["gate"] = {"command": after("gate"), "resources": {"exclude_hosts": "ws01"}}
    run = on_slurm.submit(nodes, paused=True)
    slurm.run("scontrol", "update", f"job={run.status().nodes['a'].task(0).job.partition('_')[0]}", "ReqNodeList=ws01")
    run.resume()
    on_slurm.until(run, lambda status: status.bad_hosts, "a bad host")
    eventually(lambda: {line.split()[-1] for line in slurm.queue("%j %x") if ".waiting." in line} == {"ws01"})
    on_slurm.open()
    status = on_slurm.finish(run)
    assert [[host == "ws01" for host in hosts] for hosts in hosts_of(status, "a")] == [[True, False]] * 6
    note = "The run avoids the host ws01: 6 tasks failed there and then succeeded elsewhere."
    assert (note in project.cli("status").stdout, project.json("status")["bad_hosts"]) == (True, ["ws01"])
    last_follow_up = max(
        (line for line in slurm.history(run, "%A %j %x") if ".follow-up." in line), key=lambda x: int(x.split()[0])
    )
    assert last_follow_up.endswith(" ws01")


def test_a_task_that_fails_everywhere_tries_other_hosts_and_blames_none(on_slurm):
    status = on_slurm.finish(on_slurm.submit({"a": {"command": "false", "chunks": 4, "retries": 2}}), "failed")
    assert ([len(set(hosts)) for hosts in hosts_of(status, "a")], status.notes) == ([3] * 4, [])


@pytest.mark.parametrize("only_host_by", ["feature", "directive", "constraint directive", "drain"])
def test_a_retry_goes_back_when_no_other_host_fits(on_slurm, slurm, only_host_by):
    limit = {
        "feature": {"resources": {"features": "cuda16G"}},
        "directive": {"options": {"directives": ["-w gpu02"]}},
        "constraint directive": {"options": {"directives": ["--constraint=cuda16G"]}},
        "drain": {"gpu": "normal"},
    }
    slurm.run("scontrol", "update", "node=gpu01", "state=drain", "reason=test")
    try:
        status = on_slurm.finish(on_slurm.submit({"a": {**FAILS_ONCE["a"], **limit[only_host_by]}}))
    finally:
        with suppress(CalledProcessError):
            slurm.run("scontrol", "update", "node=gpu01", "state=resume")
    assert hosts_of(status, "a") == [["gpu02", "gpu02"]]


def test_a_retry_keeps_off_the_users_excluded_hosts_too(on_slurm):
    profile = on_slurm.profile(directives=["--exclude=gpu[01-02],rs01"])
    status = on_slurm.finish(on_slurm.submit(FAILS_ONCE, engine=profile))
    assert sorted(hosts_of(status, "a")[0]) == ["rr01", "ws01"]
