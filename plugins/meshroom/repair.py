"""A run's `finally` command. It resets chunks that are still SUBMITTED or RUNNING, which Meshroom never does."""

from __future__ import annotations

import json
import sys
from collections import Counter
from pathlib import Path

from submitter import Run, TaskStatus
from submitter.hosts import in_flight, tasks_of

from . import status_files

_WORST_FIRST = ("ERROR", "STOPPED", "NONE", "SUCCESS")


def _status_for(task: TaskStatus) -> str:
    if task.state == "cancelled" and task.attempts:
        return "STOPPED"
    return {"succeeded": "SUCCESS", "failed": "ERROR"}.get(task.state, "NONE")


def repair(run: Run, work: str) -> None:
    """Write each task's final state to its status file, unless a later run has taken the chunk over."""
    flights = in_flight(work, besides=run.id)
    outcomes: dict[str, Counter[str]] = {}
    busy = set()
    for node, progress in tasks_of(run, run.status()):
        data, taken = node["data"], [flight.chunks for flight in flights.get(node["uid"], ())]
        if taken:
            busy.add(data["folder"])
        if progress.total is None:
            outcomes.setdefault(data["folder"], Counter())["NONE"] += 1
        for task in progress.tasks:
            chunk, status = task.item or "", _status_for(task)
            outcomes.setdefault(data["folder"], Counter())[status] += 1
            if any(chunks is None or chunk in chunks for chunks in taken):
                continue
            path = status_files.status_file(data, chunk)
            if status_files.set_if_unfinished(path, status) and status == "ERROR":
                _log_failure(path, run, task)
    for folder in outcomes.keys() - busy:
        status_files.set_if_unfinished(
            Path(folder) / "nodeStatus", next(word for word in _WORST_FIRST if outcomes[folder][word])
        )


def _log_failure(status_file: Path, run: Run, task: TaskStatus) -> None:
    """Add the cause of a failure to the chunk's log, because Meshroom had no chance to record it."""
    with status_file.with_name(f"{status_file.name.removesuffix('status')}log").open("a", errors="replace") as log:
        log.write(f"\n[DagSubmitter] {run.explain(task.node, task.chunk)}\n{run.log(task.node, task.chunk)[-4000:]}")


def main() -> None:
    report = json.load(sys.stdin)
    repair(Run.open(report["run"], work=report["work"]), report["work"])
