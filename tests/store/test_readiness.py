"""The one rule for "ready". When `readiness` changes what a chunk waits for or what is done, scheduling follows."""

import random

import pytest

from submitter import Pipeline, Status
from submitter.api.pipeline import frozen_plan
from submitter.cluster import job_choice
from submitter.cluster.job_requests import JobRequests
from submitter.cluster.scheduler_client import Queue
from submitter.engine import Machine
from submitter.local import dispatch
from submitter.local.dispatch import Dispatcher
from submitter.store import readiness
from submitter.store.creation import draft_run
from submitter.store.driver import Activity
from submitter.store.journal import Attempt
from submitter.store.readiness import ChunkDependency, Dependencies, Readiness
from submitter.store.retries import has_failed_for_good
from submitter.views.explain import Explainer
from submitter_plugins.engines.slurm import SlurmEngine
from tests.cluster.simulation import World, simulate

SUCCESS = Attempt(1, started=1.0, ended=2.0, exit_code=0)
FAILURE = SUCCESS._replace(exit_code=1, reason="exit")
KINDS = {
    "same chunk": lambda chunk: [chunk],
    "one to many": lambda chunk: [chunk // 2],
    "many to one": lambda chunk: range(chunk + 1),
}


@pytest.fixture(params=KINDS)
def awaited(request, monkeypatch):
    """Makes `needs_each` stand for another kind of dependency, and returns the chunks that a chunk waits for."""
    mapping, built_in = KINDS[request.param], readiness.dependencies

    class Mapped(ChunkDependency):
        def __init__(self, node, total):
            super().__init__(node)
            self.total = total

        def prerequisites(self, chunk):
            return mapping(chunk)

        def dependents(self, prerequisite):
            return [chunk for chunk in range(self.total) if prerequisite in mapping(chunk)]

    def dependencies(node):
        on_nodes, on_chunks = built_in(node)
        return Dependencies(on_nodes, [Mapped(each.node, node.total) for each in on_chunks])

    if request.param != "same chunk":
        monkeypatch.setattr(readiness, "dependencies", dependencies)
    return mapping


def state_of(folder, **nodes):
    pipeline = Pipeline.from_dict(
        {"nodes": {name: {"command": "true", **nodes[name]} for name in nodes}}, folder=folder
    )
    return draft_run(frozen_plan(pipeline), str(folder), "", {}).state


def test_status_and_explain_follow_the_dependency(tmp_path, awaited):
    state = state_of(tmp_path, a={"chunks": 6}, b={"needs_each": "a"}, c={"needs": "b"})
    state.nodes[0].record(0, SUCCESS)
    state.nodes[0].record(2, FAILURE)
    expected = ["blocked" if 2 in awaited(c) else "queued" if set(awaited(c)) == {0} else "waiting" for c in range(6)]
    assert {"blocked", "queued", "waiting"} == set(expected)
    status, explainer = Status(state, Activity(driven=True)), Explainer(state, Activity(driven=True))
    assert (status.nodes["b"].states, status.nodes["c"].states) == (expected, ["blocked"])
    assert explainer.node(1, [expected.index("blocked")]).endswith("is blocked: a[2] failed.")
    assert explainer.node(1, [expected.index("waiting")]).endswith(
        ("waits for a[1].", "waits for the same chunk of a.")
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_local_engine_starts_a_chunk_as_soon_as_it_is_ready(tmp_path, awaited, seed):
    state = state_of(tmp_path, a={"chunks": 6}, b={"needs_each": "a"})
    dispatcher, rng = Dispatcher(state, Machine(64, 1 << 20)), random.Random(seed)
    running, started = list(dispatcher.assignments()), []
    while running:
        dispatcher.finish(running.pop(rng.randrange(len(running))), SUCCESS)
        for assignment in dispatcher.assignments():
            running.append(assignment)
            started.append(assignment.chunk)
        assert sorted(started) == [c for c in range(6) if state.nodes[0].results.keys() >= set(awaited(c))]
    assert Readiness(state).final_state() == "succeeded"


@pytest.mark.slow
def test_a_cluster_run_keeps_its_promises(monkeypatch, awaited):
    monkeypatch.setattr(World, "partners", staticmethod(awaited))
    assert sum(simulate(seed).total() for seed in range(150)) > 100


def test_dependents_go_on_after_another_way_of_being_done(tmp_path, monkeypatch):
    def done_or_failed(node):
        return node.results.keys() | {chunk for chunk in node.running_or_failed if has_failed_for_good(node, chunk)}

    for module in (readiness, dispatch, job_choice):
        monkeypatch.setattr(module, "done_chunks", done_or_failed)
    state = state_of(tmp_path, a={"chunks": 2}, each={"needs_each": "a"}, whole={"needs": "a"})
    dispatcher = Dispatcher(state, Machine(64, 1 << 20))
    for assignment, attempt in zip(list(dispatcher.assignments()), (SUCCESS, FAILURE), strict=True):
        dispatcher.finish(assignment, attempt)
    requests = JobRequests(state, SlurmEngine({}), offline=True)
    chosen = job_choice.JobChooser(state, Queue(state, ()), requests, 1).choose().new
    assert [(new.job.node, new.job.chunks, new.awaited) for new in chosen] == [(1, "0-1", []), (2, "0", [])]
    for assignment in list(dispatcher.assignments()):
        dispatcher.finish(assignment, SUCCESS)
    assert Readiness(state).final_state() == "succeeded"


def test_a_pack_hides_its_failures_for_a_dependent_whose_chunks_are_not_known_yet(tmp_path):
    fan_out = {"chunks": {"from": "{{ nodes.find.out }}/items"}}
    state = state_of(tmp_path, a={"chunks": 2, "pack": 2}, find={}, fan=fan_out, c={"needs_each": ["fan", "a"]})
    requests = JobRequests(state, SlurmEngine({}), offline=True)
    chosen = job_choice.JobChooser(state, Queue(state, ()), requests, 1).choose().new
    assert [(new.job.node, new.hides_failures) for new in chosen] == [(0, True), (1, False)]


def test_a_chunk_with_a_result_is_not_blocked_by_a_prerequisite_that_was_judged_lost(tmp_path):
    state = state_of(tmp_path, a={"chunks": 2}, b={"needs_each": "a"})
    for position, chunk, attempt in ((0, 0, FAILURE._replace(reason="lost")), (1, 0, SUCCESS), (0, 1, SUCCESS)):
        state.nodes[position].record(chunk, attempt)
    assert Status(state, Activity(driven=True)).nodes["b"].states == ["succeeded", "queued"]
    assert Readiness(state).final_state() is None


def test_a_million_chunks_stay_ranges(tmp_path):
    state = state_of(tmp_path, a={}, b={"needs": "a", "chunks": 1_000_000})
    state.nodes[0].record(0, FAILURE)
    assert Readiness(state).failures[1].blocked == range(1_000_000)
    rule = Readiness(state)
    state.nodes[0].record(0, SUCCESS._replace(number=2))
    assert rule.mark_done(0, 0) == [(1, range(1_000_000))]


def test_a_node_with_no_chunks_passes_its_prerequisites_on(tmp_path):
    state = state_of(tmp_path, a={}, none={"needs": "a", "chunks": 0}, also={"needs_each": "none"}, b={"needs": "also"})
    rule = Readiness(state)
    assert (rule.unmet_nodes(3), list(rule.ready(3, [0]))) == ([2], [])
    state.nodes[0].record(0, SUCCESS)
    assert [position for position, chunks in rule.mark_done(0, 0) if chunks] == [3]
