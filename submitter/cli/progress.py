"""Follows a run: shows its progress, handles Ctrl-C, and chooses the exit code."""

from __future__ import annotations

import signal
import sys
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

import click

from ..api.run import POLL_INTERVAL_S, Progress, Run, work_in_one_line
from ..store.status import Status
from ..views.state_styles import format_counts, format_remaining
from .output import print_json, print_status, printable, warn
from .tables import describe_stuck

if TYPE_CHECKING:
    from ..api.pipeline import Pipeline

TIMED_OUT, INTERRUPTED = 124, 130
PLAIN_PROGRESS_INTERVAL_S = 5.0


def submit_and_follow(
    pipeline: Pipeline, *, wait: bool, detach: bool, dry_run: bool, as_json: bool, **flags: Any
) -> int:
    if dry_run:
        text = pipeline.dry_run(warn=warn, **flags)
        print_json({"dry_run": text}) if as_json else click.echo(text)
        return 0
    attach = not detach and (wait or not flags["paused"])
    run = pipeline.submit(attach=attach, warn=warn, **flags)
    click.echo(printable(work_in_one_line(run)), err=True)
    return follow_or_return(run, wait, as_json)


def follow_or_return(run: Run, wait: bool, as_json: bool) -> int:
    """Follow a started or resumed run if it depends on this process or `wait` is set. Otherwise print its status."""
    if wait or run.is_attached:
        return follow(run, as_json)
    status = run.status()
    print_status(run, status, as_json)
    if not status.is_final:
        verb = "resume" if status.state == "paused" else "wait"
        click.echo(f"\nNext: submit status {run.id}, or submit {verb} {run.id}", err=True)
    return int(status.state in ("failed", "cancelled"))


def follow(run: Run, as_json: bool, timeout: float | None = None) -> int:
    """Show progress until the run ends, print its status, and return the exit code."""
    try:
        with _progress() as progress:
            status = run.wait(timeout, progress=progress)
        code = int(status.state != "succeeded")
    except TimeoutError as error:
        warn(str(error))
        status, code = run.status(), TIMED_OUT
    except KeyboardInterrupt:
        status, code = _interrupt(run), INTERRUPTED
    print_status(run, status, as_json)
    return code


def watch_progress(run: Run) -> None:
    """Show progress until the run ends or stalls. Unlike `follow`, this never submits anything."""
    with _progress() as progress:
        while (status := run.status()).is_live:
            progress(status)
            time.sleep(POLL_INTERVAL_S)


def _interrupt(run: Run) -> Status:
    # SIGINT is not ignored, so a second Ctrl-C still exits, which also ends a slow `finally` command.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if run.is_attached:
        return run.cancel()
    with suppress(OSError):
        click.echo(f"\nThe run continues. `submit cancel {run.id}` stops it.", err=True)
    return run.status()


def _progress() -> AbstractContextManager[Progress]:
    if not sys.stderr.isatty():
        return nullcontext(_PlainProgress())
    from .terminal import live_progress

    return live_progress(printable)


class _PlainProgress:
    """Progress for log files and pipes: one line every few seconds, if the counts have changed."""

    def __init__(self) -> None:
        self._last_line, self._next_at = "", 0.0
        self._notes_shown: set[str] = set()
        self._stuck_nodes: set[str] = set()

    def __call__(self, status: Status) -> None:
        line = f"run {status.run}: {format_counts(status.counts)}"
        if not status.is_final and line != self._last_line and time.monotonic() >= self._next_at:
            self._last_line, self._next_at = line, time.monotonic() + PLAIN_PROGRESS_INTERVAL_S
            remaining = format_remaining(status) if status.estimate.seconds else ""
            click.echo(printable("; ".join(filter(None, [line, remaining]))), err=True)
        for node in status.nodes.values() if status.counts["running"] else ():
            # One for each node, because a fault that stops a thousand tasks needs no thousand lines.
            if node.name not in self._stuck_nodes and node.attention:
                self._stuck_nodes.add(node.name)
                warn(describe_stuck(node.task(min(node.attention))))
        # Someone who waits must hear of a job that can never start.
        for note in status.notes if not status.is_final else ():
            if note not in self._notes_shown:
                self._notes_shown.add(note)
                warn(note)
