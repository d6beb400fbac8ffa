"""What was submitted is what runs, whatever the artist does meanwhile."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from submitter.testing import after, eventually
from tests.helpers import SUBMIT

from .conftest import HERE, OK

pytestmark = pytest.mark.slow


def test_editing_and_saving_while_the_run_is_queued(meshroom):
    meshroom.build(A={"script": "echo submitted >> made"}, B={"needs": ["A"]})
    meshroom.project.cli("shot.mg", "--paused")
    submitted = meshroom.status_files
    meshroom.build(A={"script": "echo edited >> made"}, B={"needs": ["A"]})
    meshroom.project.cli("resume", "shot.mg", "--detach")
    meshroom.finish("succeeded")
    assert (meshroom.project.lines("made"), meshroom.statuses()) == (["submitted"], {"A": ["NONE"], "B": ["NONE"]})
    meshroom.status_files = submitted
    assert meshroom.statuses() == {"A": OK, "B": OK}
    assert not any("markedBy" in json.loads(files[0].read_text()) for files in submitted.values())


def test_editing_renaming_and_submitting_again_while_it_runs(meshroom):
    shared = {"script": after("gate"), "twin": "A"}
    meshroom.build(A=shared, B={"script": "echo first >> made", "needs": ["A"]})
    meshroom.press_submit()
    eventually(meshroom.project.lines)
    first = meshroom.status_files
    meshroom.file.unlink()
    meshroom.file = meshroom.file.with_name("shot v2.mg")
    meshroom.build(Renamed=shared, B={"script": "echo second >> made", "needs": ["Renamed"]})
    assert meshroom.project.json("status", "shot v2.mg")["run"] == meshroom.runs()[0].id
    meshroom.press_submit()
    meshroom.file.write_text("half saved")
    meshroom.project.write("gate", "")
    meshroom.finish("succeeded", "succeeded")
    assert meshroom.project.take_trace() == ["A.0", "B.0", "B.0"]
    assert (sorted(meshroom.project.lines("made")), meshroom.statuses()) == (
        ["first", "second"],
        {"Renamed": OK, "B": OK},
    )
    assert json.loads(first["B"][0].read_text())["status"] == "SUCCESS"


def test_a_compute_that_ends_well_without_doing_the_work_is_a_failure(root, open_meshroom, monkeypatch):
    meshroom = open_meshroom(root)
    toys = shutil.copytree(HERE / "toys", meshroom.project.folder / "toys")
    monkeypatch.setenv("MESHROOM_NODES_PATH", str(toys))
    meshroom.build(A={}, B={"needs": ["A"]})
    meshroom.project.cli("shot.mg", "--paused")
    (toys / "toyNodes/__init__.py").write_text("import os; os._exit(0)")
    meshroom.project.cli("resume", "shot.mg", code=1)
    assert meshroom.statuses() == {"A": ["ERROR"], "B": ["NONE"]}
    assert "has ended without computing" in meshroom.log("A")


def test_nothing_is_computed_from_data_that_has_been_deleted(root, open_meshroom):
    meshroom = open_meshroom(root)
    meshroom.build(A={}, B={"needs": ["A"]})
    meshroom.compute("A")
    meshroom.project.cli("shot.mg", "--paused")
    meshroom.clear("A")
    meshroom.project.cli("resume", "shot.mg", code=1)
    assert (meshroom.project.lines(), meshroom.statuses()) == (["A.0"], {"A": ["NONE"], "B": ["ERROR"]})
    assert "A is no longer computed" in meshroom.log("B")


def test_a_node_waits_for_a_prerequisite_that_has_been_submitted_again(root, open_meshroom):
    meshroom = open_meshroom(root)
    meshroom.build(
        A={"script": f"[ ! -e again ] || {after('gate')}; touch made"}, B={"script": "test -e made", "needs": ["A"]}
    )
    meshroom.compute("A")
    meshroom.project.cli("shot.mg", "--paused")
    meshroom.clear("A")
    (meshroom.project.folder / "made").rename(meshroom.project.folder / "again")
    meshroom.press_submit()
    meshroom.project.cli("resume", "1", "--detach")
    eventually(lambda: meshroom.runs()[1].status().nodes["B"].state == "running")
    meshroom.project.write("gate", "")
    meshroom.finish("succeeded", "succeeded")
    assert meshroom.project.lines() == ["A.0", "A.0", "B.0"]


def test_a_chunk_that_the_artist_is_computing_is_not_started_again(root, open_meshroom):
    meshroom = open_meshroom(root)
    meshroom.build(A={"script": "false"})
    meshroom.press_submit()
    meshroom.finish("failed")
    meshroom.status_files["A"][0].write_text(local := json.dumps({"status": "RUNNING", "execMode": "LOCAL"}))
    assert "A: Meshroom is computing it outside the farm" in meshroom.press_submit()
    assert "Clear Pending Status" in meshroom.project.cli("resume", "shot.mg", code=1).stderr
    assert (meshroom.project.lines(), meshroom.status_files["A"][0].read_text()) == (["A.0"], local)


def test_resuming_from_a_shell_that_knows_nothing_of_meshroom(meshroom):
    meshroom.build(A={"script": "test -e gate; echo $REZ_RESOLVE $MY_SUBREQUIRES $ALICEVISION_TOKEN > seen"})
    meshroom.press_submit(REZ_RESOLVE="meshroom-2025 $HOME", MY_SUBREQUIRES="{{ x }}", ALICEVISION_TOKEN="hidden")
    meshroom.finish("failed")
    meshroom.project.write("gate", "")
    bare = {name: value for name, value in os.environ.items() if not name.startswith(("MESHROOM", "PYTHONPATH"))}
    meshroom.project.cli("resume", "shot.mg", "--wait", env=bare | {"PATH": "/usr/bin:/bin"})
    assert (meshroom.project.lines("seen"), meshroom.statuses()) == (["meshroom-2025 $HOME {{ x }}"], {"A": OK})


LAUNCHER = """import os, runpy, sys
bundle, program = sys.argv.pop(1), sys.argv.pop(1)
os.environ.update(PYTHONPATH=f"{bundle}:{os.environ['PYTHONPATH']}", LD_LIBRARY_PATH=f"{bundle}/lib:/site/lib")
runpy.run_path(program, run_name="__main__")
"""


def test_meshrooms_own_libraries_reach_its_tasks_and_not_our_commands(root, open_meshroom):
    meshroom = open_meshroom(root)
    bundle = meshroom.project.write("bundle/click.py", "raise ImportError('built for another Python')").parent
    meshroom.build(A={"script": "echo $LD_LIBRARY_PATH > seen"})
    argv = [bundle, root / "bin/meshroom_submit", "shot.mg", "--submitter", "DagSubmitter"]
    meshroom.run(sys.executable, "-c", LAUNCHER, *argv, LD_LIBRARY_PATH="/site/lib")
    meshroom.finish("succeeded")
    assert f"{bundle}/lib:/site/lib" in meshroom.project.lines("seen")[0]


def test_a_frozen_release_is_kept_out_of_our_commands_without_the_set_up_line(tmp_path):
    script = "import sys; sys.frozen, sys.executable = True, '/opt/Meshroom/Meshroom'; "
    script += "from dagSubmitter.parts.commands import call_submit; print(call_submit([])[0])"
    (tmp_path / "submit").write_text('#!/bin/sh\necho "$LD_LIBRARY_PATH ${PYTHONPATH-unset}"')
    (tmp_path / "submit").chmod(0o755)
    shim = subprocess.check_output(["sh", "-c", f'eval "$({SUBMIT} meshroom env)"; echo $MESHROOM_NODES_PATH'], env={})
    env = {"LD_LIBRARY_PATH": "/opt/Meshroom/lib:/opt/Meshroom:/opt/Meshroom2:", "PYTHONPATH": "/opt/Meshroom/av"}
    seen = subprocess.check_output([sys.executable, "-Bc", script], cwd=shim.strip(), env={**env, "PATH": tmp_path})
    assert seen.split() == [b"/opt/Meshroom2", b"unset"]


def test_snapshots_go_with_their_runs(open_meshroom):
    meshroom = open_meshroom()
    for script in ("true", "true; true", "true; true; true"):
        meshroom.project.cli("clean", "--yes")
        meshroom.build(A={"script": script})
        meshroom.project.cli("shot.mg")
    assert len(list(meshroom.project.folder.glob(".submit/meshroom/*"))) == len(meshroom.runs()) == 2
