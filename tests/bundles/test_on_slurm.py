"""Bundles on real Slurm. The tests only read a run's status, so each run must finish by itself."""

import json
import os
import signal
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest

from submitter import SchedulerError
from submitter.testing import TRACE, Bench, after, eventually
from tests.clusters.slurm import HOSTS
from tests.helpers import processes_in

pytestmark = pytest.mark.cluster
SMALL = {"defaults": {"cpu": "none", "ram": "none", "resources": {"memory": "100M"}}}


@pytest.fixture
def bundled(slurm, project):
    """Returns what submits nodes with these settings for bundles, and the bench."""
    bench = Bench(slurm.site(), project.folder)

    def submit(nodes, **settings):
        bench.site = replace(bench.site, profile={"bundle": {"slots": 4, **settings}})
        return bench.submit(nodes, SMALL), bench

    yield submit
    bench.cancel_all()


def bundles_of(slurm, run, columns="%C"):
    """These columns for each of the run's bundles, in the order of submission."""
    rows = (line.split("|", 2) for line in slurm.history(run, f"%F|%j|{columns}"))
    return [row[2] for row in sorted(rows, key=lambda row: int(row[0])) if "bundle." in row[1]]


def reasons(status, node, chunk=0):
    return [attempt.reason for attempt in status.nodes[node].attempts(chunk)]


def test_a_graph_with_a_retry_and_a_fan_out_waits_in_the_queue_once(bundled, slurm, project):
    nodes = {
        "list": {"command": "seq 6 > {{ out }}/items"},
        "fan": {"command": f"{TRACE}; [ $SUBMIT_ATTEMPT = 2 ]", "chunks": {"from": "{{ nodes.list.out }}/items"}},
        "last": {"command": "echo $SLURM_CPUS_PER_TASK", "needs": ["fan"]},
    }
    nodes["fan"]["retries"] = 1
    run, bench = bundled(nodes, max_jobs=1)
    bench.finish(run)
    assert Counter(bench.lines()) == {f"fan.{chunk}": 2 for chunk in range(6)}
    assert (len(slurm.history(run)), bundles_of(slurm, run), run.log("last")) == (3, ["4"], "1\n")
    report = project.json("report", "--html", "report.html")
    assert [(row["slots"], row["attempts"], 0 < row["used"] < 1) for row in report["bundles"]] == [(4, 14, True)]
    assert report["bundles"][0]["job"] in project.cli("report").stdout
    assert "<h2>Bundles</h2>" in (project.folder / "report.html").read_text()


def test_skipping_one_chunk_of_a_batch_costs_the_others_no_retry(bundled):
    loop = "for f in {{ batch.items }}; do echo $f > {{ out }}/$f; echo $f >> trace; [ $f != 2 ] || sleep 600; done"
    node = {"chunks": {"frames": "1-4"}, "batch": 4, "command": loop, "outputs": ["{{ out }}/{{ item.frame }}"]}
    run, bench = bundled({"render": node})
    eventually(lambda: len(bench.lines()) == 2)
    run.skip("render@2")
    node = bench.finish(run).nodes["render"]
    assert node.states == ["succeeded", "skipped", "succeeded", "succeeded"]
    assert (bench.lines(), sorted(os.listdir(node.out))) == (list("1234"), list("134"))


def test_bundles_share_a_run_with_few_claims(bundled, slurm):
    meet = 'echo $SLURM_JOB_ID >> jobs; until [ "$(sort -u jobs | wc -l)" = 3 ]; do sleep 0.05; done'
    nodes = {"a": {"command": f"{TRACE}; [ $SUBMIT_CHUNK -gt 11 ] || {{ {meet}; }}", "chunks": 600}}
    run, bench = bundled(nodes, max_jobs=3)
    status = bench.finish(run)
    assert sorted(bench.lines()) == sorted(f"a.{chunk}" for chunk in range(600))
    assert (len({task.job for task in status.nodes["a"].tasks}), bundles_of(slurm, run)) == (3, ["4"] * 3)
    assert len(os.listdir(f"{status.work}/runs/1/claims")) < 200


