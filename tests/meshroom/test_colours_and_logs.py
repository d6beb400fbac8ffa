"""What the artist sees in Meshroom, and how it follows `submit cancel`, `retry`, `skip` and `update`."""

import json

import pytest

from submitter.testing import after, eventually

from .conftest import OK

pytestmark = pytest.mark.slow

RUNNING, SUBMITTED, NONE, ERROR = ["RUNNING"], ["SUBMITTED"], ["NONE"], ["ERROR"]


def test_a_refusal_turns_its_node_red_and_harms_nothing(meshroom):
    nodes = {"Done": {}, "Busy": {"script": after("gate")}, "B": {"type": "Chunked", "count": 2, "needs": ["Done"]}}
    meshroom.build(**nodes, C={"needs": ["B", "Busy"]})
    meshroom.compute("Done")
    meshroom.press_submit("--toNode", "Busy")
    meshroom.shows(Done=OK, Busy=RUNNING, B=NONE * 2, C=NONE)
    meshroom.add_to_profile(node_types={"Chunked": {"slots": 9999}})
    assert "DagSubmitter submitted nothing" in meshroom.press_submit()
    assert meshroom.statuses() == {"Done": OK, "Busy": RUNNING, "B": ERROR * 2, "C": NONE}
    for log in (meshroom.log("B", 1), meshroom.log("C")):
        assert "[error] DagSubmitter: Nothing was submitted: " in log
        assert "9999" in log
        assert "under `node_types.Chunked` in the profile" in log
    assert "Nothing was submitted" not in meshroom.log("Done") + meshroom.log("Busy")
    meshroom.add_to_profile(node_types={})
    meshroom.press_submit()
    meshroom.project.write("gate", "")
    meshroom.finish("succeeded", "succeeded")
    assert meshroom.statuses() == {"Done": OK, "Busy": OK, "B": OK * 2, "C": OK}


def test_refusals_that_never_reach_submit(root, open_meshroom):
    meshroom = open_meshroom(root)
    meshroom.build(A={}, B={"type": "Chunked", "needs": ["A"]})
    meshroom.run("env", "SUBMIT_PYTHON=/nowhere", "meshroom_submit", "shot.mg", "--submitter", "DagSubmitter")
    assert (meshroom.statuses(), "cannot run /nowhere" in meshroom.log("A")) == ({"A": ERROR, "B": NONE}, True)
    meshroom.file.write_text(meshroom.file.read_text().replace("Chunked", "Vanished"))
    assert "B is of the unknown type Vanished" in meshroom.press_submit()
    assert meshroom.runs() == []


def test_reasons_for_waiting_and_clear_pending_status(meshroom):
    meshroom.build(A={"script": after("gate")}, B={"needs": ["A"]})
    meshroom.project.cli("shot.mg", "--paused")
    assert f"is paused. `submit resume {meshroom.runs()[0].id}` releases it" in meshroom.log("A")
    meshroom.project.cli("resume", "shot.mg", "--detach")
    assert "it waits for A (0 of 1 done)." in meshroom.log("B")
    eventually(meshroom.project.lines)
    meshroom.clear_pending_status()
    meshroom.press_submit()
    assert meshroom.statuses() == {"A": RUNNING, "B": SUBMITTED}
    assert {json.loads(files[0].read_text())["execMode"] for files in meshroom.status_files.values()} == {"EXTERN"}
    meshroom.project.write("gate", "")
    meshroom.finish("succeeded")
    assert (meshroom.project.lines(), meshroom.statuses()) == (["A.0", "B.0"], {"A": OK, "B": OK})


