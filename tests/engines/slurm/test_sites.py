"""What goes wrong at real sites: a test for each kind of fault."""

import os
import shlex
import sys

import pytest

from submitter import SchedulerError
from submitter.testing import TRACE, Bench, after, eventually
from tests.clusters.slurm import Slurm
from tests.engines.site_faults import (
    CHAIN,
    EACH_ONCE,
    FAILS_ONCE,
    QueryFaults,
    SubmissionFaults,
    check_a_partial_resume,
    running_task,
    wait_for_calls,
    wait_until_stopped,
)
from tests.helpers import processes_in

pytestmark = pytest.mark.cluster

IS_WORK = 'grep -q -e --array "${@: -1}"'


class TestSlurmSite(SubmissionFaults, QueryFaults):
    submit_program, query_program, is_work = "sbatch", "squeue", IS_WORK
    no_answer = "error: Socket timed out on send/recv operation"

    @pytest.fixture
    def bench(self, on_slurm):
        return on_slurm


@pytest.mark.parametrize(
    "noise",
    [
        'echo "Welcome! 42 users, maintenance on 2031"; real "$@"; echo "quota: 17 of 100"; exit',
        'echo 2031; real "$@"; exit',
        'echo "$(real "$@");test"; exit',
    ],
    ids=["banner", "bare number", "federation"],
)
def test_noisy_replies(on_slurm, wrap, noise):
    wrap("sbatch", noise)
    for program in ("squeue", "sinfo"):
        wrap(program, 'echo "1|2|3 Message of the day"')
    on_slurm.finish(on_slurm.submit(CHAIN))
    assert sorted(on_slurm.lines()) == EACH_ONCE


def test_a_job_sent_to_a_cluster_that_we_cannot_see_is_a_clear_error(on_slurm, wrap):
    wrap("sbatch", 'echo "75168975;other"; exit')
    with pytest.raises(SchedulerError, match="cluster: other"):
        on_slurm.submit(CHAIN)


def test_array_limit_with_a_partial_resume(project, monkeypatch):
    with Slurm(EXTRA_CONF="MaxArraySize=3") as slurm:
        check_a_partial_resume(Bench(slurm.use(monkeypatch).site(), project.folder), chunks=8)


CAP = """size=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "${@: -1}")
if (( $(squeue -h -r -t pending,running | wc -l) + ${size:-0} + 1 > 12 )); then
  echo refused >> $here/refusals
  echo 'sbatch: error: AssocMaxSubmitJobLimit' >&2
  echo 'sbatch: error: Batch job submission failed: Job violates accounting/QOS policy' >&2; exit 1
fi"""


@pytest.mark.parametrize("declared", [None, 12])
def test_submit_cap(on_slurm, wrap, declared):
    wrappers = wrap("sbatch", CAP)
    nodes = {
        "a": {"command": TRACE, "chunks": 20},
        "b": {"command": TRACE, "needs_each": "a"},
        "c": {"command": TRACE, "needs": "b"},
    }
    on_slurm.finish(on_slurm.submit(nodes, engine=on_slurm.profile(max_queued=declared)))
    assert (len(on_slurm.lines()), len(set(on_slurm.lines())), on_slurm.lines()[-1]) == (41, 41, "c.0")
    assert (wrappers / "refusals").exists() == (declared is None)


