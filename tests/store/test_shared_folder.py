"""The work folder on a network file system: stale handles, and what each host has cached."""

import builtins
import errno
import itertools
import json
import os
from collections import defaultdict

import pytest

from submitter import Pipeline, Run
from submitter.runner.meeting import Meeting
from submitter.store import files, ledger
from submitter.store import lease as leases
from submitter.store.journal import Attempt, JournalReader, JournalWriter
from submitter.store.records import Checker, list_files
from tests.helpers import Project

ELSEWHERE = {"machine": "elsewhere", "pid": 1}


@pytest.fixture
def make_stale(monkeypatch):
    """Makes calls fail with ESTALE on the paths in a folder, in a pattern that repeats for each call and path."""

    def install(folder, calls, pattern=(True, False)):
        turns, failed = defaultdict(lambda: itertools.cycle(pattern)), set()

        def failing(real):
            def call(path, *arguments, **options):
                # No other host touches our own temporary files.
                is_shared = str(path).startswith(f"{folder}/") and not files.is_temporary_name(os.path.basename(path))
                if is_shared and next(turns[real, str(path)]):
                    failed.add(os.path.relpath(path, folder))
                    raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), path)
                return real(path, *arguments, **options)

            return call

        for name in calls:
            module = builtins if name == "open" else os
            monkeypatch.setattr(module, name, failing(getattr(module, name)))
        return failed

    return install


@pytest.mark.parametrize("call", ["open", "stat"])
def test_a_stale_lease_is_read_again(tmp_path, monkeypatch, make_stale, call):
    monkeypatch.setattr(leases, "EXPIRY_S", 0.05)
    (tmp_path / "lease").write_text(json.dumps(ELSEWHERE))
    failed = make_stale(tmp_path, [call])
    with leases.lease(str(tmp_path / "lease")):
        assert leases.is_held(str(tmp_path / "lease"))
    assert ("lease" in failed, os.listdir(tmp_path)) == (True, [])


def test_a_run_is_read_whole_through_stale_handles(project, make_stale):
    run = Pipeline.load(project.pipeline({"a": {"command": "echo no; exit 3", "chunks": 2}})).submit()
    run.wait()
    status = run.status().to_json()
    failed = make_stale(run._state.folder.path, ["open", "listdir"])
    run = Run.open(project.folder)
    assert (run.status().to_json(), files.last_lines(str(run.log_path("a")), 1)) == (status, "no")
    assert {path.partition("/")[0] for path in failed} >= {"plan.json", "ledger", "journals", "logs"}


def test_a_stale_result_is_not_taken_for_a_missing_one(project, make_stale):
    project.write("out/file", "text")
    expected = list_files(str(project.folder), ["out"])
    failed = make_stale(project.folder, ["stat", "lstat", "listdir"])
    assert list_files(str(project.folder), ["out"]) == expected
    assert Checker().first_change(str(project.folder), expected) is None
    assert failed == {"out", "out/file"}


def test_a_handle_that_stays_stale_is_an_error_and_not_an_absence(tmp_path, monkeypatch, make_stale):
    monkeypatch.setattr(files, "STALE_PAUSES_S", (0, 0))
    make_stale(tmp_path, ["open"], pattern=[True])
    with pytest.raises(OSError, match="Stale"):
        files.read_json(f"{tmp_path}/file")


def test_another_hosts_decision_is_seen_at_once(two_hosts):
    project = Project(two_hosts.a / "project")
    project.pipeline({"a": {"command": "false"}})
    project.run(code=1)
    here, there = (Run.open(host / "project")._state for host in (two_hosts.a, two_hosts.b))
    here.commit(ledger.NoteChanged("new"))
    assert (there.read_ledger(), there.note) == (True, "new")


def test_another_hosts_journal_is_seen_at_once(two_hosts):
    reader = JournalReader(f"{two_hosts.b}/journal")
    assert reader.read() == []
    writer = JournalWriter.claim(f"{two_hosts.a}/journal", {"restart": "0"}, sync=True)
    writer.write(0, 5, Attempt(1, started=1.0, ended=2.0))
    writer.close()
    assert ([chunk for _, chunk, _ in reader.read()], reader.end) == ([5], "finished")


def test_another_hosts_lease_is_seen_at_once(two_hosts):
    assert not leases.is_held(f"{two_hosts.b}/lease")
    with leases.lease(f"{two_hosts.a}/lease"):
        assert leases.is_held(f"{two_hosts.b}/lease")
    assert not leases.is_held(f"{two_hosts.b}/lease")


def test_a_value_that_another_host_publishes_is_seen_at_once(two_hosts):
    here, there = Meeting.create(two_hosts.a / "meeting", {}), Meeting(two_hosts.b / "meeting")
    assert there.peek("name") is None
    assert here.publish_if_first("name", 1)
    assert (there.peek("name"), there.publish_if_first("name", 2)) == (1, False)


def test_a_replaced_file_is_not_cut_to_its_cached_size(two_hosts):
    files.replace(f"{two_hosts.a}/file", '"short"')
    assert files.size(f"{two_hosts.b}/file") == 7
    files.replace(f"{two_hosts.a}/file", '"a good deal longer"')
    assert files.read_json(f"{two_hosts.b}/file") == "a good deal longer"


def test_looking_for_a_missing_file_leaves_nothing(tmp_path):
    assert files.read_json(f"{tmp_path}/file", fresh=True) is None
    assert files.read_json(f"{tmp_path}/folder/file", fresh=True) is None
    assert os.listdir(tmp_path) == []
