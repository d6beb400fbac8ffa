"""Python functions as tasks."""

import os
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest

from submitter import InputError, Pipeline, RunFailed
from tests.helpers import processes_in

SCRIPT = """
from submitter import Pipeline
import helper
SCALE = 2
def fit(lr, epochs):
    open("trace", "a").write(f"fit {lr}\\n")
    return SCALE * helper.twice(lr) * epochs
def pick(scores):
    open("trace", "a").write("pick\\n")
    return max(scores)
pipeline = Pipeline("sweep")
scores = pipeline.map(fit, matrix={"lr": [1, 2]}, args={"epochs": 5})
best = pipeline.call(pick, args={"scores": scores})
print(pipeline.submit().result(best))
"""


@pytest.fixture
def pipeline(project):
    return Pipeline("sweep", folder=project.folder, defaults={"cpu": "none", "ram": "none"})


def test_editing_a_function_or_what_it_uses_runs_it_again(project):
    def play(script, helper="def twice(x): return 2 * x"):
        project.write("sweep.py", script), project.write("helper.py", helper)
        done = subprocess.run([sys.executable, "-B", "sweep.py"], cwd=project.folder, capture_output=True, text=True)
        project.latest().wait()
        return done.stdout.strip() or done.stderr, project.take_trace()

    everything = ["fit 1", "fit 2", "pick"]
    assert play(SCRIPT) == ("40", everything)
    assert play("# A comment.\n" + SCRIPT) == ("40", [])
    assert play(SCRIPT.replace("max(", "min(")) == ("20", ["pick"])
    assert play(SCRIPT.replace("[1, 2]", "[3, 1, 2]")) == ("60", ["fit 3", "pick"])
    assert play(SCRIPT.replace("SCALE = 2", "SCALE = 3")) == ("60", everything)
    assert play(SCRIPT, "def twice(x): return 20 * x") == ("400", everything)


def test_values_keep_their_types_and_a_tables_cells_are_text(project, pipeline):
    values = [1, "1.0", 1e-3, None, True, (1, 2), Fraction(1, 3), Path("a/b"), float("inf")]
    args = {"data": {1: {b"x"}}, "text": "{{ not ours }}", "folder": "{{ chunk.index }}"}
    typed = pipeline.map(lambda x, **given: (x, given), name="typed", matrix={"x": values}, args=args)
    rows = pipeline.map(lambda n: n, name="rows", table=project.write("t.csv", "N,unused\n007,x\n"))
    items = pipeline.map(abs, [-1, -1, 2])
    numbers = pipeline.map(lambda n: n, name="numbers", count=2)
    run = pipeline.submit()
    assert run.result(typed) == [(x, {**args, "folder": str(index)}) for index, x in enumerate(values)]
    assert [type(x) for x, _ in run.result(typed)] == list(map(type, values))
    assert (run.result(rows), run.result(items), run.result(numbers), run.result("abs@2")) == (
        ["007"],
        [1, 1, 2],
        [0, 1],
        2,
    )
    run.wait()


def test_a_node_as_an_argument_is_the_value_that_the_chunk_waits_for(pipeline):
    base = pipeline.call(lambda: 10, name="base")
    cell = pipeline.map(
        lambda a, b, base: base[0] * a + b, name="cell", matrix={"a": [1, 2], "b": [3, 4]}, args={"base": (base,)}
    )
    less = pipeline.map(lambda cell, b: cell - b, name="less", each=cell, args={"cell": cell})
    rows = pipeline.map(lambda a, cells: {a: cells}, name="rows", group=cell, by="a", args={"cells": cell})
    run = pipeline.submit()
    assert (run.result(less), run.result(rows)) == ([10, 10, 20, 20], [{1: [13, 14]}, {2: [23, 24]}])
    run.wait()


def test_a_failure_gives_the_remote_traceback(project, pipeline):
    strict = pipeline.map(lambda x: 1 / x, [1, 0], name="strict")
    lenient = pipeline.map(lambda x: 1 / x, [1, 0, 2], name="lenient", allow_failures=1)
    blocked = pipeline.call(lambda x: x, name="blocked", args={"x": strict})
    gone = pipeline.call(lambda: os._exit(0), name="gone")
    run = pipeline.submit()
    status = run.wait()
    assert run.result(lenient) == [1, 0.5]
    assert status.nodes[strict].task(1).detail == "it raised ZeroDivisionError: division by zero"
    for action in (status.check, lambda: run.result(strict), lambda: run.result(blocked)):
        with pytest.raises(
            RunFailed, match=r"(?s)strict@0.*Traceback.*test_functions.py.*lambda x: 1 / x.*ZeroDivisionError"
        ):
            action()
    with pytest.raises(RunFailed, match="did not write"):
        run.result(gone)
    assert "strict@0 failed: it raised ZeroDivisionError" in run._repr_html_()


