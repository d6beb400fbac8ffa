"""Tells a task with `checkpoint` to save its work, before its time limit or when its job is about to be ended."""

from __future__ import annotations

import signal
from collections.abc import Callable

from .. import processes
from ..planning.program import Checkpoint
from .supervisor import STOPPED, Outcome, Supervisor


class Notice:
    """The signal of one attempt. `is_given_up` says whether the job is being cancelled, which gets no notice."""

    def __init__(
        self,
        rule: Checkpoint,
        time_s: int | None,
        is_mpi: bool,
        supervisor: Supervisor,
        is_given_up: Callable[[], bool],
    ) -> None:
        self._rule, self._is_mpi, self._supervisor, self._is_given_up = rule, is_mpi, supervisor, is_given_up
        self._before_s = rule.before_s if time_s is None or rule.before_s < time_s else time_s / 2
        self._due_s = None if time_s is None else time_s - self._before_s
        self._sent_at_s: float | None = None
        self._is_for_stop = False
        self._has_seen_stop = False
        supervisor.is_warned = False

    def is_saving(self, elapsed_s: float, pid: int | None) -> bool:
        """Send the signal if it is due, and return whether the task still has time to act on it.

        `pid` is the command's, or None once that has exited.
        """
        supervisor = self._supervisor
        if supervisor.stopping and not self._has_seen_stop:
            self._has_seen_stop = True
            if not supervisor.is_signalled or self._is_given_up():
                self._before_s = 0
                return False
        is_due = supervisor.is_warned or (self._due_s is not None and elapsed_s >= self._due_s)
        if self._sent_at_s is None and pid is not None and self._before_s and (is_due or supervisor.stopping):
            self._sent_at_s, self._is_for_stop = elapsed_s, not is_due
            # An MPI launcher passes the signal on to its ranks, and its helpers would die of it.
            processes.send(
                [pid] if self._is_mpi else processes.descendants(), signal.Signals[f"SIG{self._rule.signal}"]
            )
        return self._sent_at_s is not None and elapsed_s < self._sent_at_s + self._before_s

    def wake_at_s(self) -> float | None:
        return self._due_s if self._sent_at_s is None else self._sent_at_s + self._before_s

    def conclude(self, outcome: Outcome, has_no_restart_left: bool) -> Outcome:
        """After the signal, the task starts again however it has ended."""
        if self._sent_at_s is None or outcome.reason == "out_of_memory":
            return outcome
        if self._is_for_stop or not self._before_s:
            return outcome._replace(reason=STOPPED[0], detail=STOPPED[1])
        if has_no_restart_left:
            detail = f"it had not finished after its last restart (`checkpoint.max` is {self._rule.max_restarts})"
            return outcome._replace(reason="timeout", detail=detail)
        return outcome._replace(reason="checkpointed", detail=f"it got SIG{self._rule.signal} to save its work")
