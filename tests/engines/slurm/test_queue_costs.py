"""How many jobs, and how many waits in the queue, a run without bundles costs on real Slurm."""

import pytest

from submitter.testing import TRACE, Bench, after
from tests.clusters.slurm import Slurm

pytestmark = pytest.mark.cluster
FLAKY = f"{TRACE}; [ $SUBMIT_ATTEMPT = 2 ]"


def chain(length, command, **keys):
    return {f"n{i}": {"command": command(i), "needs": [f"n{i - 1}"] if i else [], **keys} for i in range(length)}


def names(slurm, run, *states):
    """What each array element that the run ever had was for, or each that ended in one of these states."""
    rows = (line.split() for line in slurm.history(run, "%j %T"))
    return [name.split(".")[1] for name, state in rows if not states or state in states]


def test_a_healthy_chain_needs_few_helper_jobs_even_when_jobs_start_late(project, monkeypatch):
    prolog = project.folder.parent / "prolog"
    prolog.write_text("#!/bin/sh\nsleep 2\n")
    prolog.chmod(0o755)
    with Slurm(EXTRA_CONF=f"PrologSlurmctld={prolog}") as slurm:
        bench = Bench(slurm.use(monkeypatch).site(), project.folder)
        run = bench.submit(chain(10, lambda _: "sleep 4"))
        status = bench.finish(run)
        assert len(slurm.history(run)) <= 14, names(slurm, run)
        assert [node.task(0).slots for node in status.nodes.values()] == [2] * 10
        run = bench.submit(chain(3, lambda _: "true"))
        bench.finish(run)
        assert "With `--bundle`, many tasks share one job" in project.cli("report").stdout


def test_failures_in_a_long_chain_resubmit_nothing_else(on_slurm, slurm):
    nodes = chain(60, lambda i: FLAKY if i % 10 == 4 else TRACE, retries=1)
    run = on_slurm.submit(nodes, engine=on_slurm.profile(elastic=False))
    on_slurm.until(run, lambda status: status.nodes["n30"].state == "succeeded")
    on_slurm.finish(run)
    assert on_slurm.lines() == [f"n{i}.0" for i in range(60) for _ in range(1 + (i % 10 == 4))]
    jobs = names(slurm, run)
    assert (sum(name.startswith("n") for name in jobs), len(jobs) <= 120) == (66, True)


@pytest.mark.parametrize("first", ["retry", "fan-out"])
def test_a_retry_or_a_fan_out_is_submitted_by_the_job_before_it(on_slurm, slurm, first):
    nodes = {"a": {"command": FLAKY, "retries": 1}, "b": {"command": after("gate"), "needs": ["a"]}}
    if first == "fan-out":
        nodes["a"]["command"] = "echo x > {{ out }}/items"
        nodes["b"]["chunks"] = {"from": "{{ nodes.a.out }}/items"}
    run = on_slurm.submit(nodes, engine=on_slurm.profile(elastic=False))
    on_slurm.until(run, lambda status: status.nodes["b"].state == "running")
    assert set(names(slurm, run, "COMPLETED", "FAILED", "RUNNING")) == {"a", "b"}
    on_slurm.open()
    on_slurm.finish(run)


def test_only_the_partner_of_a_failed_chunk_is_relinked(on_slurm, slurm):
    nodes = {
        "a": {"command": f"{TRACE}; [ $SUBMIT_CHUNK != 1 -o $SUBMIT_ATTEMPT = 2 ]", "chunks": 3, "retries": 1},
        "b": {"command": TRACE, "needs_each": ["a"]},
        "c": {"command": TRACE, "needs_each": ["b"]},
        "d": {"command": TRACE, "needs": ["c"]},
    }
    run = on_slurm.submit(nodes)
    on_slurm.finish(run)
    assert [names(slurm, run).count(name) for name in nodes] == [4, 3, 3, 1]
    assert [line for line in on_slurm.lines() if line.endswith(".1")] == ["a.1", "a.1", "b.1", "c.1"]


def test_the_dependents_of_a_killed_runner_stay_queued_for_its_retry(on_slurm, slurm):
    nodes = chain(4, lambda i: TRACE if i else "[ $SUBMIT_ATTEMPT = 2 ] || kill -9 $PPID", retries=1)
    run = on_slurm.submit(nodes)
    on_slurm.finish(run)
    assert [names(slurm, run).count(name) for name in nodes] == [2, 1, 1, 1]


def test_max_parallel_keeps_the_queue_short(on_slurm, slurm):
    run = on_slurm.submit({"a": {"command": after("gate"), "chunks": 1_000_000, "max_parallel": 2}})
    assert 4 <= names(slurm, run).count("a") <= 100
    run.cancel()
