"""The program of a follow-up job. Stored job scripts name this module.

With the arguments `RUN_FOLDER JOB` it calls `advance`. A work job or a bundle that does so itself adds `runner`.
A retry adds `confirm` before it starts, if it was submitted by the runner that failed.
A runner whose task has failed adds `notify`, to have that reported without a wait for the rest of its array.
A runner that only wants the jobs resized that its exit releases leaves out `JOB`.
"""

from __future__ import annotations

import logging
import math
import os
import signal
import sys
import time
from contextlib import suppress
from logging.handlers import RotatingFileHandler

from ..engine.scheduler import SchedulerEngine
from ..errors import JobsHidden, SchedulerError, exit_on_error
from ..registry import load_plugin
from ..store import files, notices
from ..store.change_reports import report_change
from ..store.layout import RunFolder
from ..store.lease import lease
from ..store.ledger import NoteChanged
from ..store.run_state import Conflict, RunState
from .routing import working_time_s
from .scheduler_client import Refusal, SchedulerClient
from .sizing import has_ready_elastic_job, resize, sizing_guard

MAX_LOG_BYTES = 10 << 20
RUNNER_PATIENCE_S = 20
"""A runner holds its slots while it waits, so it soon leaves the run to a follow-up job."""


def _follow_up(state: RunState, engine: SchedulerEngine, job: int) -> None:
    # Imported late, because most calls of this program only resize.
    from .advance import advance

    stop_at = math.inf
    if job in state.jobs and (limit_s := state.jobs[job].time_s):
        signal.alarm(working_time_s(limit_s))
        stop_at = time.monotonic() + 0.95 * working_time_s(limit_s)
    try:
        advance(state, engine, follow_up=job, stop_at=stop_at)
    except JobsHidden:
        # Someone else has resumed the run, and their own follow-up jobs carry it on.
        raise
    except SchedulerError as error:
        note = f"A follow-up job could not use the scheduler, so the run needs `submit wait`. {error}"
        state.commit_regardless(NoteChanged(note))
        raise
    files.remove_if_empty(state.folder.job_output(job))


def _advance_for_runner(state: RunState, engine: SchedulerEngine, job: int) -> None:
    from .advance import advance

    advance(state, engine, runner=job, stop_at=time.monotonic() + RUNNER_PATIENCE_S)


def _confirm(state: RunState, engine: SchedulerEngine, job: int) -> None:
    from .outcomes import confirm_failures

    client, stop_at = SchedulerClient(state, engine), time.monotonic() + RUNNER_PATIENCE_S
    while not confirm_failures(client, state.jobs[job]) and time.monotonic() < stop_at:
        time.sleep(1)
    files.create(state.folder.job_confirmed(job), "")


def _notify(state: RunState, engine: SchedulerEngine, job: int) -> None:
    notices.send_due(state, on_worker=True)


def _resize_released_jobs(state: RunState, engine: SchedulerEngine) -> None:
    client = SchedulerClient(state, engine)

    def ensure_guard() -> bool:
        if not client.pending("guard"):
            client.submit_follow_up(sizing_guard(client))
        return True

    with lease(state.folder.lease), suppress(Conflict, Refusal):
        client.compare(client.read())
        if not state.closed and not state.cancelled:
            resize(client, (), ensure_guard, overdue=False)


def _log_to_run_folder(folder: RunFolder, caller: str) -> None:
    """Keep the log that `-v` shows. Callers write it while they hold the run's lease, so they take turns."""
    handler = RotatingFileHandler(
        folder.scheduler_log,
        maxBytes=MAX_LOG_BYTES,
        backupCount=1,
        encoding="utf-8",
        errors="backslashreplace",
        delay=True,
    )
    handler.setFormatter(logging.Formatter(f"%(asctime)s {os.uname().nodename} {caller}: %(message)s"))
    # A log that cannot be written must not stop the run.
    logging.raiseExceptions = False
    for package in ("submitter", "submitter_plugins"):
        logging.getLogger(package).addHandler(handler)
        logging.getLogger(package).setLevel(logging.DEBUG)


def main() -> None:
    # Leave by an exception, so that the lease is released.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("Its time is nearly up. `options.follow_up.time` gives it more."))
    folder, job = RunFolder(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else None
    purpose = "".join(sys.argv[3:])
    _log_to_run_folder(folder, "runner" if job is None else f"job {job}")
    with exit_on_error():
        state = RunState.load(folder)
        if job is None and not has_ready_elastic_job(state):
            return
        engine = load_plugin("engine", state.plan.engine)(state.plan.options)
        if job is None:
            _resize_released_jobs(state, engine)
        else:
            actions = {"": _follow_up, "runner": _advance_for_runner, "confirm": _confirm, "notify": _notify}
            try:
                actions[purpose](state, engine, job)
                if purpose in ("", "runner"):
                    report_change(state)
            finally:
                notices.wait_for_senders()
