"""Carries out newer Meshroom's buttons for single chunks, with the run's own controls."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from submitter import InputError, Run, TaskStatus
from submitter.commands import warn
from submitter.hosts import node_names_by_uid, retry_dependent_runs

from . import status_files
from .repair import repair

WHOLE_NODE, PREPROCESS = -1, -2
"""Meshroom's own iteration numbers for these."""
_NOT_STARTED = ("waiting", "queued", "paused")


def _tasks(project: str, uid: str, iteration: int) -> Iterator[tuple[Run, TaskStatus, Path]]:
    """Yield each task that the button applies to, from the newest run that has it, with its status file."""
    seen = set()
    for run in Run.all(Path(project).parent):
        for step, name in node_names_by_uid(run).items():
            if step.partition(":")[0] != uid:
                continue
            for task in run.status(fresh=True).nodes[name].tasks:
                is_chunk = step == uid and int(task.item or 0) == iteration
                is_meant = iteration == WHOLE_NODE or is_chunk or (iteration, step) == (PREPROCESS, f"{uid}:preprocess")
                if is_meant and (step, task.item) not in seen:
                    seen.add((step, task.item))
                    yield run, task, status_files.status_file(run.metadata["host_nodes"][name]["data"], task.item or "")


def control_chunks(action: str, project: str, uid: str, iteration: int) -> None:
    if not (found := list(_tasks(project, uid, iteration))):
        raise InputError("no run has this chunk", "Press Submit to compute it.", file=project)
    by_run: dict[Run, dict[str, list[int]]] = {}
    for run, task, path in found:
        tasks = by_run.setdefault(run, {})
        if action == "stop" and task.state in (*_NOT_STARTED, "running"):
            # No control fails a task, and a skip would let its dependents go on without it.
            status_files.request_stop(path, run.id, task.attempts + (task.state != "running"))
        elif action == "restart" and task.state in _NOT_STARTED:
            status_files.stop_file(path).unlink(missing_ok=True)
        elif action != "stop" and (task.state != "succeeded" or len(found) == 1):
            tasks.setdefault(task.node, []).append(task.chunk)
    for run, tasks in by_run.items():
        if tasks:
            (run.skip if action == "skip" else run.retry)(tasks, warn=warn)
            retry_dependent_runs(run, warn)
        else:
            repair(run, run.status().work, is_over=False)
