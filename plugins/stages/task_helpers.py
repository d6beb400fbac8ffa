"""The roles of a training."""

from __future__ import annotations

from submitter.stage import Meeting, Task

SERVER, WORKER, SAMPLER = "server", "worker", "sampler"


def meeting_of(task: Task) -> Meeting:
    if task.meeting is None:
        raise ValueError("this task is not a role")
    return task.meeting


def log(message: str) -> None:
    # Flushed, so that a killed task's log shows how far it came.
    print(message, flush=True)
