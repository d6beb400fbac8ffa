"""Decides when a run next needs `advance`."""

from __future__ import annotations

from ..runs.jobs import Job, Link
from ..runs.state import RunState


def is_lenient(state: RunState, job: Job) -> bool:
    """Whether its packs report success although some chunks failed, for the sake of the others' dependents."""
    dependents = (state.plan.nodes[other] for other in state.plan.dependents[job.node])
    return job.pack > 1 and any(job.node in dependent.needs_each for dependent in dependents)


class Wake:
    """One follow-up serves the whole run. It starts when any job fails, or when a chosen one ends."""

    def __init__(self, state: RunState, held_back: bool) -> None:
        self.live = [job for job in state.jobs.values() if state.open_elements(job)]
        before_fan_out = _before_fan_outs(state)
        last_of_node = {job.node: job.number for job in self.live}
        self._must_end = {number for node, number in last_of_node.items() if node in before_fan_out}
        self._must_end.update(
            job.number for job in self.live if state.plan.nodes[job.node].retries and is_lenient(state, job)
        )
        if held_back and self.live:
            self._must_end.add(self.live[0].number)

    def links(self) -> list[Link]:
        # Waiting for the end of one job means that the follow-up always starts, and never lingers in the queue.
        ends = self._must_end or {max(self.live, key=lambda job: (job.node, job.number)).number}
        return [Link("ended" if job.number in ends else "failed", job.number) for job in self.live]

    def is_served_by(self, follow_up: Job) -> bool:
        ends = {link.job for link in follow_up.links if link.condition == "ended"}
        return self._must_end <= ends and all(job.number in follow_up.linked for job in self.live)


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
