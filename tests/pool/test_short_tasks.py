"""Short chunks reach a worker several at a time. Nothing but the speed may show it."""

from submitter import Pipeline
from submitter.api import frozen_plan
from submitter.engine import Machine
from submitter.pool.dispatch import Dispatcher
from submitter.runner.journal import Attempt
from submitter.runs.creation import draft_run
from submitter.testing import eventually

SHORT = Attempt(1, started=1.0, ended=1.001)


def test_followers_are_held_for_one_worker_until_it_gives_them_back(tmp_path):
    pipeline = Pipeline.from_dict({"nodes": {"a": {"command": "true", "chunks": 20}}}, folder=tmp_path)
    state = draft_run(frozen_plan(pipeline), str(tmp_path), "", {}).state
    dispatcher = Dispatcher(state, Machine(1, 4096))
    (first,) = dispatcher.assignments()
    assert not first.followers
    dispatcher.finish(first, SHORT)
    (second,) = dispatcher.assignments()
    assert (second.chunk, second.followers) == (1, [2, 3, 4, 5])
    dispatcher.rebuild()
    slow = dispatcher.pass_on(second, [SHORT, SHORT])
    assert (slow.chunk, sorted(state.nodes[0].results)) == (3, [0, 1, 2])
    order = []
    while slow:
        dispatcher.finish(slow, SHORT._replace(ended=2.0))
        order.append(slow.chunk)
        slow = next(dispatcher.assignments(), None)
    assert order == list(range(3, 20))


def script(project, case):
    project.write("task", f"#!/bin/sh\necho $1 >> trace\ncase $1.$SUBMIT_ATTEMPT in {case} esac").chmod(0o755)
    return "./task {{ chunk.index }}"


def test_a_long_task_among_short_ones_holds_no_other_back(project):
    project.pipeline(
        {"a": {"command": script(project, "40.1) until [ -e gate ]; do sleep 0.05; done;;"), "chunks": 300}}
    )
    submit = project.start("pipeline.json", "--slots=2")
    eventually(lambda: len(project.lines()) == 300, "all the others")
    project.write("gate", "")
    assert (submit.wait(), sorted(map(int, project.lines()))) == (0, list(range(300)))


def test_a_failure_and_a_killed_worker_among_short_tasks_cost_one_chunk_each(project):
    command = script(project, "40.1) exit 3;; 90.1) kill -9 $PPID; exec sleep 600;;")
    project.pipeline({"a": {"command": command, "chunks": 300, "retries": 1}})
    project.run("--slots=2")
    node = project.latest().status().nodes["a"]
    assert {task.chunk: node.attempts(task.chunk)[0].reason for task in node.tasks if task.attempts > 1} == {
        40: "exit",
        90: "lost",
    }
    assert sorted(map(int, project.lines())) == sorted([*range(300), 40, 90])
