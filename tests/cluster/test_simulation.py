from collections import Counter

import pytest

from submitter.bundle import claims
from submitter.bundle import dispatch as bundle_dispatch
from submitter.cluster import advance, bad_hosts, outcomes, scheduler_client
from submitter.cluster.bundles import BundleJudge
from submitter.cluster.follow_up_scheduling import FollowUpTrigger
from submitter.planning.program import join_words
from submitter.runner import element
from submitter.store import fan_outs, left_out, retries, task_values
from submitter.store.controls import confirm_skips
from submitter.store.creation import draft_run
from submitter.store.node_state import NodeState
from submitter.store.run_state import RunState

from . import bundle_simulation, control_simulation, simulation
from .model_scheduler import KINDS, ModelScheduler
from .pipelines import item_pipeline, unpacked_pipeline
from .simulation import FAULTS, open_world, simulate

COMMON_FAULTS = set(FAULTS) - {"refused relink"}
on_each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@pytest.mark.slow
def test_the_promises_hold_under_every_fault():
    injected = sum(map(simulate, range(500)), Counter())
    assert all(injected[fault] > 20 for fault in COMMON_FAULTS), injected
    assert injected["bad host found"] and injected["relinked"] > 20 and injected["runner advanced"] > 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "bug", "complaint"),
    [
        (element.Element, "_unsucceeded", lambda *_: set(), "started before its prerequisites"),
        (
            outcomes._EndedElement,
            "is_fully_known",
            lambda *_: True,
            "was redone|had retries left|not that of its tasks",
        ),
        (scheduler_client, "bind", lambda folder, job, found: found, "was redone|runs twice|too many|stalled"),
        (scheduler_client.SchedulerClient, "_count_fitting", lambda _, new, cap: len(new), "went past max_queued"),
        (
            ModelScheduler,
            "why_hidden",
            lambda *_: None,
            "although its job lives|was redone|runs twice|too many|left in the queue",
        ),
        (element.Element, "is_revoked", lambda _: False, "runs twice|outlived"),
        (element.Element, "_take_over", lambda _, earlier: earlier, "runs twice|was redone"),
        (bad_hosts.HostRecord, "to_avoid", lambda *_, **__: [], "went back|known to be bad"),
    ],
    ids=[
        "trusts the scheduler",
        "allows no grace",
        "does not fence an unknown outcome",
        "ignores the cap",
        "takes absence for evidence",
        "a runner outlives its job",
        "a requeued job does not wait",
        "ignores failed hosts",
    ],
)
def test_the_simulation_catches_a_planted_bug(monkeypatch, owner, name, bug, complaint):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(500):
            simulate(seed)


@pytest.mark.slow
def test_the_promises_hold_for_items_skips_and_allowed_failures():
    seen = sum((simulate(seed, item_pipeline) for seed in range(100)), Counter())
    states = ("skipped", "allowed", "checkpointed", "timeout", "batch", "written table", "shortened outs")
    assert all(seen[name] > 5 for name in (*COMMON_FAULTS, *states)), seen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "bug", "complaint"),
    [
        (element.Awaited, "partners_of", lambda *_: [], "started before its prerequisites"),
        (left_out, "_skipped_chunks", lambda _, node: filter(node.was_told_to_skip, range(node.total)), "is skipped"),
        (left_out, "_allowance", lambda node: node.total, "before its prerequisites|not that of its tasks"),
        (task_values, "join_words", lambda words: join_words(words[::-1]), "wrong folders"),
        (retries, "UNCOUNTED_REASONS", (None, "interrupted", "preempted", "skipped"), "retries left|before its"),
    ],
    ids=["ignores partners", "does not pass a skip on", "allows too much", "reverses outs", "counts a checkpoint"],
)
def test_the_simulation_catches_a_planted_bug_with_items(monkeypatch, owner, name, bug, complaint):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(100):
            simulate(seed, item_pipeline)


def test_a_job_is_not_left_waiting_for_a_retry_that_a_full_queue_has_no_room_for():
    assert simulate(1230)["lost reply"]


@pytest.mark.parametrize("seed", [4895, 19365])
def test_a_resume_does_not_revive_a_task_that_a_bundle_has_just_gone_on_without(seed):
    assert bundle_simulation.simulate(seed)["colleague"]


@pytest.mark.slow
def test_the_promises_hold_with_bundles():
    seen = sum(map(bundle_simulation.simulate, range(200)), Counter())
    states = ("several bundles", "cut short", "unbundled", "killed worker", "hung host", "preemption", "out_of_memory")
    assert all(seen[name] > 5 for name in states), seen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "bug", "complaint"),
    [
        (claims.ClaimLog, "append", lambda *_, **__: True, "runs twice|was redone|too many|max_parallel"),
        (BundleJudge, "_has_waited", lambda *_: True, "runs twice|was redone|too many"),
        (bundle_dispatch, "is_between_attempts", lambda *_: True, "runs twice|was redone|too many"),
        (FollowUpTrigger, "is_served", lambda *_: True, "stalled"),
    ],
    ids=["claims nothing", "allows no grace", "takes a running task", "keeps any follow-up"],
)
def test_the_simulation_catches_a_planted_bug_with_bundles(monkeypatch, owner, name, bug, complaint):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(300):
            bundle_simulation.simulate(seed)


