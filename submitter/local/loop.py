"""The driver process of a local run. It works until the run ends, is paused, or loses its owner."""

from __future__ import annotations

import json
import os
import signal
import sys

from .. import processes
from ..engine.base import Machine
from ..errors import exit_on_error
from ..store.closing import close
from ..store.controls import confirm_skips
from ..store.layout import RunFolder
from ..store.ledger import AttemptsJudged, DriverChanged, Verdict
from ..store.readiness import Readiness
from ..store.run_state import RunState
from .dispatch import Dispatcher
from .file_checks import FileChecks
from .workers import WorkerPool


class LocalPool(WorkerPool):
    """Runs all of a run's tasks, and closes it."""

    def __init__(self, state: RunState, machine: Machine, attached: bool) -> None:
        super().__init__(state, Dispatcher(state, machine), FileChecks(state))
        self._attached = attached
        if attached:
            self._poll.register(0, 0)

    def run(self) -> None:
        try:
            super().run()
        finally:
            if not self._state.closed:
                self._file_checks.record_unfinished_nodes()

    def _step(self) -> bool:
        state = self._state
        if state.closed or not state.driver or state.driver["process"]["pid"] != os.getpid():
            return True
        if state.cancelled:
            self._stop_workers()
            state.commit(interruptions(state))
        self._start_ready_tasks()
        if self._is_busy():
            return False
        if outcome := Readiness(state).final_state():
            self._stop_workers()
            close(state, outcome, DriverChanged(None), should_stop=lambda: self._stopping or bool(self._poll.poll(0)))
            return True
        if not state.paused and any(node.awaited_runs for node in state.nodes):
            return False
        if not self._attached:
            state.commit(DriverChanged(None))
        return not self._attached

    def _carry_out_controls(self) -> None:
        super()._carry_out_controls()
        if any(node.unconfirmed_skips for node in self._state.nodes):
            confirm_skips(self._state, self._dispatcher.started())


def interruptions(state: RunState) -> AttemptsJudged:
    """Judge the attempts that were running when the run was stopped. They use no retry."""
    verdicts = [
        Verdict(position, chunk, attempt.number, "interrupted", "the run was stopped")
        for position, node in enumerate(state.nodes)
        for chunk, attempts in node.running_or_failed.items()
        for attempt in attempts.values()
        if attempt.reason is None and chunk not in node.results
    ]
    return AttemptsJudged(verdicts)


def main() -> None:
    processes.become_subreaper()
    # The launcher sends this once the ledger names this process as the driver.
    go_ahead = sys.stdin.readline()
    if not go_ahead.endswith("\n"):
        return
    machine, attached = json.loads(go_ahead)
    with exit_on_error():
        pool = LocalPool(RunState.load(RunFolder(sys.argv[1])), Machine(*machine), attached)
        for number in processes.STOP_SIGNALS:
            signal.signal(number, pool.stop)
        pool.run()
    os._exit(0)
