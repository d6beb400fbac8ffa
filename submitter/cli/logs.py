"""`submit logs`: prints tasks' logs, once or as they grow."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import click

from ..api.run import POLL_INTERVAL_S, Run
from ..errors import InputError
from ..planning.selection import split_selector
from ..store import files
from ..store.readiness import UNFINISHED_STATES
from ..store.status import Status, TaskStatus
from .output import printable


def print_logs(
    run: Run, node: str | None, chunk: int | None, attempt: int | None, role: str | None, *, follow: bool
) -> None:
    printed: dict[Path, int] = {}  # bytes, by log
    last, has_named_item = None, False
    while True:
        status = run.status()
        tasks = _select_tasks(run, status, node, chunk, follow)
        logs = [entry for task in tasks for entry in _logs_of(run, task, attempt, role, follow and bool(printed))]
        has_headings = len(tasks) > 1 or len({heading for heading, _ in logs}) > 1
        if chunk is not None and tasks and tasks[0].item is not None and not has_named_item:
            click.echo(printable(f"Chunk {chunk} is {tasks[0].name}."), err=True)
            has_named_item = True
        for heading, path in logs:
            if (files.size(str(path)) or 0) > printed.get(path, 0):
                if has_headings and path != last:
                    click.echo(printable(f"==> {heading} <=="))
                with (last := path).open("rb") as log:
                    log.seek(printed.get(path, 0))
                    shutil.copyfileobj(log, sys.stdout.buffer)
                    printed[path] = log.tell()
                sys.stdout.buffer.flush()
        is_going = node is None or not tasks or any(task.state in UNFINISHED_STATES for task in tasks)
        if not tasks and node in status.nodes:
            is_going = status.nodes[node].state in UNFINISHED_STATES
        if not follow or not status.is_live or not is_going:
            break
        time.sleep(POLL_INTERVAL_S)
    if not printed:
        click.echo("Nothing has been printed. `submit explain` shows each task's state.", err=True)


def _select_tasks(run: Run, status: Status, node: str | None, chunk: int | None, follow: bool) -> list[TaskStatus]:
    if node is None:
        return (not follow and status.failures()) or [task for each in status.nodes.values() for task in each.tasks]
    name = split_selector(node, status.nodes)[0]
    if follow and name in status.nodes and status.nodes[name].total is None:
        return []
    name, chunks = run.select(node, chunk)
    return status.nodes[name].tasks if chunks is None else list(map(status.nodes[name].task, chunks))


def _logs_of(
    run: Run, task: TaskStatus, attempt: int | None, role: str | None, with_previous: bool
) -> Iterator[tuple[str, Path]]:
    """Yield each log's heading and path. `with_previous` adds the attempt before, whose end may not be printed yet."""
    if task.attempts < (attempt or 1):
        return
    name = task.name
    for number in [attempt] if attempt else range(max(1, task.attempts - with_previous), task.attempts + 1):
        members = run.role_logs(task.node, task.chunk, number)
        chosen = [member for member in members if role in (None, member, member.partition(".")[0])]
        if role and members and not chosen:
            raise InputError(f"{task.node!r} has no role {role!r}", f"It has {', '.join(list(members)[:12])}.")
        yield from [] if role else [(name, _shared_log(run.log_path(task.node, task.chunk, number)))]
        yield from ((f"{name} {member}", members[member]) for member in chosen)


def _shared_log(path: Path) -> Path:
    """The chunks of a batch have one log, which is printed once."""
    return path.with_name(os.readlink(path)) if path.is_symlink() else path
