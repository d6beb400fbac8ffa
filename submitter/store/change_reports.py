"""Runs a host application's `on_change` command, which shows the run's state in that application.

Nothing in the run depends on the command, so its failures are only logged, beside those of `finally`.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from . import files
from .run_state import RunState

if TYPE_CHECKING:
    from subprocess import Popen

TIMEOUT_S = 30.0
MIN_INTERVAL_S = 1.0


class ChangeReporter:
    """Runs the command in the background whenever `is_due` has been set, and never twice at once."""

    def __init__(self, state: RunState) -> None:
        self._state, self._command = state, state.plan.metadata.get("on_change") if state.plan.is_from_host else None
        self._process: Popen[bytes] | None = None
        self._not_before, self.is_due = 0.0, False

    @property
    def pids(self) -> list[int]:
        return [self._process.pid] if self._process else []

    def check(self) -> None:
        if self._process and self._process.poll() is not None:
            self._process, self._not_before = None, time.monotonic() + MIN_INTERVAL_S
        if self._command and self.is_due and not self._process and time.monotonic() >= self._not_before:
            self.is_due = False
            with suppress(OSError):
                self._start(self._command)

    def _start(self, command: list[str]) -> None:
        from subprocess import PIPE, Popen

        state = self._state
        env = {name: value for name, value in os.environ.items() if name not in state.plan.secret_variables}
        with open(state.folder.finally_log, "ab") as log:
            self._process = Popen(command, stdin=PIPE, stdout=log, stderr=log, cwd=state.plan.cwd, env=env)
        assert self._process.stdin
        with self._process.stdin as report:
            report.write(files.encode({"run": state.header.id, "work": state.folder.work}).encode())

    def wait(self) -> None:
        if process := self._process:
            from subprocess import TimeoutExpired

            with suppress(TimeoutExpired):
                process.wait(TIMEOUT_S)
            process.kill()
            process.wait()
            self._process = None


def report_change(state: RunState) -> None:
    """Run the command, and wait for it. A run that has closed has had its `finally` command instead."""
    reporter = ChangeReporter(state)
    reporter.is_due = not state.closed
    reporter.check()
    reporter.wait()
