"""Lists a run's jobs, whoever submitted them, and refuses to when the scheduler may be hiding some."""

from __future__ import annotations

import os
import pwd

from ..engine.scheduler import SchedulerEngine, Seen
from ..errors import JobsHidden
from ..store.ledger import Owner
from ..store.run_state import RunState


def list_jobs(state: RunState, engine: SchedulerEngine) -> list[Seen]:
    """Return a listing in which a job that is missing has ended. Raises JobsHidden if that cannot be promised."""
    if not state.jobs:
        return []
    owners = _owners(state)
    listing = engine.query_owners(state.header.id, state.folder, set(owners.values()))
    # One live job shows that its owner's jobs can be seen. An engine may know of ended ones from the run's folder.
    visible = {owners.get(row.job) for row in listing if row.phase != "ended"}
    for owner in sorted(_current_owners(state, owners) - visible):
        if why := engine.why_hidden(owner):
            who = user_name(owner.user) + (f" on {owner.scheduler}" if owner.scheduler else "")
            raise JobsHidden(
                f"The jobs of run {state.header.id} cannot be seen from here, and may still be running: {why}.\n"
                f"  Nothing is decided or changed without them. {who} can act on the run. "
                "If nobody can, `submit cancel --abandon` gives the jobs up."
            )
    return listing


def may_be_hidden(state: RunState, engine: SchedulerEngine) -> bool:
    return any(map(engine.why_hidden, _current_owners(state, _owners(state))))


def _owners(state: RunState) -> dict[int, Owner]:
    """By job. Format 1 does not record it, and the owner of the run's folder is the best guess."""
    guess = Owner(str(os.stat(state.folder.path).st_uid))
    return {number: job.owner or guess for number, job in state.jobs.items()}


def _current_owners(state: RunState, owners: dict[int, Owner]) -> set[Owner]:
    """The owners of the jobs that may be live. A run closes only once all its work has left the queue."""
    return {owners[n] for n, job in state.jobs.items() if n > state.jobs_known_ended and not job.is_void}


def user_name(user: str) -> str:
    try:
        return pwd.getpwuid(int(user)).pw_name
    except (ValueError, KeyError):
        return user
