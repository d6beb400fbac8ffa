import itertools
import os
import re
import signal
import sys
from collections import Counter
from contextlib import suppress
from subprocess import CalledProcessError

import pytest

from submitter.engine import RunFolder, Target
from submitter.testing import TRACE, Bench, after, eventually
from submitter_plugins.engines.slurm import SlurmEngine
from tests.clusters.slurm import Slurm
from tests.engines.site_faults import running_task
from tests.helpers import STUDIO, processes_in

pytestmark = pytest.mark.cluster


def test_where_the_studio_profile_puts_tasks(on_slurm, slurm):
    levels = ("none", "normal", "intensive")
    command = 'echo "$SLURMD_NODENAME $SLURM_CPUS_ON_NODE ${CUDA_VISIBLE_DEVICES:-}"'
    nodes = {
        f"{cpu}-{ram}-{gpu}": {
            "command": command,
            "cpu": cpu,
            "ram": ram,
            "gpu": gpu,
        }
        for cpu, ram, gpu in itertools.product(levels, repeat=3)
    }
    run = on_slurm.submit(nodes, engine=STUDIO)
    for name, node in on_slurm.finish(run).nodes.items():
        cpu, ram, gpu = name.split("-")
        least, most = (2, 4) if "intensive" in (cpu, ram) else (1, 2) if "normal" in (cpu, ram) else (1, 1)
        allowed = {"none": {"gpu01", "gpu02"}, "normal": {"gpu01", "gpu02"}, "intensive": {"gpu02"}}[gpu]
        for task in node.tasks:
            host, slots, *device = run.log(name, task.chunk).split()
            assert host == task.host
            assert host in allowed | ({"rr01"} if name == "none-none-none" else set())
            assert least <= int(slots) == task.slots <= most
            assert len(device) == (gpu != "none")
    # Where a task lands depends on what is free at that moment. What it was barred from does not.
    barred = dict(re.findall(r"node=([\w-]+)\S* (\S+)", "\n".join(slurm.history(run, "%k %x"))))
    assert [barred[name] for name in nodes] == [
        "rs01,ws01" if name.startswith("none-none") else "rr01,rs01,ws01" for name in nodes
    ]
    assert not {"rs01", "ws01"} & set(slurm.history(run, "%N"))


def test_the_lightest_tasks_may_use_rr_hosts(on_slurm, slurm):
    for host in ("gpu01", "gpu02"):
        occupy(slurm, host, leave=0)
    run = on_slurm.submit({"a": {"command": "true", "cpu": "none", "ram": "none"}}, engine=STUDIO)
    assert on_slurm.finish(run).nodes["a"].task(0).host == "rr01"


@pytest.mark.parametrize(
    ("resources", "message"),
    [
        ({"slots": 17}, "no host has 17 slots"),
        ({"memory": "1T"}, "no host has 1024G of memory"),
        ({"features": "cuda16g"}, "Did you mean 'cuda16G'?"),
        ({"gpus": 2, "exclude_hosts": "gpu02"}, "no host that is outside gpu02 has 2 GPUs"),
        ({"queue": "mian"}, "Did you mean 'main'?"),
    ],
)
def test_a_request_that_no_host_can_meet_queues_nothing(project, slurm, resources, message):
    project.pipeline({"fine": {"command": "true"}, "odd": {"command": "true", "resources": resources}})
    assert message in project.cli("pipeline.json", "--engine", "slurm", code=2).stderr
    assert slurm.queue() == []


def test_a_refusal_in_mid_submission_takes_everything_back(project, slurm):
    project.pipeline({"a": {"command": after("gate")}, "b": {"command": "true", "resources": {"licenses": "nuke"}}})
    assert "Invalid license" in project.cli("pipeline.json", "--engine", "slurm", code=3).stderr
    slurm.wait_until_empty()
    assert project.json("status")["state"] == "cancelled"


