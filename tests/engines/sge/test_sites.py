"""What goes wrong at real Grid Engine sites: a test for each kind of fault."""

import os
import re
import sys
from datetime import datetime

import pytest

from submitter import InputError, SchedulerError
from submitter.testing import TRACE, Bench, after, eventually
from tests.clusters.sge import Grid
from tests.engines.site_faults import (
    CHAIN,
    EACH_ONCE,
    FAILS_ONCE,
    QueryFaults,
    SubmissionFaults,
    check_a_partial_resume,
    running_task,
    wait_until_stopped,
)
from tests.helpers import processes_in

pytestmark = pytest.mark.cluster

IS_WORK = '[[ $* != *" -w v "* ]] && grep -q "^#. -t " "${@: -1}"'


class TestGridEngineSite(SubmissionFaults, QueryFaults):
    submit_program, query_program, is_work = "qsub", "qstat", IS_WORK
    no_answer = "Unable to run job: failed receiving gdi request response for mid=1"

    @pytest.fixture
    def bench(self, on_sge):
        return on_sge


def details(sge, run, node):
    shown = sge.run("qstat", "-j", run.status().nodes[node].task(0).job.partition(".")[0])
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in shown.splitlines())}


def test_noisy_replies(on_sge, wrap):
    wrap("qsub", f'echo "Welcome! 42 users"; if {IS_WORK} && mkdir $here/once 2> /dev/null; then echo 2031; fi')
    for program in ("qstat", "qconf", "qselect"):
        wrap(program, 'echo "<b>1 2 3</b> & mail help@site"; real "$@"; code=$?; echo "quota: 17"; exit $code')
    on_sge.finish(on_sge.submit(CHAIN))
    assert sorted(on_sge.lines()) == EACH_ONCE


def test_array_limit_with_a_partial_resume(on_sge, sge):
    with sge.configured("conf", "^max_aj_tasks.*", "max_aj_tasks 2"):
        check_a_partial_resume(on_sge, chunks=6)


def test_submit_cap(on_sge, sge):
    with sge.configured("conf", "^max_u_jobs.*", "max_u_jobs 5"):
        on_sge.finish(on_sge.submit({f"n{index}": {"command": TRACE} for index in range(7)}))
    assert sorted(on_sge.lines()) == [f"n{index}.0" for index in range(7)]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"options": {"project": "film"}}, 'project "film" does not exist'),
        ({"options": {"parallel_environment": "omp"}, "resources": {"slots": 2}}, "Set `parallel_environment`"),
        ({"resources": {"licenses": "maya"}}, 'unknown resource "maya"'),
    ],
)
def test_a_permanent_refusal_takes_everything_back(on_sge, sge, node, message):
    with pytest.raises(SchedulerError, match=message):
        on_sge.submit({"a": {"command": after("gate")}, "b": {"command": "true", **node}})
    eventually(lambda: not sge.queue(), "an empty queue")


def test_a_folder_that_grid_engine_would_misread(on_sge):
    on_sge.folder = on_sge.folder / "back\\slash $TASK_ID host:a,b"
    on_sge.folder.mkdir()
    on_sge.finish(on_sge.submit(FAILS_ONCE))
    assert on_sge.lines() == ["a.0", "a.0"]


def test_nested_submission_and_the_sites_tmpdir(on_sge, monkeypatch):
    leaked = {
        "JOB_ID": "0",
        "SGE_O_HOST": "outer",
        "NSLOTS": "9",
        "PE": "mpi",
        "SGE_HGR_gpu": "3",
        "TMPDIR": "/var/tmp",
    }
    leaked |= {"SGE_TASK_ID": "7", "RESTARTED": "1", "CUDA_VISIBLE_DEVICES": "3"}
    for name, value in leaked.items():
        monkeypatch.setenv(name, value)
    command = 'env; test -d "$TMPDIR"; [ $SUBMIT_ATTEMPT = 2 ]'
    run = on_sge.submit({"a": {"command": command, "retries": 1, "resources": {"slots": 1}}})
    on_sge.finish(run)
    seen = dict(line.partition("=")[::2] for line in run.log("a").splitlines())
    assert not leaked.items() & seen.items()
    assert seen["TMPDIR"].endswith(f"/{seen['JOB_ID']}.1.all.q")
    assert (seen["SGE_ROOT"], seen["PATH"].count("all.q")) == (os.environ["SGE_ROOT"], 1)


