"""What a follow-up job starts: `RUN_FOLDER JOB`. A runner's nudge leaves out the job."""

from __future__ import annotations

import os
import signal
import sys

from ..engine.scheduler import SchedulerEngine
from ..errors import SchedulerError, SubmitError, storage_error
from ..registry import engine_class
from ..store import files
from ..store.layout import RunFolder
from ..store.outlook import look_ahead
from ..store.run_state import RunState
from .advance import advance, nudge
from .sizing import is_elastic, ready_elements


def _anything_to_size(state: RunState) -> bool:
    outlooks = look_ahead(state)
    return any(
        is_elastic(state, job.node) and ready_elements(state, outlooks, job, state.open_elements(job))
        for job in state.jobs.values()
        if job.kind == "work" and job.links
    )


def _follow_up(folder: RunFolder, job: int | None) -> None:
    state = RunState.load(folder)
    if job is None and not _anything_to_size(state):
        return
    engine = engine_class(state.plan.engine)(state.plan.options)
    assert isinstance(engine, SchedulerEngine)
    if job is None:
        nudge(state, engine)
        return
    try:
        advance(state, engine, follow_up=job)
    except SchedulerError as error:
        state.announce(note=f"A follow-up job could not use the scheduler, so the run needs `submit wait`. {error}")
        raise
    output = folder.job_output(job)
    if os.path.exists(output) and not os.path.getsize(output):
        files.remove(output)


def main() -> None:
    # Leave by an exception, so that the lease is given up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        _follow_up(RunFolder(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else None)
    except OSError as error:
        sys.exit(str(storage_error(error)))
    except SubmitError as error:
        sys.exit(str(error))
