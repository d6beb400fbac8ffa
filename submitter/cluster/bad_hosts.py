"""Finds the hosts that make tasks fail, and chooses which of them a job keeps off."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from ..store.node_state import NodeState
from ..store.retries import HOST_REASONS, MIN_FAILED_TASKS, counted_failures, has_failed_for_good
from ..store.run_state import RunState

MAX_SUSPECTS = 10


class HostRecord:
    """What the run's attempts say of its hosts."""

    def __init__(self, state: RunState) -> None:
        self._succeeded_elsewhere: Counter[str] = Counter()
        self._to_be_retried: Counter[str] = Counter()
        used: set[str] = set()
        failing = [node for node in state.nodes if any(counted_failures(node, c) for c in node.running_or_failed)]
        last_of_any_node = _last_successes(state.nodes if failing else ())
        for node in failing:
            self._count(node, last_of_any_node)
            used |= hosts_used(node)
        self.newly_bad = {
            host: count
            for host, count in self._succeeded_elsewhere.items()
            if count >= MIN_FAILED_TASKS and host not in state.bad_hosts
        }
        self.bad = [*state.bad_hosts, *self.newly_bad]
        counts = self._succeeded_elsewhere + self._to_be_retried
        suspects = [host for host, n in counts.most_common() if n >= MIN_FAILED_TASKS and host not in self.bad]
        # When tasks fail on most hosts, the hosts are not the cause.
        self.suspects = suspects if len(suspects) <= min(max(1, len(used) // 2), MAX_SUSPECTS) else []
        """Hosts that will count as bad if the retries of what failed there succeed."""

    def _count(self, node: NodeState, last_of_any_node: Mapping[str | None, float]) -> None:
        # A later success on the same host, by that host's clock, shows that the host was not the cause. It must be
        # of the same node, unless only one of the node's tasks has failed.
        is_single = sum(bool(counted_failures(node, chunk)) for chunk in node.running_or_failed) == 1
        last_success = last_of_any_node if is_single else _last_successes([node])
        failed_on = {
            chunk: {
                attempt.host
                for attempt in counted_failures(node, chunk)
                if attempt.host
                and attempt.reason in HOST_REASONS
                and last_success.get(attempt.host, -math.inf) <= (attempt.started or math.inf)
            }
            for chunk in node.running_or_failed
        }
        failures = Counter(attempt.host for chunk in failed_on for attempt in counted_failures(node, chunk))
        for chunk, hosts in failed_on.items():
            if result := node.results.get(chunk):
                # If tasks often fail on the other host too, they are just unreliable.
                if failures[result.host] < MIN_FAILED_TASKS:
                    self._succeeded_elsewhere.update(hosts - {result.host})
            elif len(hosts) == 1 and not has_failed_for_good(node, chunk):
                self._to_be_retried.update(hosts)

    def to_avoid(self, usable: Collection[str] | None, failed_on: Sequence[str] = (), needed: int = 1) -> list[str]:
        """Choose as many hosts to keep off as leave `needed` of the `usable` ones. With None, any may be usable."""
        if usable is None:
            return sorted({*self.bad, *failed_on})
        left = set(usable)
        for hosts, to_keep in ((self.bad, needed), (failed_on, needed), (self.suspects, max(needed, len(left) / 2))):
            for host in hosts:
                if len(left) - 1 >= to_keep:
                    left.discard(host)
        return sorted(set(usable) - left)


def _last_successes(nodes: Iterable[NodeState]) -> dict[str | None, float]:
    """By host: when the last of these nodes' tasks that succeeded there was started."""
    last: dict[str | None, float] = {}
    for attempt in (result for node in nodes for chunk, result in node.results.items() if chunk not in node.reused):
        last[attempt.host] = max(last.get(attempt.host, 0), attempt.started or 0)
    return last


def hosts_that_failed(node: NodeState, chunks: Iterable[int]) -> list[str]:
    """The hosts on which these chunks have failed in a way that another host might not, the latest first."""
    attempts = [attempt for chunk in chunks for attempt in node.running_or_failed.get(chunk, {}).values()]
    failures = (a for a in sorted(attempts, key=lambda a: -a.number) if a.reason in (*HOST_REASONS, "timeout"))
    return list(dict.fromkeys(attempt.host for attempt in failures if attempt.host))


def hosts_used(node: NodeState) -> set[str]:
    attempts = [attempt for attempts in node.running_or_failed.values() for attempt in attempts.values()]
    attempts += [attempt for chunk, attempt in node.results.items() if chunk not in node.reused]
    return {attempt.host for attempt in attempts if attempt.host}
