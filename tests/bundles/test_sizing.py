"""How bundles deal with hours of work, on the model scheduler and its clock."""

import contextlib

import pytest

from submitter.store.run_state import RunState
from tests.cluster.bundle_simulation import BundleWorld
from tests.cluster.model_scheduler import KINDS
from tests.cluster.simulation import open_world


@contextlib.contextmanager
def calm_world(nodes, seconds, **settings):
    class CalmWorld(BundleWorld):
        poll_s, task_times_s = 5, (1,)

        def choose_settings(self):
            return settings

    nodes = {name: {"command": "x", "chunks": 1, "cpu": "none", "ram": "none", **node} for name, node in nodes.items()}
    with open_world(0, lambda _: nodes, KINDS["any link"], CalmWorld) as world:
        world.durations_s = seconds | {task: seconds.get(task[0], 0) for task in world.model.tasks}
        yield world


def bundles(world):
    return [job for job in RunState.load(world.folder).jobs.values() if job.kind == "bundle"]


def chain(first, **keys):
    return {f"s{i}": {"needs": [f"s{i - 1}" if i else first], **keys} for i in range(10)}


def test_a_full_bundle_does_not_ask_for_jobs_for_its_own_running_tasks():
    with calm_world({"a": {"chunks": 16}}, {"a": 1800}) as world:
        world.play()
        assert (len(bundles(world)), world.seen["runner advanced"]) == (1, 1)


@pytest.mark.parametrize(("max_jobs", "sizes"), [(1, [16]), (4, [16, 1])])
def test_narrow_work_moves_to_a_small_bundle_and_never_waits_for_a_long_task(max_jobs, sizes):
    nodes = {"long": {}, "wide": {"chunks": 15}, **chain("wide")}
    with calm_world(nodes, {"long": 3000, **dict.fromkeys(chain(""), 60)}, max_jobs=max_jobs) as world:
        world.play()
        assert ([job.slots for job in bundles(world)], world.ended_at["s9", 0] < 1000) == (sizes, True)


def test_a_few_tasks_that_wait_behind_long_ones_get_a_further_bundle():
    with calm_world({"first": {}, "a": {"chunks": 17, "needs": ["first"]}}, {"a": 2000}) as world:
        world.play()
        assert ([job.slots for job in bundles(world)], max(world.ended_at.values()) < 2200) == ([16, 1], True)


def test_once_tasks_have_outlasted_a_bundle_their_siblings_get_jobs_of_their_own():
    with calm_world({"a": {"chunks": 12}}, {"a": 1500}, slots=4, max_jobs=1, time="10m") as world:
        world.play()
        assert (world.seen["interrupted"], world.seen["succeeded"], len(bundles(world))) == (4, 12, 1)


def test_no_task_is_cut_short_once_its_siblings_have_shown_their_length():
    with calm_world({"a": {"chunks": 4}}, {"a": 250}, slots=1, max_jobs=1, time="10m") as world:
        world.play()
        assert (world.seen["interrupted"], len(bundles(world))) == (0, 2)


def test_bundles_that_fail_to_start_one_after_another_are_given_up():
    def fails(element):
        element.not_before = world.now + 100 * (element.request.number % 7)
        yield
        return 1

    with calm_world({"a": {"chunks": 64}}, {}) as world:
        world.bundle = fails
        world.play()
        assert (len(bundles(world)) <= 6, len(world.succeeded)) == (True, 64)


def test_the_bundles_of_a_failed_run_are_not_submitted_for_blocked_work():
    with calm_world({"a": {}, "b": {"chunks": 200, "needs": ["a"]}}, {}) as world:
        world.failure_rate = 1
        world.play()
        assert (RunState.load(world.folder).closed, len(bundles(world))) == ("failed", 1)
