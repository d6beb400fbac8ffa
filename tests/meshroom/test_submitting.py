"""Pressing Submit: against the stand-in, and against each real Meshroom in MESHROOM_ROOT."""

import os
import sys

import pytest

from submitter.testing import after, eventually

from .conftest import OK

pytestmark = pytest.mark.slow

GRAPH = {"A": {}, "B": {"type": "Chunked", "count": 3, "needs": ["A"]}, "C": {"needs": ["B"]}}


def test_a_chunked_graph(meshroom):
    meshroom.build(**GRAPH)
    meshroom.press_submit("--submitLabel", "{projectName} take 2")
    meshroom.finish("succeeded")
    trace = meshroom.project.lines()
    assert (trace[0], sorted(trace[1:4]), trace[4:]) == ("A.0", ["B.0", "B.1", "B.2"], ["C.0"])
    assert meshroom.statuses() == {"A": OK, "B": OK * 3, "C": OK}
    status = meshroom.runs()[0].status()
    assert (status.label, min(task.slots for task in status.nodes["B"].tasks) >= 2) == ("shot take 2", True)
    meshroom.press_submit()
    meshroom.finish("succeeded")


def test_a_zero_block_node_passes_the_order_on(meshroom):
    meshroom.build(
        A={"script": f"{after('gate')}; touch made"},
        Empty={"type": "Chunked", "count": 0, "needs": ["A"]},
        C={"script": "test -e made", "needs": ["Empty"]},
    )
    meshroom.press_submit()
    meshroom.open_the_gate_ahead_of("C")
    meshroom.finish("succeeded")
    assert meshroom.statuses() == {"A": OK, "Empty": [], "C": OK}


def test_a_partly_computed_graph(meshroom):
    meshroom.build(
        A={"type": "Chunked", "count": 3, "script": f"[ $CHUNK = 1 ] || {after('gate')}; touch made$CHUNK"},
        B={"needs": ["A"]},
        C={"script": "test -e made0 -a -e made2", "needs": ["B", "A"]},
    )
    meshroom.compute("A", "--iteration", "1")
    meshroom.compute("B")
    meshroom.project.take_trace()
    meshroom.press_submit()
    meshroom.open_the_gate_ahead_of("C")
    meshroom.finish("succeeded")
    assert meshroom.project.take_trace() == ["A.0", "A.2", "C.0"]
    meshroom.clear("C")
    meshroom.press_submit()
    meshroom.finish("succeeded", "succeeded")
    assert (meshroom.project.take_trace(), meshroom.statuses()) == (["C.0"], {"A": OK * 3, "B": OK, "C": OK})


def test_a_failing_node_and_a_killed_one(meshroom):
    script = "[ -e gate -o $CHUNK = 0 ] || { [ $CHUNK = 1 ] || kill -9 0; false; }"
    meshroom.build(**{**GRAPH, "B": {**GRAPH["B"], "script": script}})
    meshroom.press_submit()
    meshroom.finish("failed")
    assert meshroom.statuses() == {"A": OK, "B": ["SUCCESS", "ERROR", "ERROR"], "C": ["NONE"]}
    meshroom.project.take_trace()
    meshroom.project.write("gate", "")
    meshroom.press_submit()
    meshroom.finish("failed", "succeeded")
    assert meshroom.project.take_trace() == ["B.1", "B.2", "C.0"]


def test_a_lost_runner_is_retried(meshroom):
    meshroom.build(A={"script": f"[ -e pid ] || {{ echo $$ > pid; {after('gate')}; }}"}, B={"needs": ["A"]})
    meshroom.press_submit()
    pid = int(eventually(lambda: meshroom.project.lines("pid"))[0])
    while b"submitter.runner" not in open(f"/proc/{pid}/cmdline", "rb").read():  # noqa: SIM115
        pid = int(open(f"/proc/{pid}/stat").read().rpartition(")")[2].split()[1])  # noqa: SIM115
    os.kill(pid, 9)
    meshroom.finish("succeeded")
    assert (meshroom.project.lines(), meshroom.statuses()) == (["A.0", "A.0", "B.0"], {"A": OK, "B": OK})
    assert "[warning] DagSubmitter: Attempt 1 on " in meshroom.log("A")


