import json
import os
import subprocess
import sys
import threading

import pytest

from submitter import Pipeline, StorageError
from submitter.cluster.admission import choose_packs
from submitter.store import lease as leases
from submitter.store.journal import Attempt, JournalReader, JournalWriter
from submitter.store.run_state import RunState


def test_a_journal_is_claimed_once_and_its_torn_line_is_ignored(tmp_path):
    path = str(tmp_path / "journal")
    writer, reader = JournalWriter.claim(path, {"restart": "0"}, sync=False), JournalReader(path)
    assert JournalWriter.claim(path, {}, sync=False) is None
    writer.write(0, 5, Attempt(1, started=1.0, ended=2.0))
    whole = (tmp_path / "journal").read_bytes()
    (tmp_path / "journal").write_bytes(whole[:-5])
    assert reader.read() == []
    (tmp_path / "journal").write_bytes(whole + b"\0\0\0\n")
    assert [(chunk, attempt.succeeded) for _, chunk, attempt in reader.read()] == [(5, True)]


def test_a_lease_is_exclusive_and_survives_a_killed_holder(tmp_path):
    path = str(tmp_path / "lease")
    killed = f"from submitter.store.lease import lease\nimport os\nwith lease({path!r}): os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", killed]).returncode == -9
    inside = []

    def enter():
        for _ in range(20):
            with leases.lease(path):
                inside.append(1)
                os.sched_yield()
                inside.append(-1)

    with leases.lease(path):
        threads = [threading.Thread(target=enter) for _ in range(3)]
        for thread in threads:
            thread.start()
    for thread in threads:
        thread.join()
    assert inside == [1, -1] * 60


def test_a_silent_holder_on_another_host_loses_the_lease_whatever_its_clock_says(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "EXPIRY_S", 0.05)
    (tmp_path / "lease").write_text(json.dumps({"machine": "elsewhere", "pid": 1}))
    os.utime(tmp_path / "lease", (4e9, 4e9))
    with leases.lease(str(tmp_path / "lease")):
        assert leases.is_held(str(tmp_path / "lease"))


def test_a_newer_format_is_refused_and_left_untouched(project):
    project.pipeline({"a": {"command": "true"}})
    project.run()
    header = project.folder / ".submit/runs/1/run.json"
    header.write_text(json.dumps({**json.loads(header.read_text()), "format": 99}))
    before = sorted(project.folder.rglob("*"))
    for args in (["status"], ["pipeline.json"], ["clean", "--yes"]):
        assert "Upgrade" in project.cli(*args, code=2).stderr
    assert sorted(project.folder.rglob("*")) == before


def test_automatic_packs_follow_earlier_run_times_and_are_shared_along_needs_each(project):
    nodes = {
        "a": {"command": "true", "chunks": 250, "pack": "auto"},
        "b": {"command": "true", "needs_each": "a", "pack": "auto", "resources": {"time": "10s"}},
    }
    run = Pipeline.load(project.pipeline(nodes)).submit()
    run.wait()
    state = RunState.load(run._state.folder)
    assert [node.pack for node in choose_packs(state.plan, str(project.folder / "new"), None).nodes] == [3, 3]
    assert [node.pack for node in choose_packs(state.plan, state.folder.work, 600).nodes] == [60, 60]


def test_a_succeeded_runs_journals_are_read_only_for_its_tasks(project):
    project.pipeline({"a": {"command": "true", "chunks": 3}})
    tasks = project.run()["nodes"]["a"]["tasks"]
    journals = project.folder / ".submit/runs/1/journals"
    hidden = journals.rename(project.folder / "hidden")
    node = project.latest().status().nodes["a"]
    assert node.counts == {"succeeded": 3}
    assert node.span == (min(task["started"] for task in tasks), max(task["ended"] for task in tasks))
    with pytest.raises(StorageError, match="journals"):
        node.task(0)
    hidden.rename(journals)
    assert [task.ended for task in node.tasks] == [task["ended"] for task in tasks]