def test_one_array_per_node_joined_natively(on_slurm, slurm):
    nodes = {
        "a": {"command": "true", "chunks": 3, "priority": 5},
        "b": {"command": "true", "needs_each": "a"},
        "c": {"command": "true", "needs": "b", "options": {"directives": ["--mail-type=NONE"], "account": "film x"}},
    }
    on_slurm.submit(nodes, paused=True)
    jobs = {}
    for name, *columns in (line.split("|") for line in slurm.queue("%j|%F|%K|%E|%y|%a")):
        jobs.setdefault(name.split(".")[1], []).append(columns)
    assert jobs.keys() - {"guard"} == {"a", "b", "c", "follow-up"}
    a, b = jobs["a"][0][0], jobs["b"][0][0]
    assert [row[:4] for row in jobs["b"]] == [[b, index, f"aftercorr:{a}_*(unfulfilled)", "5"] for index in "012"]
    assert [row[2:] for row in jobs["c"]] == [[f"afterok:{b}_*(unfulfilled)", "5", "film x"]]


def test_pending_elements_are_told_apart(slurm, tmp_path):
    flags = ["--array=0-3", "--begin=now+3600", "--job-name=apart.1", "--output=/dev/null"]
    job = slurm.run("sbatch", "--parsable", *flags, "--wrap=true").strip()
    engine = SlurmEngine({})
    engine.resize(Target(job, [0]), 3)
    engine.hold([Target(job, [1])])
    rows = engine.query("apart", RunFolder(str(tmp_path)))
    seen = sorted((index, row.phase == "held", row.slots) for row in rows if row.id == job for index in row.elements)
    assert seen == [(0, False, 3), (1, True, 1), (2, False, 1), (3, False, 1)]


def occupy(slurm, host, leave):
    cpus = int(slurm.run("sinfo", "--noheader", f"--nodes={host}", "--format=%c")) - leave
    job = slurm.run(
        "sbatch", "--parsable", "-w", host, "-c", str(cpus), "-o", "/dev/null", "--wrap", "exec sleep 600"
    ).strip()
    eventually(lambda: f"{job} RUNNING" in slurm.queue("%i %T"))
    return job


ON_GPU01 = {"exclude_hosts": ["ws*", "r*", "gpu02"]}
ELASTIC = {"command": "echo {{ slots }} $SLURM_CPUS_ON_NODE", "cpu": "intensive", "resources": ON_GPU01}


@pytest.mark.parametrize(("free", "granted"), [(7, 4), (3, 3), (2, 2)])
def test_a_range_starts_at_once_with_what_is_free(on_slurm, slurm, free, granted):
    occupy(slurm, "gpu01", leave=free)
    run = on_slurm.submit({"a": ELASTIC}, engine=on_slurm.profile())
    assert slurm.history(run, "%j %c").count(f"pipeline.a.{run.id}.2 {granted}") == 1
    on_slurm.finish(run)
    assert run.log("a") == f"{granted} {granted}\n"


@pytest.mark.parametrize("link", ["needs", "needs_each"])
@pytest.mark.parametrize("busy_at_first", [True, False])
def test_a_deep_node_is_sized_when_it_becomes_ready(on_slurm, slurm, link, busy_at_first):
    blocker = occupy(slurm, "gpu01", leave=2) if busy_at_first else None
    first = {"command": after("gate"), "resources": {"exclude_hosts": "gpu01"}}
    run = on_slurm.submit({"first": first, "deep": {**ELASTIC, link: "first"}})
    if blocker:
        slurm.run("scancel", blocker)
        eventually(lambda: blocker not in slurm.queue("%i"))
    else:
        occupy(slurm, "gpu01", leave=2)
    on_slurm.open()
    assert on_slurm.finish(run).nodes["deep"].task(0).slots == (4 if busy_at_first else 2)


def test_a_grown_job_that_does_not_start_is_shrunk(on_slurm, slurm, wrap, monkeypatch):
    monkeypatch.setattr("submitter.cluster.follow_up_scheduling.GUARD_DELAY_S", 3)
    occupy(slurm, "gpu01", leave=2)
    wrap("sinfo", r"""real "$@" | sed 's#|6/2/0/8|#|0/8/0/8|#'; exit""")
    assert on_slurm.finish(on_slurm.submit({"a": ELASTIC})).nodes["a"].task(0).slots == 2


def test_2500_chunks_in_packs_take_few_jobs(on_slurm, slurm):
    run = on_slurm.submit({"a": {"command": TRACE, "chunks": 2500, "pack": 250}})
    on_slurm.finish(run)
    assert sorted(on_slurm.lines()) == sorted(f"a.{chunk}" for chunk in range(2500))
    assert len(slurm.history(run)) <= 20