def test_a_cancel(meshroom):
    meshroom.build(A={}, B={"script": after("gate"), "needs": ["A"]}, C={"needs": ["B"]})
    meshroom.press_submit()
    eventually(lambda: "B.0" in meshroom.project.lines())
    assert meshroom.statuses() == {"A": OK, "B": ["RUNNING"], "C": ["SUBMITTED"]}
    meshroom.project.cli("cancel", "shot.mg")
    meshroom.finish("cancelled")
    # Meshroom 2025 can see its own child die first, and call that an error.
    assert meshroom.statuses() in [{"A": OK, "B": [word], "C": ["NONE"]} for word in ("STOPPED", "ERROR")]


def test_a_path_with_spaces(root, engine, open_meshroom):
    meshroom = open_meshroom(root, "my shots (take 1)")
    meshroom.build(**GRAPH)
    meshroom.press_submit()
    meshroom.finish("succeeded")
    assert meshroom.statuses() == {"A": OK, "B": OK * 3, "C": OK}


def test_submitting_again_runs_nothing_twice_and_waits_for_the_earlier_run(meshroom):
    meshroom.build(A={"script": f"{after('gate')}; touch made"}, B={"script": "test -e made", "needs": ["A"]})
    meshroom.press_submit("--toNode", "A")
    eventually(meshroom.project.lines)
    for _ in range(2):
        meshroom.press_submit()
    assert meshroom.statuses() == {"A": ["RUNNING"], "B": ["SUBMITTED"]}
    meshroom.project.write("gate", "")
    meshroom.finish("succeeded", "succeeded")
    assert (meshroom.project.lines(), meshroom.statuses()) == (["A.0", "B.0"], {"A": OK, "B": OK})


def test_identical_nodes_run_once(root, open_meshroom):
    meshroom = open_meshroom(root)
    meshroom.build(A={"twin": "x"}, Copy={"twin": "x"}, B={"needs": ["A"]}, C={"needs": ["Copy"]})
    meshroom.press_submit()
    meshroom.finish("succeeded")
    assert (len(meshroom.project.lines()), set(map(tuple, meshroom.statuses().values()))) == (3, {("SUCCESS",)})


SLOW_TO_MARK = """import runpy, shutil, subprocess, sys
sys.path.append(sys.argv.pop(1))
import meshroom; meshroom.setupEnvironment()
import meshroom.core; getattr(meshroom.core, "initNodes", lambda: None)()
ours = type(meshroom.core.submitters["DagSubmitter"])
submit = ours.submit
ours.submit = lambda *args, **keys: (submit(*args, **keys), subprocess.run(["submit", "wait"], check=True))[0]
runpy.run_path(shutil.which("meshroom_submit"), run_name="__main__")
"""


def test_a_task_that_finishes_before_meshroom_marks_it_keeps_its_result(root, open_meshroom):
    meshroom = open_meshroom(root)
    meshroom.build(A={})
    meshroom.run(sys.executable, "-c", SLOW_TO_MARK, root, "shot.mg", "--submitter", "DagSubmitter")
    assert meshroom.statuses() == {"A": OK}


def test_from_a_shell(root, open_meshroom):
    meshroom = open_meshroom(root)
    meshroom.build(**GRAPH, D={"type": "OnGpu", "needs": ["C"]})
    nodes = {node["name"]: node for node in meshroom.project.json("plan", "shot.mg")["nodes"]}
    assert (nodes["B"]["tasks"], nodes["B"]["slots"], nodes["D"]["gpus"]) == (3, [2, 4], [1, 1])
    assert not (meshroom.project.folder / ".submit").exists()
    meshroom.project.cli("shot.mg", "--to", "B")
    assert meshroom.statuses() == {"A": OK, "B": OK * 3, "C": ["NONE"], "D": ["NONE"]}
    for expected in (2, 0):
        assert meshroom.project.json("shot.mg")["counts"].get("succeeded", 0) == expected
    assert "cache decides" in meshroom.project.cli("shot.mg", "--force", code=2).stderr