@pytest.mark.parametrize("moment", ["refusal", "cancel"])
def test_making_room_for_a_follow_up_stops_no_task_that_has_just_started(on_slurm, wrap, moment):
    folder = shlex.quote(str(on_slurm.folder))
    job_of_b = "squeue -h -t pending,running -o '%F %k' | awk '/node=b/ { print $1 }'"
    start_b = f'touch {folder}/gate; until [ -e {folder}/trace -o -z "$({job_of_b})" ]; do sleep 0.05; done'
    # The first refusal costs the guard its place, and the second costs b its own.
    is_refused = 'grep -q node=follow-up "${@: -1}" && { mkdir $here/1 || mkdir $here/2; } 2> /dev/null'
    refuse = "echo 'sbatch: error: AssocMaxSubmitJobLimit' >&2; exit 1"
    wrap("sbatch", f"if {is_refused}; then {start_b if moment == 'refusal' else ':'}; {refuse}; fi")
    wrappers = wrap("scancel", f'if [ "$*" = "$({job_of_b})" ]; then touch $here/cancelled; {start_b}; fi')
    nodes = {"a": {"command": after("gate")}, "b": {"command": f"{TRACE}; {after('end')}", "needs": "a"}}
    # To size b, a would wait for the submission that waits for it.
    run = on_slurm.submit(nodes, engine=on_slurm.profile(elastic=False))
    on_slurm.open("end")
    on_slurm.finish(run)
    assert (on_slurm.lines(), (wrappers / "cancelled").exists()) == (["b.0"], moment == "cancel")


def test_a_controller_at_its_job_count_does_not_hang_sbatch(project, monkeypatch):
    with Slurm(EXTRA_CONF="MaxJobCount=12", MIN_JOB_AGE=2) as slurm:
        bench = Bench(slurm.use(monkeypatch).site(), project.folder)
        run = bench.submit({"a": {"command": TRACE, "chunks": 14}})
        assert run.wait().state == "succeeded"
        assert len(bench.lines()) == len(set(bench.lines())) == 14


@pytest.mark.parametrize(("elastic", "tries"), [(False, 1), (True, 2)])
def test_a_permanent_policy_refusal_is_not_retried_but_at_the_minimum_size(on_slurm, slurm, wrap, elastic, tries):
    error_message = (
        "echo 'sbatch: error: QOSMaxWallDurationPerJobLimit. Job violates accounting/QOS policy (job submit limit)' >&2"
    )
    wrappers = wrap("sbatch", f"if {IS_WORK}; then echo >> $here/refusals; {error_message}; exit 1; fi")
    with pytest.raises(SchedulerError, match="QOSMaxWallDurationPerJobLimit"):
        on_slurm.submit(CHAIN, engine=on_slurm.profile(elastic=elastic))
    slurm.wait_until_empty()
    assert (wrappers / "refusals").read_text() == "\n" * tries


def test_a_backslash_in_the_folder(on_slurm):
    on_slurm.folder = on_slurm.folder / "back\\slash %j\nand a line"
    on_slurm.folder.mkdir()
    on_slurm.finish(on_slurm.submit(FAILS_ONCE))
    assert on_slurm.lines() == ["a.0", "a.0"]


def test_nested_submission(on_slurm, monkeypatch):
    leaked = {"SLURM_JOB_ID": "1", "SLURM_CPU_BIND": "mask", "SLURM_MEM_PER_CPU": "1", "SRUN_CPUS_PER_TASK": "9"}
    leaked |= {"SBATCH_JOB_NAME": "x", "SBATCH_MEM_PER_NODE": "1", "SQUEUE_STATES": "F", "SUBMIT_ITEM": "outer"}
    for name, value in leaked.items():
        monkeypatch.setenv(name, value)
    run = on_slurm.submit({"a": {"command": "env; srun true; [ $SUBMIT_ATTEMPT = 2 ]", "retries": 1}})
    on_slurm.finish(run)
    seen = dict(line.partition("=")[::2] for line in run.log("a").splitlines())
    assert not leaked.items() & seen.items()
    assert seen["SLURM_CONF"] == os.environ["SLURM_CONF"]


