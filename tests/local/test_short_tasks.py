"""Short tasks reach a worker several at a time. Nothing but the speed may show it."""

import pytest

from submitter import Pipeline
from submitter.api.pipeline import frozen_plan
from submitter.engine import Machine
from submitter.local.dispatch import Dispatcher
from submitter.store.creation import draft_run
from submitter.store.journal import Attempt
from submitter.testing import eventually

SHORT = Attempt(1, started=1.0, ended=1.001)


def test_next_tasks_are_held_for_one_worker_until_it_gives_them_back(tmp_path):
    pipeline = Pipeline.from_dict({"nodes": {"a": {"command": "true", "chunks": 20}}}, folder=tmp_path)
    state = draft_run(frozen_plan(pipeline), str(tmp_path), "", {}).state
    dispatcher = Dispatcher(state, Machine(1, 4096))
    (first,) = dispatcher.assignments()
    assert not first.next_tasks
    dispatcher.finish(first, SHORT)
    (second,) = dispatcher.assignments()
    assert (second.chunk, second.next_tasks) == (1, [(0, 2), (0, 3), (0, 4), (0, 5)])
    dispatcher.rebuild()
    slow = dispatcher.record_progress(second, [SHORT, SHORT])
    assert (slow.chunk, sorted(state.nodes[0].results)) == (3, [0, 1, 2])
    order = []
    while slow:
        dispatcher.finish(slow, SHORT._replace(ended=2.0))
        order.append(slow.chunk)
        slow = next(dispatcher.assignments(), None)
    assert order == list(range(3, 20))


@pytest.mark.parametrize(
    ("keys", "followers"),
    [({}, [2, 3, 4, 5]), ({"ram": "intensive"}, [2]), ({"chunks": 2}, [2]), ({"priority": -1}, [])],
)
def test_only_like_nodes_follow_each_other(tmp_path, keys, followers):
    nodes = {str(number): {"command": "true", **(keys if number == 3 else {})} for number in range(20)}
    state = draft_run(frozen_plan(Pipeline.from_dict({"nodes": nodes}, folder=tmp_path)), str(tmp_path), "", {}).state
    dispatcher = Dispatcher(state, Machine(1, 4096))
    dispatcher.finish(next(dispatcher.assignments()), SHORT)
    assert [node for node, _ in next(dispatcher.assignments()).next_tasks] == followers


@pytest.fixture(params=["chunks", "nodes"])
def short_tasks(request, project):
    """Writes a pipeline of 300 tasks, with a `case` over each one's number and attempt."""

    def write(case):
        project.write("task", f"#!/bin/sh\necho $1 >> trace\ncase $1.$SUBMIT_ATTEMPT in {case} esac").chmod(0o755)
        nodes = {str(number): {"command": f"./task {number}"} for number in range(300)}
        chunks = {"a": {"command": "./task {{ chunk.index }}", "chunks": 300}}
        project.pipeline(nodes if request.param == "nodes" else chunks, defaults={"retries": 1})

    return write


def test_a_long_task_among_short_ones_holds_no_other_back(project, short_tasks):
    short_tasks("40.1) until [ -e gate ]; do sleep 0.05; done;;")
    project.run("--slots=2", "--detach")
    eventually(lambda: len(project.lines()) == 300, "all the others")
    project.write("gate", "")
    assert (project.json("wait")["state"], sorted(map(int, project.lines()))) == ("succeeded", list(range(300)))


def test_a_failure_and_a_killed_worker_among_short_tasks_cost_one_attempt_each(project, short_tasks):
    short_tasks("40.1) exit 3;; 90.1) kill -9 $PPID; exec sleep 600;;")
    project.run("--slots=2")
    nodes = project.latest().status().nodes.values()
    reasons = [node.attempts(task.chunk)[0].reason for node in nodes for task in node.tasks]
    assert {number: reason for number, reason in enumerate(reasons) if reason} == {40: "exit", 90: "lost"}
    assert sorted(map(int, project.lines())) == sorted([*range(300), 40, 90])
