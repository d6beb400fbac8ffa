"""Recorded and random graphs, through the real engines."""

import random

import pytest

from submitter import Pipeline
from submitter.testing import Bench
from tests.helpers import recorded_workflow


def check_order(status, nodes):
    for name, node in nodes.items():
        for task in (task for task in status.nodes[name].tasks if task.started):
            before = [other for parent in node.get("needs", ()) for other in status.nodes[parent].tasks]
            before += [status.nodes[parent].tasks[task.chunk] for parent in node.get("needs_each", ())]
            assert all(other.state == "succeeded" and other.ended <= task.started for other in before)


@pytest.mark.parametrize(
    "name", ["1000genome-chameleon-8ch-250k-001", "montage-chameleon-2mass-005d-001", "sarek-dirt02-001"]
)
def test_recorded_workflows_run_in_order(project, shared_data, name):
    nodes = recorded_workflow(shared_data("workflows") / f"{name}.json")
    check_order(Pipeline.load(project.pipeline(nodes)).run(slots=4).check(), nodes)


@pytest.mark.cluster
def test_the_smallest_recorded_workflow_runs_in_order_on_slurm(project, shared_data, slurm):
    nodes = min(map(recorded_workflow, shared_data("workflows").glob("*.json")), key=len)
    bench = Bench(slurm.site(), project.folder)
    check_order(bench.finish(bench.submit(nodes)), nodes)


def random_graph(rng):
    """The nodes, and the state that each task must end in."""
    nodes, expected, sound = {}, {}, {}
    for name in (f"n{index}" for index in range(rng.randint(2, 14))):
        count = rng.choice([0, 1, 1, 3, 3, 3])
        parents = rng.sample(sorted(nodes), min(len(nodes), rng.randint(0, 3)))
        each = [parent for parent in parents if nodes[parent]["chunks"] == count and rng.random() < 0.7]
        needs = [parent for parent in parents if parent not in each]
        failing = [chunk for chunk in range(count) if rng.random() < 0.12]
        command = f"echo {name}.$SUBMIT_CHUNK >> trace; [[ '{failing}' != *$SUBMIT_CHUNK* ]]"
        nodes[name] = {
            "command": command,
            "chunks": count,
            "needs": needs,
            "needs_each": each,
            "pack": rng.choice([1, 1, 2]),
        }
        reachable = all(sound[parent] for parent in (needs if count else parents))
        expected[name] = [
            ("failed" if chunk in failing else "succeeded")
            if reachable and all(expected[parent][chunk] == "succeeded" for parent in each)
            else "blocked"
            for chunk in range(count)
        ]
        sound[name] = reachable and set(expected[name]) <= {"succeeded"}
    return dict(rng.sample(sorted(nodes.items()), len(nodes))), expected


def check_random_graph(project, seed, **options):
    nodes, expected = random_graph(random.Random(seed))
    status = Pipeline.load(project.pipeline(nodes)).run(warn=lambda _: None, **options)
    assert {name: node.states for name, node in status.nodes.items()} == expected
    ran = [f"{name}.{chunk}" for name in expected for chunk, state in enumerate(expected[name]) if state != "blocked"]
    assert project.take_trace() == sorted(ran)
    assert status.state == ("failed" if status.failures() else "succeeded")
    check_order(status, nodes)


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_with_random_failures(project, seed):
    check_random_graph(project, seed, slots=1 + seed % 4)


@pytest.mark.cluster
@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_with_random_failures_on_slurm(project, slurm, seed):
    check_random_graph(project, seed, engine=Bench(slurm.site(), project.folder).profile())
    assert slurm.queue() == []
