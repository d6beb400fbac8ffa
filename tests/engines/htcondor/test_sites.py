"""What is HTCondor's own, and what goes wrong at its sites."""

import os

import pytest

from submitter import SchedulerError
from submitter.testing import TRACE, Bench, after, eventually, states
from tests.clusters.condor import Condor, shared_folder
from tests.engines.site_faults import CHAIN, EACH_ONCE, FAILS_ONCE, SubmissionFaults

pytestmark = pytest.mark.cluster

GATED = {"a": {"command": f"{TRACE}; {after('gate')}"}, "b": {"command": TRACE, "needs": "a"}}


@pytest.fixture
def bench(condor, condor_folder):
    return Bench(condor.site(), condor_folder)


class TestHTCondorSite(SubmissionFaults):
    submit_program, is_work = "condor_submit_dag", "true"
    no_answer = "ERROR: Failed to connect to local queue manager"


def running_job(bench, condor):
    eventually(bench.lines, "the task to start")
    return eventually(lambda: condor.jobs('DagSubmitterRole == "work" && JobStatus == 2', "ClusterId"))[0]


def test_a_request_reaches_the_job_ad(bench, condor):
    resources = {"memory": "1G", "licenses": ["nuke:2"], "min_host_memory": "30G", "features": ["roomy|HasVM"]}
    node = {
        "command": 'cat "$_CONDOR_JOB_AD"',
        "resources": {**resources, "time": "90s"},
        "options": {"account": "film", "directives": ["+MaxRuntime = $(time_s)", 'requirements = Machine != "x"']},
    }
    profile = bench.profile(features={"roomy": "TARGET.TotalCpus > 8"}, directives=['+Project = "p q"'])
    run = bench.submit({"a": node, "urgent": {"command": "true", "priority": 3}}, engine=profile)
    assert bench.finish(run).nodes["a"].task(0).host == "rs01"
    wanted = ['ConcurrencyLimits = "nuke:2"', 'AcctGroup = "film"', "JobPrio = -3", "RequestMemory = 1024"]
    assert {*wanted, "MaxRuntime = 90", 'Project = "p q"'} - set(run.log("a").splitlines()) == set()


def test_a_folder_that_looks_like_macros(bench):
    bench.folder /= "$(cluster) $ENV(HOME) a\\b"
    bench.folder.mkdir()
    bench.finish(bench.submit(FAILS_ONCE))


def test_a_surrounding_job_does_not_leak(bench, monkeypatch):
    for name in ("TMPDIR", "_CONDOR_SCRATCH_DIR", "_CONDOR_AssignedGPUs", "CUDA_VISIBLE_DEVICES", "CONDOR_ID"):
        monkeypatch.setenv(name, "/leaked")
    run = bench.submit({"a": {"command": 'test -w "$TMPDIR"; env'}})
    bench.finish(run)
    assert [line for line in run.log("a").splitlines() if "/leaked" in line or "DAGMAN" in line] == []


def test_noisy_replies(bench, wrap):
    for program in ("condor_submit_dag", "condor_submit", "condor_q", "condor_status"):
        wrap(program, 'printf "7\\t8 jobs submitted to cluster 99.\\n"; real "$@" || exit; echo 2031; exit')
    bench.finish(bench.submit(CHAIN))
    assert sorted(bench.lines()) == EACH_ONCE


def test_a_refusal_is_reported_and_leaves_nothing_queued(bench, condor, wrap):
    wrap("condor_submit_dag", "echo 'ERROR: Give a +ProjectName.' >&2; exit 1")
    with pytest.raises(SchedulerError, match="ProjectName"):
        bench.submit(CHAIN)
    eventually(lambda: not condor.queue(), "an empty queue")


def test_a_job_that_dagman_cannot_submit_fails_with_the_reason(bench):
    run = bench.submit({"bad": {"command": "true", "options": {"directives": ["request_disk = (("]}}, **CHAIN})
    assert "RequestDisk" in bench.finish(run, "failed").nodes["bad"].task(0).detail
    assert sorted(bench.lines()) == EACH_ONCE


def test_a_follow_up_that_is_queued_after_its_trigger_still_starts(bench, wrap):
    jobs = bench.folder / ".submit/runs/1/jobs"
    wrap("condor_submit", f'[ "$1" = 1.sub ] || {after(jobs / "2.final")}')
    bench.finish(bench.submit({"a": {"command": TRACE}}))


