from collections import Counter

import pytest

from submitter.cluster import bad_hosts, outcomes, scheduler_client
from submitter.runner import element

from .model_scheduler import ModelScheduler
from .simulation import FAULTS, simulate


@pytest.mark.slow
def test_the_promises_hold_under_every_fault():
    injected = sum(map(simulate, range(500)), Counter())
    assert all(injected[fault] > 20 for fault in FAULTS), injected
    assert injected["bad host found"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "bug", "complaint"),
    [
        (element.Element, "_unsucceeded", lambda *_: set(), "started before its prerequisites"),
        (
            outcomes._EndedElement,
            "is_fully_known",
            lambda *_: True,
            "was redone|had retries left|not that of its tasks",
        ),
        (scheduler_client, "bind", lambda folder, job, found: found, "was redone|runs twice|too many|stalled"),
        (scheduler_client.SchedulerClient, "_count_fitting", lambda _, new, cap: len(new), "went past max_queued"),
        (
            ModelScheduler,
            "why_hidden",
            lambda *_: None,
            "although its job lives|was redone|runs twice|too many|left in the queue",
        ),
        (element.Element, "is_revoked", lambda _: False, "runs twice|outlived"),
        (element.Element, "_take_over", lambda _, earlier: earlier, "runs twice|was redone"),
        (bad_hosts.HostRecord, "to_avoid", lambda *_, **__: [], "went back|known to be bad"),
    ],
    ids=[
        "trusts the scheduler",
        "allows no grace",
        "does not fence an unknown outcome",
        "ignores the cap",
        "takes absence for evidence",
        "a runner outlives its job",
        "a requeued job does not wait",
        "ignores failed hosts",
    ],
)
def test_the_simulation_catches_a_planted_bug(monkeypatch, owner, name, bug, complaint):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(500):
            simulate(seed)
