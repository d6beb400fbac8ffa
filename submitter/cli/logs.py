"""`submit logs`: prints tasks' logs, once or as they grow."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import click

from ..api.run import POLL_INTERVAL_S, Run
from ..errors import InputError
from ..store import files
from ..store.readiness import UNFINISHED_STATES
from ..store.status import Status, TaskStatus


def print_logs(
    run: Run, node: str | None, chunk: int | None, attempt: int | None, role: str | None, *, follow: bool
) -> None:
    printed: dict[Path, int] = {}  # bytes, by log
    last = None
    while True:
        status = run.status()
        tasks = _select_tasks(run, status, node, chunk, follow)
        logs = [entry for task in tasks for entry in _logs_of(run, task, attempt, role, follow and bool(printed))]
        has_headings = len(tasks) > 1 or len({heading for heading, _ in logs}) > 1
        for heading, path in logs:
            if (files.size(str(path)) or 0) > printed.get(path, 0):
                if has_headings and path != last:
                    click.echo(f"==> {heading} <==")
                with (last := path).open("rb") as log:
                    log.seek(printed.get(path, 0))
                    shutil.copyfileobj(log, sys.stdout.buffer)
                    printed[path] = log.tell()
                sys.stdout.buffer.flush()
        watched = status if node is None else status.nodes[node] if chunk is None or not tasks else tasks[0]
        if not follow or not status.is_live or watched.state not in UNFINISHED_STATES:
            break
        time.sleep(POLL_INTERVAL_S)
    if not printed:
        click.echo("Nothing has been printed. `submit explain` shows each task's state.", err=True)


def _select_tasks(run: Run, status: Status, node: str | None, chunk: int | None, follow: bool) -> list[TaskStatus]:
    if node is None:
        return (not follow and status.failures()) or [task for each in status.nodes.values() for task in each.tasks]
    if node in status.nodes and (chunk is None or (follow and status.nodes[node].total is None)):
        return status.nodes[node].tasks
    run.log_path(node, chunk or 0)  # raises the error for an unknown node or chunk
    return [status.nodes[node].task(chunk or 0)]


def _logs_of(
    run: Run, task: TaskStatus, attempt: int | None, role: str | None, with_previous: bool
) -> Iterator[tuple[str, Path]]:
    """Yield each log's heading and path. `with_previous` adds the attempt before, whose end may not be printed yet."""
    if task.attempts < (attempt or 1):
        return
    name = f"{task.node}[{task.chunk}]"
    for number in [attempt] if attempt else range(max(1, task.attempts - with_previous), task.attempts + 1):
        members = run.role_logs(task.node, task.chunk, number)
        chosen = [member for member in members if role in (None, member, member.partition(".")[0])]
        if role and members and not chosen:
            raise InputError(f"{task.node!r} has no role {role!r}", f"It has {', '.join(list(members)[:12])}.")
        yield from [] if role else [(name, run.log_path(task.node, task.chunk, number))]
        yield from ((f"{name} {member}", members[member]) for member in chosen)