def test_a_failure_shows_while_the_run_goes_on_and_a_retry_takes_it_up(meshroom):
    meshroom.project.write("program.sh", f"cd ../../..; [ -e fixed ] || {{ echo no photos; exit 3; }}; {after('gate')}")
    meshroom.build(A={"type": "Program"}, B={"needs": ["A"]}, Other={"script": after("gate")})
    meshroom.press_submit()
    meshroom.shows(A=ERROR, B=NONE, Other=RUNNING)
    eventually(lambda: "It is blocked: A" in meshroom.log("B"))
    assert meshroom.log("A").startswith("no photos\n")
    assert "press Submit. `submit retry shot.mg A` tries it again" in meshroom.log("A")
    meshroom.project.write("fixed", "")
    meshroom.project.cli("update", "shot.mg", "A", "--memory", "2G")
    meshroom.project.cli("retry", "shot.mg", "A")
    assert meshroom.statuses()["B"] == SUBMITTED
    meshroom.project.write("gate", "")
    meshroom.finish("succeeded")
    assert (meshroom.statuses(), meshroom.runs()[0].status().nodes["A"].tasks[0].memory_mb) == (
        {"A": OK, "B": OK, "Other": OK},
        2048,
    )


def test_a_resume_marks_the_dependents_again(meshroom):
    meshroom.build(A={"script": f"test -e fixed; {after('gate')}"}, B={"needs": ["A"]})
    meshroom.press_submit()
    meshroom.finish("failed")
    assert "CalledProcessError" in meshroom.log("A")
    meshroom.project.write("fixed", "")
    meshroom.project.cli("resume", "shot.mg", "--detach")
    meshroom.shows(A=RUNNING, B=SUBMITTED)
    meshroom.project.write("gate", "")
    meshroom.finish("succeeded")
    assert meshroom.statuses() == {"A": OK, "B": OK}


def test_a_skipped_chunk_is_never_green(meshroom):
    meshroom.build(
        A={"type": "Chunked", "count": 2, "script": f"[ $CHUNK = 0 ] || {after('gate')}"}, B={"needs": ["A"]}
    )
    meshroom.press_submit()
    meshroom.shows(A=OK + RUNNING, B=SUBMITTED)
    meshroom.project.cli("skip", "shot.mg", "A@1")
    meshroom.finish("succeeded")
    assert meshroom.statuses() == {"A": ["SUCCESS", "STOPPED"], "B": OK}
    assert "skipped it in run" in meshroom.log("A", 1)


def test_skipping_the_last_chunk_of_a_node_that_was_submitted_again(root, open_meshroom):
    meshroom = open_meshroom(root)
    meshroom.build(A={"type": "Chunked", "count": 2, "script": "test $CHUNK = 0"}, B={"needs": ["A"]})
    for count in (1, 2):
        meshroom.press_submit()
        meshroom.finish(*["failed"] * count)
    meshroom.project.cli("skip", "shot.mg", "A@1")
    meshroom.finish("failed", "succeeded")
    assert meshroom.statuses() == {"A": ["SUCCESS", "STOPPED"], "B": OK}


def test_a_renamed_project_names_all_the_runs_of_its_old_name(open_meshroom):
    meshroom = open_meshroom()
    for name in ("shot.mg", "v2.mg"):
        meshroom.file = meshroom.file.with_name("shot.mg")
        for edit in (1, 2):
            meshroom.build(A={"script": f"{after('gate')} # {name} {edit}"})
            meshroom.press_submit()
        meshroom.file.rename(meshroom.file.with_name("v2.mg"))
        meshroom.project.cli("cancel", name)
        assert {run.status().state for run in meshroom.runs()} == {"cancelled"}


def test_the_project_file_names_all_of_its_runs(meshroom):
    meshroom.build(A={"script": f"{after('gate')}; test -e fixed"}, B={"needs": ["A"]})
    meshroom.press_submit("--toNode", "A")
    meshroom.press_submit()
    meshroom.shows(A=RUNNING, B=SUBMITTED)
    meshroom.project.cli("cancel", "shot.mg")
    meshroom.finish("cancelled", "cancelled")
    assert meshroom.statuses() in [{"A": [word], "B": NONE} for word in ("STOPPED", "ERROR")]
    meshroom.project.cli("clean", "--yes")
    meshroom.project.cli("resume", "shot.mg", "--detach")
    meshroom.project.write("gate", "")
    meshroom.finish("failed", "failed")
    meshroom.project.write("fixed", "")
    meshroom.project.cli("retry", "shot.mg", "A")
    meshroom.finish("succeeded", "succeeded")
    assert meshroom.statuses() == {"A": OK, "B": OK}