def test_a_bundle_is_no_larger_than_its_work_and_more_follow_when_that_grows(bundled, slurm):
    run, bench = bundled({"a": {"command": "true", "chunks": 2}, "b": {"command": "true", "needs": ["a"]}}, slots=16)
    bench.finish(run)
    assert bundles_of(slurm, run) == ["2"]
    nodes = {"first": {"command": "true"}, "wide": {"command": after("gate"), "needs": ["first"], "chunks": 8}}
    run, bench = bundled(nodes)
    bench.until(run, lambda status: status.counts["running"] == 8)
    bench.open()
    bench.finish(run)
    assert bundles_of(slurm, run) == ["4", "4"]


@pytest.mark.parametrize("how", ["killed", "cancelled", "requeued", "time limit"])
def test_a_bundle_that_is_ended_loses_only_its_running_tasks(bundled, slurm, how):
    hang = f"[ $SUBMIT_CHUNK -lt 3 -o $SUBMIT_ATTEMPT = 2 ] || {after('gate')}"
    nodes = {"a": {"command": f"{hang}; {TRACE}", "chunks": 8}, "b": {"command": TRACE, "needs": ["a"]}}
    run, bench = bundled(nodes, slots=2, max_jobs=1)
    status = bench.until(run, lambda status: status.nodes["a"].states[:5] == ["succeeded"] * 3 + ["running"] * 2)
    job = status.nodes["a"].task(3).job
    if how == "killed":
        for line in processes_in(f"{status.work}/runs/1 "):
            if "submitter.bundle" in line:
                with suppress(ProcessLookupError):
                    os.kill(int(line.split()[0]), signal.SIGKILL)
    elif how == "cancelled":
        slurm.run("scancel", job)
    elif how == "requeued":
        slurm.run("scontrol", "requeue", job)
        eventually(lambda: f"{job} PENDING" in slurm.queue("%i %T"), "the requeued bundle")
        slurm.run("scontrol", "update", f"job={job}", "starttime=now")
    else:
        slurm.run("scontrol", "update", f"job={job}", "timelimit=1")
    bench.until(run, lambda status: status.nodes["a"].states[3:5] == ["succeeded"] * 2)
    bench.open()
    status = bench.finish(run)
    assert sorted(bench.lines()) == [*(f"a.{chunk}" for chunk in range(8)), "b.0"]
    assert [task.attempts for task in status.nodes["a"].tasks] == [1, 1, 1, 2, 2, 1, 1, 1]
    assert reasons(status, "a", 3) == ["bundle_ended", None]
    assert ("time limit" in status.nodes["a"].attempts(3)[0].detail) == (how == "time limit")


def test_a_task_of_known_length_is_left_to_a_successor_and_one_too_long_gets_its_own_job(bundled, slurm):
    nodes = {
        "known": {"command": f"{TRACE}; sleep 3", "chunks": 3, "resources": {"time": "8s"}, "max_parallel": 1},
        "endless": {"command": f"[[ $SLURM_JOB_NAME = *.endless.* ]] || sleep 600; {TRACE}"},
    }
    run, bench = bundled(nodes, time="12s")
    status = bench.finish(run)
    assert sorted(bench.lines()) == ["endless.0", "known.0", "known.1", "known.2"]
    assert [reasons(status, "known", chunk) for chunk in range(3)] == [[None]] * 3
    assert len({task.job for task in status.nodes["known"].tasks}) > 1
    assert reasons(status, "endless")[0] == "bundle_ended"


def test_one_task_over_its_memory_fails_alone(bundled):
    hog = "import time; held = bytearray(b'x') * (150 << 20); time.sleep(600)"
    nodes = {"hog": {"command": [sys.executable, "-c", hog]}, "calm": {"command": after("gate"), "chunks": 3}}
    run, bench = bundled(nodes)
    bench.until(run, lambda status: status.nodes["hog"].state == "failed")
    bench.open()
    status = bench.finish(run, "failed")
    assert (reasons(status, "hog"), [reasons(status, "calm", c) for c in range(3)]) == (["out_of_memory"], [[None]] * 3)
    assert status.nodes["hog"].task(0).job == status.nodes["calm"].task(0).job


