"""The unreleased API, against the stand-in alone."""

import json
import sys

import pytest

from submitter.testing import after, eventually

from .conftest import HERE

pytestmark = pytest.mark.slow


@pytest.fixture
def newer(open_meshroom, monkeypatch):
    meshroom = open_meshroom()
    monkeypatch.setenv("STAND_IN_NEXT", "1")
    monkeypatch.setenv("MESHROOM_NODES_PATH", f"{HERE}/toys:{HERE}/toys_next")
    return meshroom


def words(meshroom):
    return {json.loads(path.read_text())["status"] for path in meshroom.project.folder.glob("Mesh*/*/*/*[sS]tatus")}


def test_an_expanding_node_with_its_stages_levels_and_licences(newer):
    newer.build(A={}, E={"type": "Expanding", "count": 3, "needs": ["A"]}, C={"needs": ["E"]})
    newer.press_submit()
    newer.finish("succeeded")
    trace = newer.project.lines()
    assert [*trace[:2], *sorted(trace[2:5]), *trace[5:]] == [
        "A.0",
        "E.preprocess",
        "E.0",
        "E.1",
        "E.2",
        "E.postprocess",
        "C.0",
    ]
    assert words(newer) == {"SUCCESS"}
    asked = {node.name: node.resources for node in newer.runs()[0]._state.plan.nodes}
    assert (asked["E (process)"].slots, asked["E (process)"].licenses, asked["E"].gpus) == ((2, 4), ("nuke",), (1, 1))


def test_a_refusal_takes_back_the_marks_that_the_interface_made(newer):
    newer.build(A={}, E={"type": "Expanding", "count": 3, "needs": ["A"]})
    assert "neither an engine nor a profile" in newer.press_submit(SUBMIT_ENGINE="nowhere")
    assert words(newer) == {"NONE"}


def test_job_control(newer):
    def control(method):
        script = (
            f"import meshroom.core as c; c.initNodes(); c.submitters['DagSubmitter'].retrieveJob({run.id!r}).{method}()"
        )
        newer.run(sys.executable, "-c", script)

    newer.build(A={"script": after("gate")}, E={"type": "Expanding", "count": 1, "needs": ["A"]})
    newer.press_submit()
    run = newer.runs()[0]
    eventually(newer.project.lines)
    control("pauseJob")
    assert run.status().state == "paused"
    control("interruptJob")
    assert (run.status().state, words(newer)) == ("cancelled", {"STOPPED", "NONE"})
    newer.project.write("gate", "")
    control("resumeJob")
    newer.finish("succeeded")