def test_work_that_has_been_submitted_again_is_not_taken_up_by_the_old_run(open_meshroom):
    meshroom = open_meshroom()
    meshroom.build(A={"script": f"test -e fixed; {after('gate')}"}, Other={"script": after("gate")})
    meshroom.press_submit()
    eventually(lambda: meshroom.runs()[0].status().nodes["A"].state == "failed")
    meshroom.project.write("fixed", "")
    meshroom.file = meshroom.file.rename(meshroom.file.with_name("v2.mg"))
    meshroom.press_submit()
    for words in (["retry", "1", "A"], ["skip", "1", "A"], ["resume", "1"]):
        assert "A has since been submitted again" in meshroom.project.cli(*words, code=2).stderr
    meshroom.project.write("gate", "")
    meshroom.finish("failed", "succeeded")
    assert meshroom.statuses() == {"A": OK, "Other": OK}


@pytest.mark.cluster
def test_a_run_whose_jobs_are_all_killed_turns_red_at_a_refresh(open_meshroom, slurm, monkeypatch):
    meshroom = open_meshroom()
    profile = {"engine": "slurm", "options": slurm.site().options, "node_types": {"Single": {"slots": 16}}}
    monkeypatch.setenv("SUBMIT_ENGINE", str(meshroom.project.write("site.json", profile)))
    slurm.run("sbatch", "--nodes=2", "--nodelist=rs01,gpu02", "--output=/dev/null", "--wrap=sleep 600")
    eventually(lambda: "RUNNING" in slurm.queue()[0])
    meshroom.build(A={})
    meshroom.press_submit()

    def refreshed(text):
        meshroom.project.cli("meshroom", "refresh", ".submit")
        return text in meshroom.log("A")

    eventually(lambda: refreshed("waits for room: 16 slots, 4G.") and refreshed("Resources"))
    slurm.run("scancel", "--state=PENDING", "--partition=main")
    slurm.drain_jobs()
    eventually(lambda: refreshed("Press Submit") and meshroom.statuses() != {"A": SUBMITTED})


@pytest.mark.cluster
def test_an_old_listing_of_the_queue_does_not_turn_a_running_chunk_blue(open_meshroom, slurm, monkeypatch):
    meshroom = open_meshroom()
    profile = {"engine": "slurm", "options": slurm.site(poll_s=600).options}
    monkeypatch.setenv("SUBMIT_ENGINE", str(meshroom.project.write("site.json", profile)))
    meshroom.build(A={"script": after("gate")})
    slurm.run("scontrol", "update", "partition=main", "state=down")
    try:
        meshroom.press_submit()
    finally:
        slurm.run("scontrol", "update", "partition=main", "state=up")
    meshroom.shows(A=RUNNING)
    meshroom.project.cli("meshroom", "refresh", ".submit")
    assert meshroom.statuses() == {"A": RUNNING}


@pytest.mark.cluster
def test_bundles(root, open_meshroom, slurm, monkeypatch):
    meshroom = open_meshroom(root)
    profile = {"engine": "slurm", "options": slurm.site().options, "bundle": True}
    monkeypatch.setenv("SUBMIT_ENGINE", str(meshroom.project.write("site.json", profile)))
    meshroom.project.write("program.sh", 'echo "$@" > ../../../told')
    meshroom.build(
        A={"type": "Program"},
        B={"type": "Chunked", "count": 3, "needs": ["A"], "script": "[ $CHUNK != 1 -o -e fixed ]"},
        C={"needs": ["B"]},
        Other={"script": after("gate")},
    )
    meshroom.press_submit()
    meshroom.shows(A=OK, B=OK + ERROR + OK, C=NONE, Other=RUNNING)
    meshroom.project.write("fixed", "")
    meshroom.project.cli("retry", "shot.mg", "B@1")
    meshroom.shows(A=OK, B=OK * 3, C=OK, Other=RUNNING)
    meshroom.project.write("gate", "")
    meshroom.finish("succeeded")
    nodes = meshroom.runs()[0].status().nodes
    assert len({task.job for node in nodes.values() for task in node.tasks}) <= 2
    assert meshroom.project.lines("told") == [f"--maxMemory={4 << 30} --maxCores={nodes['A'].tasks[0].slots}"]
