"""One scheduler query per interval, shared by all who watch a run from this host."""

from __future__ import annotations

import os
import time
from typing import Any

from ..engine.scheduler import SchedulerEngine, Seen
from ..errors import SchedulerError
from ..names import slug
from ..ranges import format_ranges, parse_ranges
from ..store import files
from ..store.lease import lease
from ..store.run_state import RunState
from .queue import Queue


def look(state: RunState, engine: SchedulerEngine, *, fresh: bool) -> Queue:
    """Raises SchedulerError. The file is the host's own, so only one clock is ever read."""
    path = f"{state.folder.path}/queue.{slug(os.uname().nodename)}.json"
    most_age_s = 0 if fresh else engine.options.poll_s
    if (snapshot := _read(path, most_age_s)) is None:
        try:
            with lease(f"{path}.lease"):
                if (snapshot := _read(path, most_age_s)) is None:
                    snapshot = _take(state, engine)
                    files.replace(path, files.encode(snapshot))
        except OSError:
            # Someone else's run, or a full disk.
            snapshot = snapshot or _take(state, engine)
    if snapshot["error"]:
        raise SchedulerError(snapshot["error"])
    queue = Queue(state, [Seen(row[0], row[1], parse_ranges(row[2]), *row[3:]) for row in snapshot["rows"]])
    known = set(parse_ranges(snapshot["jobs"]))
    for job in state.jobs.values():
        if job.id and job.number not in known:
            queue.assume_pending(job, job.id)
    return queue


def _read(path: str, most_age_s: float) -> dict[str, Any] | None:
    snapshot: dict[str, Any] | None = files.read_json(path)
    return snapshot if snapshot and 0 <= time.time() - snapshot["taken"] < most_age_s else None


def _take(state: RunState, engine: SchedulerEngine) -> dict[str, Any]:
    jobs = format_ranges(number for number, job in state.jobs.items() if job.id)
    rows, error = [], None
    try:
        seen = engine.query(state.header.id, state.folder)
        rows = [[row.job, row.id, format_ranges(row.elements), *row[3:]] for row in seen]
    except SchedulerError as failure:
        error = str(failure)
    return {"taken": time.time(), "jobs": jobs, "rows": rows, "error": error}