def test_units_and_no_limit_that_the_plan_does_not_show(on_slurm, slurm):
    nodes = {
        name: {"command": "true", "resources": {"time": time}} for name, time in (("long", "48 h"), ("short", "30s"))
    }
    nodes |= {"none": {"command": "true"}, "packed": {**nodes["short"], "chunks": 5, "pack": 5}}
    on_slurm.submit(nodes, paused=True)
    limits = {line.split(".")[1]: line.split()[1] for line in slurm.queue("%j %l") if ".guard." not in line}
    assert limits == {
        "long": "2-00:00:00",
        "short": "1:00",
        "packed": "3:00",
        "none": "UNLIMITED",
        "follow-up": "10:00",
    }


def test_site_spellings(on_slurm, wrap):
    wrap("sbatch", 'if grep -E -e "--(mem|gres|kill-on-invalid-dep)=" "${@: -1}" >&2; then exit 1; fi')
    profile = on_slurm.profile(memory_flag="mem-per-cpu", gpu_flag="gpus", kill_on_invalid_dep=False)
    command = "echo $SLURM_MEM_PER_CPU $CUDA_VISIBLE_DEVICES; false"
    nodes = {
        "a": {"command": command, "resources": {"slots": 2, "memory": "1G", "gpus": 1}},
        "b": {"command": "true", "needs": "a"},
    }
    run = on_slurm.submit(nodes, engine=profile)
    assert (on_slurm.finish(run, "failed").nodes["b"].state, run.log("a")) == ("blocked", "512 0\n")


def test_a_result_that_appears_late(on_slurm, wrap):
    wrappers = wrap("squeue", "echo >> $here/queries")
    command = f"{TRACE}; mv .submit/runs/1/journals/2.0.0 hidden"
    run = on_slurm.submit({"a": {"command": command, "retries": 1}}, engine=on_slurm.profile(grace_s=120))
    eventually((on_slurm.folder / "hidden").exists, "the task")
    wait_for_calls(wrappers / "queries", 3)
    (on_slurm.folder / "hidden").rename(on_slurm.folder / ".submit/runs/1/journals/2.0.0")
    on_slurm.finish(run)
    assert on_slurm.lines() == ["a.0"]


@pytest.mark.parametrize("code", [2, 137])
def test_out_of_memory_known_only_to_the_scheduler_and_its_raise_survives_a_resume(on_slurm, wrap, code):
    wrap("squeue", """real "$@" | sed 's/|FAILED|/|OUT_OF_MEMORY|/'; exit""")
    profile = on_slurm.folder / "site.yaml"
    profile.write_text("{engine: slurm, ceiling: {memory: 700M}, options: {grace_s: 1}}")
    node = {"command": f"[ -e gate ] || exit {code}", "retries": 1, "resources": {"memory": "200M"}}
    run = on_slurm.submit({"a": node}, engine=profile)
    assert on_slurm.finish(run, "failed").nodes["a"].task(0).reason == "out_of_memory"
    on_slurm.open()
    run.resume()
    assert [attempt.memory_mb for attempt in on_slurm.finish(run).nodes["a"].attempts(0)] == [200, 400, 700]


def test_preemption_uses_no_retry_and_repeats_no_finished_chunk(on_slurm, slurm):
    command = f'{TRACE}; [ $SUBMIT_CHUNK = 0 ] || [ -n "$SLURM_RESTART_COUNT" ] || sleep 600'
    run = on_slurm.submit({"a": {"command": command, "chunks": 2, "pack": 2}, "b": {"command": TRACE, "needs": "a"}})
    eventually(lambda: "a.1" in on_slurm.lines())
    job = run.status(fresh=True).nodes["a"].task(1).job
    slurm.run("scontrol", "requeue", job)
    eventually(lambda: f"{job} PENDING" in slurm.queue("%i %T"))
    # Slurm would wait two minutes. Started again before its old step is quite gone, the job takes on that step's exit.
    eventually(lambda: not processes_in(on_slurm.folder))
    slurm.run("scontrol", "update", f"job={job}", "starttime=now+5")
    assert on_slurm.finish(run).nodes["a"].task(1).attempts == 1
    assert on_slurm.lines() == ["a.0", "a.1", "a.1", "b.0"]


