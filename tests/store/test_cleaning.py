"""`clean` loses no finished work, and one bad file blocks nothing."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from submitter import Pipeline, StorageError
from submitter.api.pipeline import frozen_plan
from submitter.store import creation
from submitter.store.run_state import Conflict
from submitter.testing import TRACE, after, eventually
from tests.helpers import Project, processes_in


def training(prep=1, train="true"):
    return {
        "prep": {"command": f"{TRACE}; echo {prep} > {{{{ out }}}}/data"},
        "train": {"command": f"{TRACE}; {train}; cp {{{{ nodes.prep.out }}}}/data {{{{ out }}}}/model"},
    }


@pytest.mark.parametrize(
    ("nodes", "state", "options"),
    [
        (training(), "succeeded", {"to": ["prep"]}),
        (training(train="false"), "failed", {}),
        (training(prep=2, train="false"), "failed", {}),
    ],
)
def test_each_nodes_last_success_stays(ran, project, nodes, state, options):
    ran(training(prep=0))
    ran(training())
    ran(nodes, state, **options)
    assert len(project.json("clean", "--yes")["results"]) == 2
    assert ran(training()) == []


def test_a_last_success_that_is_damaged_does_not_replace_a_whole_one(ran, project):
    ran(training(prep=1))
    ran(training(prep=2))
    (project.folder / ".submit/latest/train/model").unlink()
    project.cli("clean", "--yes")
    assert ran(training(prep=1)) == []


def test_only_the_given_pipeline_is_cleaned_and_the_room_is_shown(project):
    for version in range(2):
        for name in "pq":
            nodes = {
                name: {"command": f"head -c 3M /dev/zero > {{{{ out }}}}/f # {version}"},
                "common": {"command": "true"},
            }
            project.cli(project.write(f"{name}.json", {"nodes": nodes}))
    assert "free 3M" in project.cli("clean", "p.json").stderr
    assert [Path(path).name[0] for path in project.json("clean", "p.json", "--yes")["results"]] == ["p"]
    assert len(project.json("runs", "q.json")["runs"]) == len(list(project.folder.glob(".submit/results/q-*"))) == 2
    assert all(node["to_run"] == 0 for name in "pq" for node in project.json("plan", f"{name}.json")["nodes"])


@pytest.mark.parametrize("purged", ["*", "plan.json", "run.json"])
def test_a_purged_run_is_passed_over_and_can_be_cleaned(ran, project, purged):
    ran(training(prep=0))
    ran(training())
    subprocess.run(["find", project.folder / ".submit/runs/1", "-type", "f", "-name", purged, "-delete"], check=True)
    assert (ran(training()), ran(training(prep=2))) == ([], ["prep.0", "train.0"])
    assert "run 1 is damaged" in project.cli("runs").stderr
    project.cli("clean", "--yes")
    assert (os.listdir(project.folder / ".submit/runs"), len(os.listdir(project.folder / ".submit/results"))) == (
        ["4"],
        2,
    )


def test_the_latest_results_outlive_the_loss_of_their_run(ran, project):
    ran(training())
    (project.folder / ".submit/runs/1/run.json").unlink()
    project.cli("clean", "--yes")
    assert (project.folder / ".submit/latest/train/model").read_text() == "1\n"


def test_zeros_in_a_journal_cost_only_their_own_tasks(ran, project):
    nodes = {"a": {"command": f"{TRACE}; echo 1 > {{{{ chunk.out }}}}/f", "chunks": 100}}
    ran(nodes, slots=1)
    (journal,) = project.folder.glob(".submit/runs/1/journals/*")
    with journal.open("r+b") as file:
        file.seek(900)
        file.write(bytes(512))
    assert f"Damaged lines in {journal}" in project.cli("pipeline.json").stderr
    assert 1 <= len(project.take_trace()) <= 4


@pytest.mark.parametrize("suspended_in", ["_claim_number", "_prepare_out"])
def test_a_submission_that_outlives_its_lease_removes_nothing(ran, project, monkeypatch, suspended_in):
    ran(training())
    plan, work = frozen_plan(Pipeline.load(project.folder / "pipeline.json")), str(project.folder / ".submit")
    step = getattr(creation, suspended_in)

    def after_another_run(*args):
        project.cli("pipeline.json", "--force")
        return step(*args)

    monkeypatch.setattr(creation, suspended_in, after_another_run)
    with pytest.raises(Conflict):
        creation.write_run(creation.draft_run(plan, work, "late", {0: None, 1: None}))
    assert (project.folder / ".submit/latest/train/model").read_text() == "1\n"
    assert all(node["to_run"] == 0 for node in project.json("plan", "pipeline.json")["nodes"])


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield Project(disk)
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    subprocess.run(["dd", "if=/dev/zero", f"of={disk.folder}/filler", "bs=4k"], capture_output=True)
    assert shutil.disk_usage(disk.folder).free == 0


def test_clean_works_on_a_full_disk(small_disk):
    for version in range(2):
        small_disk.cli(small_disk.pipeline({"a": {"command": f"head -c 300K /dev/zero > {{{{ out }}}}/f # {version}"}}))
    fill(small_disk)
    assert small_disk.json("clean", "--yes")["bytes"] > 300_000
    assert shutil.disk_usage(small_disk.folder).free > 300_000


@pytest.mark.parametrize("engine", ["local", pytest.param("slurm", marks=pytest.mark.cluster)])
def test_cancel_works_on_a_full_disk(small_disk, engine, request):
    slurm = request.getfixturevalue("slurm") if engine == "slurm" else None
    small_disk.pipeline({"a": {"command": f"{TRACE}; {after('never')}"}, "b": {"command": "true", "needs": "a"}})
    small_disk.run("--detach", "--engine", engine)
    eventually(small_disk.lines)
    fill(small_disk)
    assert small_disk.json("cancel")["state"] == "cancelled"
    eventually(lambda: not processes_in(small_disk.folder) and not (slurm and slurm.queue()))


def test_a_read_only_folder_is_retried_and_cleaned():
    """Root may write anywhere, so as root the commands run without that privilege."""
    as_user = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * (os.getuid() == 0)
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder))

        def submit(*args):
            done = subprocess.run([*as_user, sys.executable, "-m", "submitter", *args], cwd=folder, capture_output=True)
            assert done.returncode == 0, done.stderr

        assert subprocess.run([*as_user, "mkdir", "-p", "-m", "500", f"{folder}/locked"]).returncode == 0
        assert subprocess.run([*as_user, "touch", f"{folder}/locked/f"], capture_output=True).returncode == 1
        for version, flags in ((1, []), (1, ["--force"]), (1, ["--redo", "a:0"]), (2, [])):
            command = "cd {{ chunk.out }}; mkdir -p a/b; touch a/b/f; chmod 500 a/b a .; test {{ attempt }} = 2"
            project.pipeline({"a": {"command": f"{command} # {version}", "retries": 1}})
            submit("pipeline.json", *flags)
        submit("clean", "--yes")
        assert len(os.listdir(f"{folder}/.submit/results")) == 1
        assert not list(project.folder.glob(".submit/.trash*"))
        subprocess.run(["chmod", "-R", "u+w", folder], check=True)


def test_a_file_system_without_hard_links_is_named(project, monkeypatch):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    with pytest.raises(StorageError, match=r"needs hard links.*--work"):
        Pipeline.load(project.pipeline({"a": {"command": "true"}})).submit()