def test_2500_unpacked_chunks_are_split_at_the_array_limit(project, monkeypatch):
    nodes = {"a": {"command": TRACE, "chunks": 2500}, "b": {"command": TRACE, "needs_each": "a"}}
    # In the shared cluster, these jobs' records would slow every later query.
    with Slurm() as slurm:
        bench = Bench(slurm.use(monkeypatch).site(), project.folder)
        run = bench.submit(nodes, paused=True)
        arrays = Counter(int(line.split()[0]) for line in slurm.queue("%F %K") if "N/A" not in line)
        assert [size for _, size in sorted(arrays.items())] == [1001, 1001, 498] * 2
        chunks, nodes = (0, 1000, 1001, 2002, 2499), run.status().nodes
        slurm.run("scontrol", "release", *(node.task(chunk).job for node in nodes.values() for chunk in chunks))
        bench.until(run, lambda status: status.counts["succeeded"] == 10)
        assert sorted(bench.lines()) == sorted(f"{name}.{chunk}" for name in "ab" for chunk in chunks)
        run.cancel()
        assert slurm.queue() == []


def test_one_run_survives_everything_with_submit_gone(project, monkeypatch):
    once = "echo $SUBMIT_NODE.$SUBMIT_CHUNK >> trace"
    script = "import time; x = bytearray(b'x') * (300 << 20); time.sleep(600 * ({{ memory_mb }} < 300))"
    hog = f'{sys.executable} -c "{script}"'
    project.pipeline(
        {
            "killed": {"command": f"[ $SUBMIT_ATTEMPT = 2 ] || {{ echo $PPID > runner; sleep 600; }}; {once}"},
            "hog": {"command": f"{hog}; {once}", "resources": {"memory": "200M"}},
            "list": {"command": f"{after('gate')}; seq 3 > {{{{ out }}}}/items; {once}", "needs": ["killed", "hog"]},
            "fan": {"command": once, "chunks": {"from": "{{ nodes.list.out }}/items"}},
            "each": {"command": once, "needs_each": "fan"},
        },
        defaults={"retries": 1},
    )
    with Slurm() as slurm:
        bench = Bench(slurm.use(monkeypatch).site(), project.folder)
        project.run("--engine", "slurm")
        run = project.latest()
        os.kill(int(eventually(lambda: project.lines("runner"))[0]), signal.SIGKILL)
        bench.until(run, lambda status: status.nodes["list"].state == "running")
        slurm.control("stop_controller")
        bench.open()
        eventually(lambda: "list.0" in project.lines())
        slurm.control("start_controller")
        status = bench.finish(run)
        assert sorted(project.lines()) == [
            "each.0",
            "each.1",
            "each.2",
            "fan.0",
            "fan.1",
            "fan.2",
            "hog.0",
            "killed.0",
            "list.0",
        ]
        assert [status.nodes[name].attempts(0)[0].reason for name in ("killed", "hog")] == ["lost", "out_of_memory"]
        eventually(lambda: not processes_in(project.folder), "the last process to end")


def test_a_lost_host_is_retried(on_slurm, slurm):
    run = on_slurm.submit(
        {
            "a": {
                "command": f"[ $SUBMIT_ATTEMPT = 2 ] || {after('gate')}",
                "retries": 1,
                # A range would leave a guard in the queue, which could go down with the host.
                "resources": {"slots": 1},
                "options": {"directives": ["--no-requeue"]},
            }
        }
    )
    host = running_task(on_slurm, run).host
    slurm.run("scontrol", "update", f"node={host}", "state=down", "reason=test")
    # Refused if the host has answered the controller meanwhile, which puts it back in service.
    with suppress(CalledProcessError):
        slurm.run("scontrol", "update", f"node={host}", "state=resume")
    assert on_slurm.finish(run).nodes["a"].attempts(0)[0].reason == "lost"


def test_a_job_cancelled_by_hand_stays_cancelled(on_slurm, slurm):
    run = on_slurm.submit({"a": {"command": after("gate"), "retries": 3}, "b": {"command": "true", "needs": "a"}})
    slurm.run("scancel", running_task(on_slurm, run).job)
    status = on_slurm.finish(run, "cancelled")
    assert (status.nodes["a"].task(0).attempts, status.nodes["b"].state) == (1, "blocked")