def test_ctrl_c_in_mid_submission_takes_every_job_back(project, slurm, wrap):
    wrap("sbatch", 'if grep -q "node=b" "${@: -1}"; then real "$@" > /dev/null; kill -INT $PPID; exec sleep 600; fi')
    project.pipeline({"a": {"command": after("gate")}, "b": {"command": after("gate")}})
    project.cli("pipeline.json", "--engine", "slurm", code=130)
    slurm.wait_until_empty()
    assert project.json("status")["state"] == "cancelled"


def test_cancel_is_batched_and_lists_survivors(on_slurm, wrap, monkeypatch):
    run = on_slurm.submit({f"n{index}": {"command": "true", "chunks": 3} for index in range(20)}, paused=True)
    monkeypatch.setattr("submitter.cluster.advance.CANCEL_TIMEOUT_S", 0)
    wrappers = wrap("scancel", "echo $# >> $here/calls; [ -e $here/obey ] || { shift; [ $# != 0 ] || exit 0; }")
    with pytest.raises(SchedulerError, match=f"job {run.status().nodes['n19'].task(0).job[:-2]}"):
        run.cancel()
    assert (wrappers / "calls").read_text().split()[0] == "20"
    (wrappers / "obey").touch()
    on_slurm.finish(run, "cancelled")


def test_recycled_ids(project, monkeypatch):
    with Slurm() as before:
        run = Bench(before.use(monkeypatch).site(), project.folder).submit(CHAIN, paused=True)
        ours = set(before.queue("%F"))
    with Slurm() as slurm:
        slurm.use(monkeypatch)
        # Ours have gaps: each element that the controller splits off an array takes an id.
        for _ in range(max(map(int, ours))):
            slurm.run("sbatch", "--hold", "--array=0-1", "--wrap", "true")
        theirs = slurm.queue()
        assert ours <= set(slurm.queue("%F"))
        assert (run.cancel().state, slurm.queue()) == ("cancelled", theirs)


def test_no_submission_from_workers(on_slurm, project, wrap):
    wrap(
        "sbatch", "if grep -qz ^SLURM_JOB_ID= /proc/$PPID/environ; then echo 'Access/permission denied' >&2; exit 1; fi"
    )
    run = on_slurm.submit({**FAILS_ONCE, "other": {"command": TRACE}, "next": {"command": TRACE, "needs": "other"}})
    status = on_slurm.until(run, lambda status: status.state == "stalled")
    assert "Workers cannot submit jobs here" in status.notes[0]
    assert sorted(project.lines()) == ["a.0", "next.0", "other.0"]
    assert project.json("wait")["state"] == "succeeded"


def test_a_suspended_task_stays_live(on_slurm, slurm):
    run = on_slurm.submit({"a": {"command": f"kill -USR1 $PPID; {TRACE}; echo $$ > pid; {after('gate')}"}})
    eventually(lambda: on_slurm.lines("pid"), "the task")
    job = running_task(on_slurm, run).job
    slurm.run("scontrol", "suspend", job)
    wait_until_stopped(on_slurm)
    run.resume()
    assert run.status(fresh=True).nodes["a"].state == "running"
    on_slurm.open()
    slurm.run("scontrol", "resume", job)
    on_slurm.finish(run)
    assert on_slurm.lines() == ["a.0"]


def test_a_parked_task_fails_with_the_schedulers_reason(on_slurm, wrap):
    run = on_slurm.submit(CHAIN, paused=True)
    wrap("squeue", """real "$@" | sed '/node=a/s/JobHeldUser/launch failed requeued held/'; exit""")
    run.resume()
    task = on_slurm.finish(run, "failed").nodes["a"].task(0)
    assert (task.reason, "launch failed requeued held" in task.detail) == ("parked", True)


