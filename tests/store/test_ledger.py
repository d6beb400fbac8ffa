import json
from pathlib import Path
from typing import get_args

import pytest

from submitter import Run, StorageError
from submitter.store import ledger
from submitter.store.layout import RunFolder

JOB = {"number": 2, "kind": "guard", "links": [["ended", 1]], "delay_s": 15, "node": -1, "chunks": "", "pack": 1}
JOB |= {"attempts": {}, "slots": 1, "memory_mb": None, "time_s": None, "held": False}
ACTION = {"time": 1.5, "user": "owner", "host": "login", "action": "skip", "text": "Skip: a."}
STORED = [
    (ledger.ActionNoted(ACTION), {"action": ACTION}),
    (ledger.JobsPlanned([ledger.Job(2, "guard", [ledger.Link("ended", 1)], 15)]), {"jobs": [JOB]}),
    (ledger.JobsAbandoned([3]), {"void": [3]}),
    (ledger.ElementsSettled({2: {0, 1, 2, 7}}), {"settled": {"2": "0-2,7"}}),
    (ledger.ElementsFenced({2: {4}}), {"withdrawn": {"2": "4"}}),
    (ledger.ElementsRelinked([[3, "0-1", [5]]]), {"relinked": [[3, "0-1", [5]]]}),
    (ledger.BundleRetiring(4), {"retiring": 4}),
    (ledger.FruitlessBundlesCounted([0, 2]), {"fruitless": [0, 2]}),
    (ledger.TasksUnbundled([[0, "3"]]), {"unbundled": [[0, "3"]], "unbundled_because": None}),
    (ledger.HoldsChanged({2: True}), {"held": {"2": True}}),
    (ledger.AttemptsJudged([ledger.Verdict(0, 3, 1, "lost")]), {"verdicts": [[0, 3, 1, "lost", None, None]]}),
    (ledger.RunResumed([[0, 3, 1]]), {"resumed": [[0, 3, 1]]}),
    (ledger.TasksRetried([[0, 3, 1]], [[0, 4, 2]]), {"retried": [[0, 3, 1]], "restarted": [[0, 4, 2]]}),
    (ledger.SkipsRequested([[0, "3-5"], [1, None]]), {"to_skip": [[0, "3-5"], [1, None]]}),
    (ledger.SkipsConfirmed([[0, "3"]], [[0, "4"]]), {"skipped": [[0, "3"]], "too_late": [[0, "4"]]}),
    (ledger.FailuresAllowed([2]), {"allowed": [2]}),
    (ledger.RequestsUpdated([[0, None, {"memory_mb": 5}]]), {"updated": [[0, None, {"memory_mb": 5}]]}),
    (ledger.RunPriorityChanged(2, 8), {"priority": 2, "niceness": 8}),
    (ledger.ItemListsRead({1: ["x"], 2: "no such file"}), {"expanded": {"1": ["x"], "2": "no such file"}}),
    (ledger.ReuseDecided({1: {"error": "no key"}}), {"decided": {"1": {"error": "no key"}}}),
    (ledger.ResumeTimeNoted(1.5), {"released_at": 1.5}),
    (ledger.PauseChanged(False), {"paused": False}),
    (ledger.RunCancelled(), {"cancelled": True}),
    (ledger.HiddenJobsGivenUp(), {"given_up": True}),
    (ledger.RunClosed("failed", 2, []), {"closed": "failed", "final_exit_code": 2, "spans": []}),
    (ledger.CloseTimeNoted(2.5), {"closed_at": 2.5}),
    (ledger.PublishingFailed("no room"), {"publish_error": "no room"}),
    (ledger.DriverChanged(None), {"driver": None}),
    (ledger.CapLearned(5), {"learned_cap": 5}),
    (ledger.BadHostsFound({"n1": 3}), {"bad_hosts": {"n1": 3}}),
    (ledger.FollowUpsCounted(1), {"unfinished_follow_ups": 1}),
    (ledger.IdleGuardsCounted(2), {"idle_guards": 2}),
    (ledger.NoteChanged(None), {"note": None}),
]


def test_every_event_keeps_its_stored_json(tmp_path):
    events, folder = [event for event, _ in STORED], RunFolder(str(tmp_path))
    text = ledger.encode_entry(events)
    assert json.loads(text) == {key: value for _, fields in STORED for key, value in fields.items()}
    Path(folder.ledger).mkdir()
    Path(folder.entry(1)).write_text(text)
    read = ledger.read_entry(folder, 1)
    assert (read, tuple(map(type, read))) == (events, get_args(ledger.Event))


@pytest.mark.parametrize("text", ["{", "[]", '{"closed": "failed"}', '{"settled": {"9": "0"}}', '{"jobs": [{}]}'])
def test_a_damaged_entry_is_named(project, text):
    project.pipeline({"a": {"command": "true"}})
    project.run()
    project.write(".submit/runs/1/ledger/1.json", text)
    with pytest.raises(StorageError, match=r"ledger/1\.json is damaged"):
        Run.open(project.folder)
    (project.folder / ".submit/runs/1/ledger/2.json").unlink()
    assert list(Run.all(project.folder, unfinished=True)) == []
