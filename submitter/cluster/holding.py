"""Holds a paused run's pending jobs, and releases them afterwards."""

from __future__ import annotations

from .desk import Desk
from .queue import targets


def apply_pause(desk: Desk) -> None:
    """Only jobs that we held are released: a hold that someone else placed is theirs to lift."""
    state, engine = desk.state, desk.engine
    if not engine.capabilities.holds:
        return
    if state.paused:
        if unheld := {job.number: indices for job in desk.pending("work") if (indices := desk.queue.startable(job))}:
            state.commit(held=dict.fromkeys(map(str, unheld), True))
            engine.hold(targets(state, unheld))
    elif held := [job for job in state.jobs.values() if job.held and not job.is_void]:
        if waiting := targets(state, {job.number: desk.queue.pending(job) for job in held}):
            engine.release(waiting)
        state.commit(held={str(job.number): False for job in held})
