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
    assert (newer.statuses()["A"], words(newer)) == (["ERROR"], {"NONE", "ERROR"})


def test_the_stages_of_a_node_that_is_not_split_and_a_failed_postprocess_alone(newer):
    newer.build(S={"type": "Staged", "script": "[ $CHUNK != postprocess -o -e fixed ]"}, C={"needs": ["S"]})
    newer.press_submit()
    newer.finish("failed")
    newer.project.write("fixed", "")
    newer.press_submit()
    newer.finish("failed", "succeeded")
    assert newer.project.lines() == ["S.preprocess", "S.0", "S.postprocess", "S.postprocess", "C.0"]
    assert words(newer) == {"SUCCESS"}


def press(meshroom, method, node=None, iteration=None):
    script = "import meshroom.core as c, meshroom.core.graph as g; c.initNodes(); "
    arguments = f"g.loadGraph('shot.mg').node({node!r}), {iteration}" if node else ""
    script += f"c.submitters['DagSubmitter'].retrieveJob({meshroom.runs()[0].id!r}).{method}({arguments})"
    meshroom.run(sys.executable, "-c", script)


def test_the_buttons_for_single_chunks(newer):
    script = f"[ $CHUNK = 0 ] || {after('gate')}"
    newer.build(A={"type": "Chunked", "count": 2, "script": script}, B={"needs": ["A"]})
    newer.press_submit()
    newer.shows(A=["SUCCESS", "RUNNING"], B=["SUBMITTED"])
    press(newer, "stopChunkTask", "A", -1)
    newer.finish("failed")
    assert newer.statuses() == {"A": ["SUCCESS", "STOPPED"], "B": ["NONE"]}
    press(newer, "restartChunkTask", "A", 1)
    newer.shows(A=["SUCCESS", "RUNNING"], B=["SUBMITTED"])
    with pytest.raises(AssertionError, match="Refused: these tasks have all succeeded"):
        press(newer, "skipChunkTask", "A", 0)
    press(newer, "skipChunkTask", "A", 1)
    newer.finish("succeeded")
    assert newer.statuses() == {"A": ["SUCCESS", "STOPPED"], "B": ["SUCCESS"]}


def test_job_control(newer):
    newer.build(A={"script": after("gate")}, E={"type": "Expanding", "count": 1, "needs": ["A"]})
    newer.press_submit()
    run = newer.runs()[0]
    eventually(newer.project.lines)
    press(newer, "pauseJob")
    assert run.status().state == "paused"
    press(newer, "interruptJob")
    assert (run.status().state, words(newer)) == ("cancelled", {"STOPPED", "NONE"})
    newer.project.write("gate", "")
    press(newer, "resumeJob")
    newer.finish("succeeded")