def test_a_refused_retry_fails_that_task_alone(on_slurm, wrap):
    wrap("squeue", """real "$@" | sed 's/|FAILED|/|OUT_OF_MEMORY|/'; exit""")
    wrap(
        "sbatch",
        'if grep -q -e --mem=400M "${@: -1}"; then echo "Memory specification can not be satisfied" >&2; exit 1; fi',
    )
    nodes = {
        "a": {"command": "false", "retries": 5, "resources": {"memory": "200M"}},
        "other": {"command": after("gate")},
    }
    run = on_slurm.submit({**nodes, "next": {"command": "true", "needs": "other"}})
    task = on_slurm.until(run, lambda status: status.nodes["a"].state == "failed").nodes["a"].task(0)
    assert (task.reason, "can not be satisfied" in task.detail) == ("refused", True)
    on_slurm.open()
    assert on_slurm.finish(run, "failed").nodes["next"].state == "succeeded"


def test_tracking_survives_the_users_own_comment(on_slurm):
    on_slurm.finish(on_slurm.submit(FAILS_ONCE, engine=on_slurm.profile(directives=["#SBATCH --comment=mine"])))
    assert on_slurm.lines() == ["a.0", "a.0"]


@pytest.mark.slow
def test_the_sites_own_tmpdir_and_time_limit(project, monkeypatch):
    prolog = project.folder.parent / "prolog"
    prolog.write_text('#!/bin/sh\necho "export TMPDIR=/tmp/job$SLURM_JOB_ID"\n')
    prolog.chmod(0o755)
    with Slurm(EXTRA_CONF=f"TaskProlog={prolog}") as slurm:
        slurm.run("scontrol", "update", "partition=main", "DefaultTime=1")
        bench = Bench(slurm.use(monkeypatch).site(), project.folder)
        run = bench.submit({"a": {"command": "echo $TMPDIR /tmp/job$SLURM_JOB_ID; sleep 600"}})
        eventually(lambda: run.status().nodes["a"].state == "running" and run.log("a"), "the task's line")
        # This spares the minute. The controller still looks for jobs past their end only twice a minute.
        slurm.run("scontrol", "update", f"job={running_task(bench, run).job}", "EndTime=now+10")
        assert bench.finish(run, "failed").nodes["a"].task(0).reason == "timeout"
        assert len(set(run.log("a").split())) == 1
        assert "Raise `resources.time`" in run.explain()
        run.resume()
        assert "2:00" in slurm.queue("%l")


@pytest.fixture
def python(project):
    """The workers' own interpreter."""
    path = project.write("python", f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    path.chmod(0o755)
    return path


def test_a_removed_environment_fails_clearly_and_resumes(on_slurm, project, python):
    nodes = {"a": {"command": f"mv python removed; {TRACE}"}, "b": {"command": TRACE, "needs": "a"}}
    run = on_slurm.submit(nodes, engine=on_slurm.profile(python=str(python), elastic=False))
    assert "python: No such file" in on_slurm.until(run, lambda status: status.state == "stalled").notes[0]
    (project.folder / "removed").rename(python)
    assert project.json("resume", "--wait")["state"] == "succeeded"
    assert project.lines() == ["a.0", "b.0"]


def test_hosts_clocks_change_neither_success_nor_reuse(on_slurm, tmp_path, python):
    skew = "import os, time; real = time.time; time.time = lambda: real() - 86400 * int(os.environ['SLURM_JOB_ID'])"
    (tmp_path / "sitecustomize.py").write_text(skew)
    # Only an interpreter that the profile names is started with its `site`.
    profile = on_slurm.profile(setup=[f"export PYTHONPATH={tmp_path}"], python=str(python))
    first = on_slurm.finish(on_slurm.submit(CHAIN, engine=profile))
    assert first.nodes["a"].task(0).started < first.created - 80000
    on_slurm.finish(on_slurm.submit(CHAIN, engine=profile))
    assert sorted(on_slurm.lines()) == EACH_ONCE
