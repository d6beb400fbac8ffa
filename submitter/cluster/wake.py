"""Decides when a run next needs `advance`."""

from __future__ import annotations

from ..store.jobs import Job, Link
from ..store.run_state import RunState
from .arrange import Arrangement, Limits

MAX_EARLY_FOLLOW_UPS = 8


def is_lenient(state: RunState, job: Job) -> bool:
    """Whether its packs report success although some chunks failed, for the sake of the others' dependents."""
    dependents = (state.plan.nodes[other] for other in state.plan.dependents[job.node])
    return job.pack > 1 and any(job.node in dependent.needs_each for dependent in dependents)


class Wake:
    """The follow-ups that a run needs."""

    def __init__(self, state: RunState, arrangement: Arrangement, limits: Limits) -> None:
        self.live = [job for job in state.jobs.values() if state.open_elements(job)]
        self._state, self._style, self._is_capped = state, limits.capabilities.follow_ups, limits.cap is not None
        self._patrols = limits.capabilities.parks_silently and not state.paused and not self._is_capped
        before_fan_out = _before_fan_outs(state)
        last_of_node = {job.node: job.number for job in self.live}
        self._must_end = {number for node, number in last_of_node.items() if node in before_fan_out}
        self._must_end.update(
            job.number
            for job in self.live
            if job.number in arrangement.in_the_way or (state.plan.nodes[job.node].retries and is_lenient(state, job))
        )
        if arrangement.held_back and self.live:
            self._must_end.add(self.live[0].number)

    def wanted(self) -> list[list[Link]]:
        """The links of each. One with none is on a timer."""
        if not self.live:
            return [] if self._state.paused else [[]]
        if self._style == "timer":
            return [[]]
        if self._style == "all":
            return self._without_any_of() + [[]] * self._patrols
        # One serves the whole run. Waiting for the end of one job means that it always starts, and never lingers.
        ends = self._must_end or {max(self.live, key=lambda job: (job.node, job.number)).number}
        return [[Link("ended" if job.number in ends else "failed", job.number) for job in self.live]]

    def _without_any_of(self) -> list[list[Link]]:
        """One after each of the first few jobs whose end may call for action, and one after all."""
        urgent = [job for job in self.live if job.number in self._must_end or self._state.plan.nodes[job.node].retries]
        early = [[Link("ended", job.number)] for job in urgent[:MAX_EARLY_FOLLOW_UPS]]
        wanted = [*early, *([[Link("ended", job.number) for job in self.live]] if len(self.live) > len(early) else [])]
        return wanted[:1] if self._is_capped else wanted

    def is_served(self, links: list[Link], follow_up: Job) -> bool:
        """Whether a pending follow-up does as well as one with these links."""
        if not links or not follow_up.links:
            return links == follow_up.links
        if self._style == "all":
            return follow_up.linked.intersection(job.number for job in self.live) == {link.job for link in links}
        ends = {link.job for link in follow_up.links if link.condition == "ended"}
        return self._must_end <= ends and all(link.job in follow_up.linked for link in links)


def _before_fan_outs(state: RunState) -> set[int]:
    """The nodes whose end lets an item list be read."""
    waiting = [p for p, node in enumerate(state.nodes) if node.chunks is None and node.planned.source]
    found: set[int] = set()
    for position in waiting:
        for other in set(state.whole_needs(position)) - found:
            found.add(other)
            if not state.nodes[other].total:
                waiting.append(other)
    return found
