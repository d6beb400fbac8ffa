from collections import Counter

import pytest

from submitter.cluster import outcomes, scheduler_client
from submitter.runner import element

from .simulation import FAULTS, simulate


@pytest.mark.slow
def test_the_promises_hold_under_every_fault():
    injected = sum(map(simulate, range(500)), Counter())
    assert all(injected[fault] > 20 for fault in FAULTS), injected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "bug", "complaint"),
    [
        (element.Element, "_unsucceeded", lambda *_: set(), "started before its prerequisites"),
        (outcomes._EndedElement, "is_fully_known", lambda *_: True, "was redone|had retries left"),
        (scheduler_client, "bind", lambda folder, job, found: found, "was redone|runs twice|too many|stalled"),
        (scheduler_client.SchedulerClient, "_count_fitting", lambda _, new, cap: len(new), "went past max_queued"),
    ],
    ids=["trusts the scheduler", "allows no grace", "does not fence an unknown outcome", "ignores the cap"],
)
def test_the_simulation_catches_a_planted_bug(monkeypatch, owner, name, bug, complaint):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(500):
            simulate(seed)