def test_short_calls_share_an_interpreter_but_not_their_arguments(project, pipeline):
    def work(index, seen):
        seen.append(index)
        print(index, os.environ["SUBMIT_CHUNK"])
        os.chdir("/")
        return os.getpid(), seen

    node = pipeline.map(work, range(50), args={"seen": []})
    run = pipeline.submit(slots=2)
    pids, seen = zip(*run.result(node), strict=True)
    run.wait()
    assert len(set(pids)) <= 4
    assert (list(seen), run.log("work@49")) == ([[index] for index in range(50)], "49 49\n")
    assert [line for line in processes_in(project.folder) if "submitter.calls" in line] == []


def test_a_call_has_its_own_time_limit_and_the_next_gets_a_new_interpreter(pipeline):
    node = pipeline.map(lambda s: __import__("time").sleep(s), [600, 0], resources={"time": "3s"}, allow_failures=1)
    assert [task.reason for task in pipeline.run(slots=1).nodes[node].tasks] == ["timeout", None]


def test_only_tasks_and_result_read_pickles(project, pipeline):
    class Loud:
        def __reduce__(self):
            return os.system, ("touch unpickled",)

    pipeline.call(lambda: {"model": Loud(), "loss": 0.5}, name="fit")
    pipeline.run().check()
    assert project.json("results", "fit")["rows"] == [
        {"chunk": 0, "state": "succeeded", "model": "<Loud>", "loss": 0.5}
    ]
    for command in ("status", "explain", "report"):
        project.cli(command)
    assert not (project.folder / "unpickled").exists()


def test_a_file_names_its_functions(project):
    module = "def fit(lr, decay): return [lr, decay]\ndef pick(scores): return max(scores)\n"
    project.write("model.py", module)
    project.write(
        "p.yaml",
        """nodes:
  fit: {function: "model:fit", chunks: {matrix: {lr: [1e-3, 0.5]}}, args: {decay: 1e-2}, wrapper: [env]}
  pick: {function: "model:pick", args: {scores: "{{ nodes.fit.result }}"}}
""",
    )
    project.cli("p.yaml")
    assert project.latest().result("fit@1e-3") == [0.001, 0.01]
    project.write("model.py", module.replace("max", "min"))
    assert (
        "1 task to run, 2 reused. pick: its function or arguments changed" in project.cli("p.yaml", "--paused").stderr
    )
    project.write("model.py", module)
    assert "model.py has changed since the run was submitted" in project.cli("resume", code=1).stderr


@pytest.mark.parametrize(
    ("function", "message"),
    [("modle:fit", "no module 'modle'"), ("model:fti", "Did you mean 'fit'"), ("model.py", "like model:fit")],
)
def test_a_function_that_is_not_there_is_refused(project, function, message):
    project.write("model.py", "def fit(): pass")
    project.pipeline({"a": {"function": function}})
    assert message in project.cli("plan", "pipeline.json", code=2).stderr


def test_a_value_that_a_later_run_has_replaced_is_not_returned(pipeline):
    node = pipeline.call(lambda: os.urandom(8))
    first = pipeline.submit()
    first.wait()
    pipeline.run(force=True)
    with pytest.raises(InputError, match="a later run has replaced it"):
        first.result(node)


def test_a_pipeline_does_not_pass_an_old_function_off_as_the_edited_one(project):
    project.write("helper.py", "def one(): return 1")
    script = """
import helper, submitter
def two(): return 2
pipeline = submitter.Pipeline()
pipeline.call(helper.one), pipeline.call(two)
pipeline.plan(warn=print)
def two(): return 22
pipeline.plan(warn=print)
open("helper.py", "w").write("def one(): return 11")
pipeline.plan()
"""
    done = subprocess.run(
        [sys.executable, project.write("s.py", script)], cwd=project.folder, capture_output=True, text=True
    )
    assert done.stdout.count("two calls its function as it was before you defined it again") == 1
    assert "helper.py has changed since this node was added" in done.stderr


def test_a_call_does_not_see_the_variables_of_the_one_before(project):
    def swap(n):
        seen, os.environ["SEEN"] = os.environ.get("SEEN"), "yes"
        return seen, os.getpid()

    pipeline = Pipeline(folder=project.folder)
    pipeline.map(swap, matrix={"n": [1, 2]})
    run = pipeline.submit(slots=1)
    first = run.result("swap@1")
    assert (first[0], run.result("swap"), run.result("swap@n=1")) == (None, [first, first], [first])


def test_one_number_for_a_list_of_numbers_is_a_number(project):
    pipeline = Pipeline(folder=project.folder, params={"rates": [0.1, 0.2]})
    pipeline.map(lambda rate: rate, name="a", matrix={"rate": "{{ params.rates }}"})
    assert pipeline.submit(params={"rates": "0.5"}).result("a") == [0.5]