def test_variables_that_grid_engine_would_damage(on_sge, monkeypatch):
    values = {"LD_LIBRARY_PATH": "/opt/my lib", "LONG": "é=:" * 9000, "LINES_": "a\nb=\\n'", "TZ": "AAA+11"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    command = f"printenv {' '.join(values)}; [ $SUBMIT_ATTEMPT = 2 ]"
    run = on_sge.submit({"a": {"command": command, "retries": 1}})
    on_sge.finish(run)
    assert run.log("a") == "".join(f"{value}\n" for value in values.values())


def test_a_delay_is_right_in_any_time_zone(on_sge, sge, monkeypatch):
    monkeypatch.setenv("TZ", "AAA-13")
    on_sge.submit({"a": {"command": after("gate")}}, engine=on_sge.profile(poll_s=5))
    shown = sge.run("qstat", "-j", "*follow-up*")
    times = {key: datetime.strptime(text, "%c") for key, text in re.findall(r"(\w+)_time:\s*(.+)", shown)}
    assert 540 < (times["execution"] - times["submission"]).total_seconds() < 660


def test_what_the_scheduler_is_asked_for(on_sge, sge):
    resources = {"slots": [2, 4], "memory": "1G", "time": "48 h", "min_host_memory": "1G", "queue": "all.q"}
    resources |= {"gpus": 1, "features": ["cuda8G", "bigmem|cuda8G"], "licenses": "nuke", "exclude_hosts": "ws*"}
    nodes = {
        "plain": {"command": "true", "priority": 5, "cpu": "none", "ram": "none"},
        "full": {"command": "true", "needs": "plain", "resources": resources, "options": {"account": "film"}},
    }
    run = on_sge.submit(nodes, paused=True)
    full = details(sge, run, "full")
    assert set(full["hard resource_list"].split(",")) == {
        *("mem_free=512M", "mem_total=1024M", "h_rt=172830", "gpu=1", "nuke=1", "cuda8G=true"),
        "hostname=!(ws*)&(gpu01|rs01)",
    }
    assert (full["account"], full["priority"], full["parallel environment"]) == ("film", "-5", "smp range: 2-4")
    assert "h_rt" not in details(sge, run, "plain").get("hard resource_list", "")
    run.resume()
    assert on_sge.finish(run).nodes["full"].task(0).host == "gpu01"


def test_gpus_in_use_still_count_and_a_range_takes_what_is_free(on_sge):
    first = on_sge.submit({"a": {"command": after("gate"), "resources": {"gpus": 2, "slots": 5}}})
    running_task(on_sge, first)
    nodes = {
        "gpu": {"command": "true", "resources": {"gpus": 2}},
        "wide": {"command": "true", "resources": {"slots": [2, 4], "features": "cuda8G"}},
    }
    run = on_sge.submit(nodes)
    status = on_sge.until(run, lambda status: status.nodes["wide"].state == "succeeded")
    assert (status.nodes["wide"].task(0).slots, status.nodes["gpu"].task(0).attempts) == (3, 0)
    with pytest.raises(InputError, match="no host has 3 GPUs"):
        on_sge.submit({"a": {"command": "true", "resources": {"gpus": 3}}})
    on_sge.open()
    on_sge.finish(run)


def test_site_spellings(on_sge, sge):
    resources = {"slots": [3, 4], "memory": "3G", "gpus": 2}
    profile = on_sge.profile(memory_resource="h_vmem", gpu_resource="g", directives=["#$ -m n"], drop_directives=["A"])
    with sge.configured("complexes", r"^gpu +gpu(.*)JOB", r"gpu g\1YES"):
        run = on_sge.submit({"a": {"command": "ulimit -v", "resources": resources}}, engine=profile)
        assert (on_sge.finish(run).nodes["a"].task(0).slots, run.log("a")) == (3, f"{3 << 20}\n")


def test_rescheduling_uses_no_retry_and_repeats_no_finished_chunk(on_sge, sge):
    command = f"{TRACE}; [ $SUBMIT_CHUNK = 0 -o $(wc -l < trace) = 4 ] || sleep 600"
    run = on_sge.submit({"a": {"command": command, "chunks": 2, "pack": 2}, "b": {"command": TRACE, "needs": "a"}})
    try:
        for starts in (1, 2):
            eventually(lambda starts=starts: on_sge.lines().count("a.1") == starts)
            eventually(lambda: any(re.search(r"\.a\..* R?r$", line) for line in sge.queue()))
            task = run.status(fresh=True).nodes["a"].task(1)
            # Sent back to a host that it has only just left, a job can show as running and never start.
            sge.run("qmod", "-d", f"all.q@{task.host}")
            sge.run("qmod", "-rj", task.job)
        assert on_sge.finish(run).nodes["a"].task(1).attempts == 1
    finally:
        sge.run("qmod", "-e", "all.q")
    assert on_sge.lines() == ["a.0", "a.1", "a.1", "a.1", "b.0"]
    eventually(lambda: not processes_in(on_sge.folder), "the last process to end")


def test_pause_and_cancel_reach_scattered_elements(on_sge, sge):
    first = {"command": f"[ $((SUBMIT_CHUNK % 2)) = 1 ] || {after('gate')}", "chunks": 5}
    run = on_sge.submit({"a": first, "b": {"command": TRACE, "needs_each": "a"}})
    on_sge.until(run, lambda status: status.nodes["a"].counts["running"] == 3 and status.counts["succeeded"] == 4)
    eventually(lambda: sum(".b." in line for line in sge.queue()) == 3)
    run.pause()
    assert sge.run("qstat", "-s", "hu", "-g", "d").count("hqw") == 3
    run.cancel()
    assert (sge.queue(), sorted(on_sge.lines())) == ([], ["b.1", "b.3"])


def test_recycled_ids(project, monkeypatch):
    with Grid() as before:
        run = Bench(before.use(monkeypatch).site(), project.folder).submit(CHAIN, paused=True)
    with Grid() as grid:
        grid.use(monkeypatch)
        for _ in range(4):
            grid.run("qsub", "-h", "-t", "1-2", "-b", "y", "true")
        theirs = grid.queue()
        assert (run.cancel().state, grid.queue()) == ("cancelled", theirs)


def test_no_submission_from_workers(on_sge, project, wrap):
    denial = """echo 'Unable to run job: denied: host "ws01" is no submit host' >&2; exit 1"""
    wrap("qsub", f"if [ $(hostname) != {os.uname().nodename} ]; then {denial}; fi")
    nodes = {**FAILS_ONCE, "other": {"command": TRACE}, "next": {"command": TRACE, "needs": "other"}}
    run = on_sge.submit(nodes, engine=on_sge.profile(poll_s=3))
    on_sge.until(run, lambda status: "Workers cannot submit jobs here" in "".join(status.notes))
    assert project.json("wait")["state"] == "succeeded"
    assert sorted(project.lines()) == ["a.0", "a.0", "next.0", "other.0"]


def test_a_suspended_task_stops_and_stays_live(on_sge, sge):
    node = {"command": f"echo $$ > pid; {TRACE}; {after('gate')}", "options": {"directives": ["-notify"]}}
    with sge.configured("queue", "^notify.*", "notify 00:00:01"):
        run = on_sge.submit({"a": node})
        eventually(on_sge.lines, "the task")
        job = running_task(on_sge, run).job
        eventually(lambda: any(".a." in line and line.endswith(" r") for line in sge.queue()))
        sge.run("qmod", "-sj", job)
        wait_until_stopped(on_sge)
        run.resume()
        assert run.status(fresh=True).nodes["a"].state == "running"
        on_sge.open()
        sge.run("qmod", "-usj", job)
        on_sge.finish(run)
    assert on_sge.lines() == ["a.0"]


def test_a_parked_task_fails_with_the_schedulers_reason(on_sge, wrap):
    wrap(
        "qsub", 'if grep -q "^#. -N .*\\.a\\." "${@: -1}"; then real "${@:1:$#-1}" -wd /unmounted "${@: -1}"; exit; fi'
    )
    status = on_sge.finish(on_sge.submit(CHAIN, engine=on_sge.profile(poll_s=0.05)), "failed")
    task = status.nodes["a"].task(0)
    assert (task.reason, "can't chdir to /unmounted" in task.detail) == ("parked", True)
    assert (status.nodes["b"].state, on_sge.lines()) == ("blocked", [])


def test_submit_wait_finds_a_parked_task_at_once(on_sge, project):
    on_sge.submit(CHAIN, engine=on_sge.profile(poll_s=3, setup=['[ "$SGE_TASK_ID" = undefined ] || exit 100']))
    assert project.json("wait", code=1)["nodes"]["a"]["tasks"][0]["reason"] == "parked"


def test_a_refused_retry_fails_that_task_alone(on_sge, wrap):
    wrap("qsub", 'if grep -q mem_free=200M "${@: -1}"; then echo "rejected by JSV" >&2; exit 1; fi')
    hog = [sys.executable, "-c", "import time; held = bytearray(b'x') * (150 << 20); time.sleep(600)"]
    nodes = {
        "a": {"command": hog, "retries": 5, "resources": {"memory": "100M", "slots": 1}},
        "other": {"command": after("gate")},
    }
    run = on_sge.submit({**nodes, "next": {"command": "true", "needs": "other"}})
    task = on_sge.until(run, lambda status: status.nodes["a"].task(0).reason == "refused").nodes["a"].task(0)
    assert "rejected by JSV" in task.detail
    on_sge.open()
    assert on_sge.finish(run, "failed").nodes["next"].state == "succeeded"


def test_the_queues_own_time_limit(on_sge, sge):
    with sge.configured("queue", "^h_rt.*", "h_rt 00:00:12"):
        run = on_sge.submit({"a": {"command": "sleep 600"}})
        assert on_sge.finish(run, "failed").nodes["a"].task(0).reason == "timeout"
        assert "Raise `resources.time`" in run.explain()
        on_sge.finish(on_sge.submit({"a": {"command": "true", "resources": {"time": "12s"}}}))
    eventually(lambda: not processes_in(on_sge.folder), "the last process to end")