@on_each_kind
def test_a_throttled_node_and_its_partners_go_through_in_waves(kind):
    nodes = {
        "a": {"command": "x", "chunks": 130},
        "b": {"command": "x", "chunks": 130, "needs_each": ["a"], "max_parallel": 2},
        "c": {"command": "x", "chunks": 130, "needs_each": ["b"]},
    }
    with open_world(0, lambda _: nodes, kind) as world:
        world.play()
        sizes = [len(job.elements) for job in RunState.load(world.folder).work_jobs() if job.node == 1]
        assert len(world.succeeded) == 390
        assert max(sizes) <= 100 or kind.dependencies == "batch"


def variants(samples, **keys):
    """Returns what makes a pipeline that maps each sample, calls it on three chromosomes, and joins those."""
    nodes = {
        "map": {"chunks": {"table": [{"sample": f"s{index}"} for index in range(samples)]}, **keys},
        "call": {"chunks": {"each": "map", "matrix": {"chrom": ["1", "2", "3"]}}},
        "filter": {"chunks": {"each": "call"}},
        "join": {"chunks": {"group": "filter", "by": ["sample"]}},
    }
    return lambda _: {name: {"command": "x", **node} for name, node in nodes.items()}


@on_each_kind
@pytest.mark.parametrize("slow", ["map", "call", "filter"])
@pytest.mark.parametrize("keys", [{}, {"when": "ask", "allow_failures": 1}], ids=["certain", "may be left out"])
def test_a_ready_chunk_does_not_wait_for_an_unrelated_one(kind, slow, keys):
    with open_world(0, variants(4, **keys), kind) as world:
        world.skip_rate = 0
        assert world.play_with_straggler((slow, 1)) == []
        assert (slow, 1) in world.succeeded


@pytest.mark.slow
@on_each_kind
def test_no_chunk_of_a_random_pipeline_waits_for_an_unrelated_one(kind):
    for seed in range(8):
        with open_world(seed, unpacked_pipeline, kind) as world:
            assert not world.model.tasks or world.play_with_straggler(world.rng.choice(world.model.tasks)) == []


@pytest.mark.slow
@on_each_kind
def test_the_number_of_jobs_does_not_grow_with_the_chunks(kind):
    def count_jobs(samples):
        with open_world(0, variants(samples), kind) as world:
            world.durations_s = {task: world.rng.uniform(30, 120) for task in world.model.tasks}
            world.play()
            return len(RunState.load(world.folder).jobs)

    assert count_jobs(200 if kind is KINDS["any link"] else 50) <= 1.5 * count_jobs(10)


@on_each_kind
def test_a_run_that_waits_an_hour_for_its_turn_queues_few_jobs(kind, monkeypatch):
    def draft_in_turn(plan, *arguments):
        return draft_run(plan, *arguments, turns={plan.nodes[0].key: ["another"]})

    monkeypatch.setattr(simulation, "draft_run", draft_in_turn)
    monkeypatch.setattr(
        fan_outs, "expand", lambda *arguments, real=fan_outs.expand: world.now > 3600 and real(*arguments)
    )
    with open_world(0, lambda _: {"a": {"command": "x", "chunks": 1}}, kind) as world:
        world.play()
        state = RunState.load(world.folder)
        assert state.closed == "succeeded"
        assert 3600 < world.now < 1.5 * 3600
        assert sum(job.kind == "follow-up" for job in state.jobs.values()) < 25


@pytest.mark.parametrize("chunks", [{"from": "list4"}, {"table": "{{ nodes.first.out }}/rows4.csv"}])
def test_a_skipped_fan_out_needs_no_matching_count(chunks):
    nodes = {
        "first": {"command": "x", "chunks": 4},
        "fan": {"command": "x", "chunks": chunks, "needs": ["first"], "when": False},
        "last": {"command": "x", "chunks": 4, "needs_each": ["fan"]},
    }
    with open_world(0, lambda _: nodes, KINDS["any link"]) as world:
        world.play()
        assert RunState.load(world.folder).closed == "succeeded"


@pytest.mark.slow
def test_the_promises_hold_while_two_people_retry_skip_and_update():
    seen = sum(map(control_simulation.simulate, range(120)), Counter())
    states = ("two at once", "ended to skip", "ended to retry", "skip too late", "new memory", "retry command")
    assert all(seen[name] > 2 for name in states), seen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "bug", "complaint"),
    [
        (
            advance,
            "confirm_skips",
            lambda state, _: confirm_skips(state, ()),
            "before its|is skipped|outlived|was lost",
        ),
        (NodeState, "was_updated_since", lambda *_: False, "did not get its new memory"),
        (claims.ClaimLog, "open_after", lambda *_: set(), "runs twice|was redone|is skipped|gone on without"),
    ],
    ids=["goes on before a skipped task has ended", "leaves a queued job as it is", "overlooks a bundle's claims"],
)
def test_the_simulation_catches_a_planted_bug_with_controls(monkeypatch, owner, name, bug, complaint):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(400):
            control_simulation.simulate(seed)