def test_a_retry_that_outgrows_its_bundle_gets_a_job_of_its_own(bundled):
    hog = "import time; held = bytearray(b'x') * (250 << 20); time.sleep(600 * ({{ memory_mb }} < 400))"
    run, bench = bundled({"hog": {"command": [sys.executable, "-c", hog], "retries": 2}}, memory="500M")
    attempts = bench.finish(run).nodes["hog"].attempts(0)
    assert [attempt.memory_mb for attempt in attempts] == [100, 200, 400]
    assert attempts[0].job == attempts[1].job != attempts[2].job


def test_gpu_tasks_have_bundles_of_their_own_and_each_its_device(bundled, slurm):
    meet = 'echo $CUDA_VISIBLE_DEVICES >> devices; until [ "$(wc -l < devices)" = 2 ]; do sleep 0.05; done'
    nodes = {"gpu": {"command": meet, "gpu": "normal", "chunks": 2}, "cpu": {"command": after("gate")}}
    run, bench = bundled(nodes, gpus=2)
    bench.until(run, lambda status: status.nodes["gpu"].state == "succeeded")
    eventually(lambda: not any("gpu-bundle" in line for line in bench.left_in_queue(run)), "the GPUs to be free")
    bench.open()
    status = bench.finish(run)
    assert (sorted(bench.lines("devices")), len({task.job for task in status.nodes["gpu"].tasks})) == (["0", "1"], 1)


def test_a_long_tail_does_not_hold_the_bundles_slots(bundled, slurm):
    tail = {"command": after("gate"), "needs": ["wide"], "resources": {"time": "30m", "memory": "100M"}}
    run, bench = bundled({"wide": {"command": "true", "chunks": 16}, "tail": tail}, slots=16)
    bench.until(run, lambda status: status.nodes["tail"].state == "running")
    eventually(lambda: [line for line in slurm.queue("%T %C") if "RUNNING" in line] == ["RUNNING 1"], "a small job")
    bench.open()
    bench.finish(run)


def test_a_bundle_leaves_a_host_on_which_everything_fails(bundled):
    command = f'echo $SUBMIT_HOST >> hosts; [ $SUBMIT_HOST != "$(head -1 hosts)" ]; {TRACE}'
    run, bench = bundled({"a": {"command": command, "chunks": 6, "retries": 2}}, max_jobs=1)
    status = bench.finish(run)
    assert list(status.bad_hosts) == bench.lines("hosts")[:1]
    assert len(bench.lines()) == 6


def test_tasks_become_jobs_when_no_bundle_can_start(slurm, project):
    bench = Bench(
        slurm.site(setup=["[[ $SLURM_JOB_NAME != *.bundle.* ]] || { echo no module; exit 1; }"]), project.folder
    )
    status = bench.finish(bench.submit({"a": {"command": TRACE, "chunks": 2}}, SMALL, bundle=True))
    assert sorted(bench.lines()) == ["a.0", "a.1"]
    assert "3 bundles in a row ended without starting a task" in status.notes[0]
    assert status.notes[0].endswith("no module")


def test_a_bundle_is_cut_down_to_the_hosts_and_a_refusal_has_a_remedy(bundled, slurm):
    small_hosts = {"memory": "100M", "exclude_hosts": list(HOSTS[2:])}
    run, bench = bundled({"a": {"command": "true", "chunks": 64, "resources": small_hosts}}, slots=64, max_jobs=1)
    bench.finish(run)
    assert bundles_of(slurm, run) == ["8"]
    with pytest.raises(SchedulerError, match=r"refused a bundle\.(.|\n)*--no-bundle"):
        bench.submit({"b": {"command": "true", "options": {"reservation": "nosuch"}}}, SMALL)


def test_the_command_line_turns_bundles_on_and_off(slurm, project):
    bench = Bench(slurm.site(), project.folder)
    project.pipeline({"a": {"command": TRACE, "chunks": 2, "reuse": False}})
    project.write("on.json", {**json.loads(bench.profile().read_text()), "bundle": True})
    for flags, count in ((("profile.json", "--bundle"), 1), (("on.json", "--no-bundle"), 0)):
        project.run("--engine", *flags)
        bench.finish(project.latest())
        assert len(bundles_of(slurm, project.latest())) == count