def test_eviction_uses_no_retry(bench, condor):
    run = bench.submit(GATED)
    condor.run("condor_vacate_job", running_job(bench, condor))
    eventually(lambda: len(bench.lines()) == 2, "the task to start again")
    bench.open()
    assert bench.finish(run).nodes["a"].task(0).attempts == 1
    assert bench.lines() == ["a.0", "a.0", "b.0"]


def test_a_hold_by_the_user_waits_for_their_release(bench, condor):
    run = bench.submit(GATED)
    job = running_job(bench, condor)
    condor.run("condor_hold", job)
    woken = f'DagSubmitterRun == "{run.id}" && DagSubmitterRole == "follow-up" && JobStatus == 4'
    eventually(lambda: condor.jobs(woken, "ClusterId", program="condor_history"), "a follow-up to look")
    bench.open()
    condor.run("condor_release", job)
    assert bench.finish(run).nodes["a"].task(0).attempts == 1


def test_a_hold_by_the_system_fails_with_its_reason(bench):
    directives = ["periodic_hold = true", 'periodic_hold_reason = "Over quota"', "requirements = false"]
    run = bench.submit({**CHAIN, "a": {"command": TRACE, "options": {"directives": directives}}})
    status = bench.finish(run, "failed")
    assert states(status) == {"a": ["failed"], "b": ["blocked"]}
    assert (status.nodes["a"].task(0).reason, "Over quota" in status.nodes["a"].task(0).detail) == ("parked", True)


@pytest.mark.parametrize("role", ["work", "dagman"])
def test_a_removal_behind_our_back_ends_the_run(bench, condor, role):
    run = bench.submit(GATED)
    running_job(bench, condor)
    condor.run("condor_rm", "-constraint", f'DagSubmitterRole == "{role}"')
    assert states(bench.finish(run, "cancelled")) == {"a": ["cancelled"], "b": ["blocked"]}
    bench.open()
    run.resume()
    bench.finish(run)
    assert bench.lines() == ["a.0", "a.0", "b.0"]


def test_split_arrays_take_turns_past_a_failure(bench):
    command = f"mkdir alone; {TRACE}; sleep 0.3; rmdir alone; [ $SUBMIT_CHUNK != 0 ]"
    run = bench.submit({"a": {"command": command, "chunks": 3, "max_parallel": 1}}, engine=bench.profile(max_array=2))
    assert states(bench.finish(run, "failed")) == {"a": ["failed", "succeeded", "succeeded"]}
    assert len(bench.lines()) == 3


def test_a_schedd_with_a_cap_that_forbids_getenv(monkeypatch):
    config = "MAX_JOBS_PER_OWNER = 8\nSUBMIT_ALLOW_GETENV = false"
    with Condor(EXTRA_CONFIG=config) as pool, shared_folder(pool.use(monkeypatch), monkeypatch) as folder:
        bench = Bench(pool.site(drop_directives=["getenv"]), folder)
        monkeypatch.setenv("KEPT_BACK", os.fspath(folder))
        bench.finish(bench.submit({"a": {"command": f'[ -z "${{KEPT_BACK:-}}" ]; {TRACE}', "chunks": 10}}))
        assert len(bench.lines()) == len(set(bench.lines())) == 10


def test_a_queue_that_others_fill_uses_no_retry(monkeypatch):
    config = "MAX_JOBS_PER_OWNER = 8"
    with Condor(EXTRA_CONFIG=config) as pool, shared_folder(pool.use(monkeypatch), monkeypatch) as folder:
        bench = Bench(pool.site(), folder)
        run = bench.submit({"a": GATED["a"], "b": {"command": after("room"), "needs": "a", "chunks": 2}})
        running_job(bench, pool)
        eventually(lambda: len(pool.queue()) == 3, "only DAGMan, the task and the follow-up to be left")
        (folder / "other.sub").write_text("executable = /bin/true\nhold = true\n+Other = true\nqueue 5\n")
        pool.run("condor_submit", folder / "other.sub")
        bench.open()
        ends = ".submit/runs/1/jobs/3.ends"
        eventually(lambda: any(line.endswith("-1001") for line in bench.lines(ends)), "DAGMan to give up on a node")
        pool.run("condor_rm", "-constraint", "Other")
        bench.open("room")
        assert [task.attempts for task in bench.finish(run).nodes["b"].tasks] == [1, 1]
