"""What code inside a task shares: its log, the names of the training roles, and the roles' meeting."""

from __future__ import annotations

from submitter.stage import Meeting, Task

SERVER, WORKER, SAMPLER = "server", "worker", "sampler"


def meeting_of(task: Task) -> Meeting:
    """Return the meeting through which this task finds the other roles."""
    if task.meeting is None:
        raise ValueError("this task is not a role")
    return task.meeting


def log(message: str) -> None:
    """Write a line to the task's log, which is its standard output."""
    # Flushed, so that a killed task's log shows how far it came.
    print(message, flush=True)
