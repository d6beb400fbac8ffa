"""Which hosts are blamed, and which a job keeps off."""

from types import SimpleNamespace

import pytest

from submitter.cluster.bad_hosts import HostRecord
from submitter.store.journal import Attempt
from submitter.store.node_state import NodeState


def record(*histories, reason="exit", retries=3):
    """Each history is one chunk's hosts in turn. A capital letter is a success, and time goes on from left to right."""
    node, clock = NodeState(SimpleNamespace(chunks=None, input_stamps=(), retries=retries, retry_on=())), 0
    for chunk, history in enumerate(histories):
        for number, host in enumerate(history, 1):
            clock += 1
            ending = {"ended": clock, "reason": None if host.isupper() else reason}
            node.record(chunk, Attempt(number, host.lower(), started=clock, **ending))
    return HostRecord(SimpleNamespace(nodes=[node], bad_hosts={}))


@pytest.mark.parametrize(
    ("histories", "bad", "suspects"),
    [
        ("aB aB aC", ["a"], []),
        ("aB aB", [], []),
        ("A A aB aB aB", ["a"], []),
        ("aB aB aB A", [], []),
        ("aB aB a", [], ["a"]),
        ("abc abc abc", [], []),
        ("bA bA bA aB aB aB", [], []),
        ("aA aA aA", [], []),
        ("a a a b b b c c c", [], []),
    ],
    ids=[
        "several",
        "too few",
        "went bad",
        "recovered",
        "retry to come",
        "fails everywhere",
        "flaky tasks",
        "same host",
        "most hosts",
    ],
)
def test_who_is_blamed(histories, bad, suspects):
    found = record(*histories.split())
    assert (found.bad, found.suspects) == (bad, suspects)


@pytest.mark.parametrize("reason", ["out_of_memory", "timeout", "preempted", "interrupted", "changed_input"])
def test_a_failure_that_is_not_the_hosts_fault_blames_none(reason):
    assert record("aB", "aB", "aB", reason=reason).bad == []


def test_tasks_with_no_retry_left_make_no_suspect():
    assert record("a", "a", "a", retries=0).suspects == []


@pytest.mark.parametrize(
    ("usable", "failed_on", "needed", "avoided"),
    [("abc", "", 1, "a"), ("abc", "cb", 1, "ac"), ("a", "", 1, ""), ("ab", "b", 1, "a"), ("abc", "b", 2, "a")],
)
def test_enough_hosts_are_always_left(usable, failed_on, needed, avoided):
    assert record("aB", "aB", "aB").to_avoid(set(usable), failed_on, needed) == list(avoided)
