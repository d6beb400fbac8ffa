"""What is done, what has failed for good, and what that blocks."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from .run_state import RunState


class NodeOutlook(NamedTuple):
    complete: bool
    needs_met: bool
    """Every node that it waits for as a whole is complete."""
    failed: set[int]
    blocked: Collection[int]
    doomed: bool
    """It can no longer complete."""
    has_work: bool


_COMPLETE = NodeOutlook(True, True, set(), (), False, False)


def look_ahead(state: RunState) -> list[NodeOutlook]:
    if state.closed == "succeeded":
        return [_COMPLETE] * len(state.nodes)
    outlooks: list[NodeOutlook] = []
    for position, node in enumerate(state.nodes):
        needs = [outlooks[other] for other in state.whole_needs(position)]
        needs_met = all(need.complete for need in needs)
        if needs_met and not node.tries and not node.planned.needs_each and node.is_done:
            outlooks.append(_COMPLETE)
            continue
        cut_off = node.error is not None or any(need.doomed for need in needs)
        blocked: Collection[int] = range(node.total)
        if not cut_off:
            blocked = set()
            for other in node.planned.needs_each:
                if state.nodes[other].chunks is None and outlooks[other].doomed:
                    blocked.update(range(node.total))
                blocked.update(outlooks[other].failed, outlooks[other].blocked)
        failed = {chunk for chunk in node.tries if node.has_given_up(chunk)}
        doomed = cut_off or bool(failed or blocked)
        known = node.chunks is not None
        complete = known and not doomed and needs_met and len(node.results) == node.total
        left = node.total - len(node.results) - len(failed) - len(blocked)
        outlooks.append(NodeOutlook(complete, needs_met, failed, blocked, doomed, left > 0 if known else not doomed))
    return outlooks


def is_ready(state: RunState, outlooks: list[NodeOutlook], position: int, chunk: int) -> bool:
    """Whether all of a chunk's prerequisites have succeeded."""
    partners = state.plan.nodes[position].needs_each
    return outlooks[position].needs_met and all(chunk in state.nodes[other].results for other in partners)


def final_state(state: RunState, outlooks: list[NodeOutlook]) -> str | None:
    """None while there is work left."""
    if all(outlook.complete for outlook in outlooks):
        return "succeeded"
    if state.cancelled:
        return "cancelled"
    if any(outlook.has_work for outlook in outlooks):
        return None
    reasons = {
        attempt.reason
        for node, outlook in zip(state.nodes, outlooks, strict=True)
        for chunk in outlook.failed
        if (attempt := node.latest(chunk))
    }
    return "cancelled" if reasons == {"cancelled"} else "failed"
