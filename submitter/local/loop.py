"""The driver process: hands tasks to workers until the run ends, is paused, or loses its owner."""

from __future__ import annotations

import json
import os
import select
import signal
import sys
import time

from .. import processes
from ..engine.base import Machine
from ..errors import SubmitError, storage_error
from ..store import fan_out
from ..store.closing import close
from ..store.journal import INTERRUPTED, Attempt
from ..store.layout import RunFolder
from ..store.node_state import Verdict
from ..store.outlook import final_state, look_ahead
from ..store.run_state import Conflict, RunState
from .dispatch import Assignment, Dispatcher
from .workers import Worker

LEDGER_INTERVAL_S = 0.1


class Pool:
    def __init__(self, state: RunState, machine: Machine, attached: bool) -> None:
        self._state, self._attached = state, attached
        self._dispatcher = Dispatcher(state, machine)
        self._workers: dict[int, Worker] = {}
        self._idle: list[Worker] = []
        self._busy = 0
        self._stopping = False
        self._seen_entries = state.entries
        self._poll = select.poll()
        if attached:
            self._poll.register(0, 0)

    def stop(self, *_: object) -> None:
        self._stopping = True

    def run(self) -> None:
        next_look = 0.0
        try:
            while not self._stopping:
                if time.monotonic() >= next_look or not self._busy:
                    next_look = time.monotonic() + LEDGER_INTERVAL_S
                    self._state.read_ledger()
                try:
                    if self._step():
                        return
                except Conflict:
                    next_look = 0.0
                    continue
                self._wait()
        finally:
            self._dismiss_all()

    def _step(self) -> bool:
        """Whether the driver's work is over."""
        state = self._state
        if state.closed or not state.driver or state.driver["process"]["pid"] != os.getpid():
            return True
        if state.cancelled:
            self._dismiss_all()
            state.commit(verdicts=interruptions(state))
        self._catch_up()
        while not state.cancelled and self._dispatcher.fan_outs_due:
            due = self._dispatcher.fan_outs_due
            state.commit(expanded={str(position): fan_out.read_source(state, position) for position in due})
            self._catch_up()
        if not state.paused and not state.cancelled:
            for assignment in self._dispatcher.assignments():
                self._start(assignment)
        if self._busy:
            return False
        if outcome := final_state(state, look_ahead(state)):
            self._dismiss_all()
            close(state, outcome, lambda: self._stopping or bool(self._poll.poll(0)), driver=None)
            return True
        if not self._attached:
            state.commit(driver=None)
        return not self._attached

    def _catch_up(self) -> None:
        if self._seen_entries != self._state.entries:
            self._seen_entries = self._state.entries
            self._dispatcher.rebuild()

    def _start(self, assignment: Assignment) -> None:
        if self._idle:
            worker = self._idle.pop()
        else:
            worker = Worker(self._state)
            self._workers[worker.replies] = worker
            self._poll.register(worker.replies, select.POLLIN)
        self._busy += 1
        worker.start(assignment)

    def _wait(self) -> None:
        for descriptor, _ in self._poll.poll(LEDGER_INTERVAL_S * 1000):
            if descriptor == 0:
                self.stop()
                continue
            worker = self._workers[descriptor]
            try:
                answers = worker.receive()
            except EOFError:
                self._lose(worker)
                continue
            for ended, goes_on in answers:
                self._pass_on(worker, ended if goes_on else ended[:-1])
                # An interrupted worker is about to exit, and is dealt with then.
                if not goes_on and ended[-1].reason != INTERRUPTED:
                    self._finish(worker, ended[-1])
                    self._idle.append(worker)

    def _pass_on(self, worker: Worker, ended: list[Attempt]) -> None:
        if worker.assignment:
            worker.assignment = self._dispatcher.pass_on(worker.assignment, ended)

    def _finish(self, worker: Worker, attempt: Attempt) -> None:
        if assignment := worker.assignment:
            worker.assignment = None
            self._busy -= 1
            self._dispatcher.finish(assignment, attempt)

    def _last_recorded(self, worker: Worker, assignment: Assignment) -> Attempt:
        *ended, last = worker.recorded(assignment)
        self._pass_on(worker, ended)
        return last

    def _remove(self, worker: Worker) -> None:
        self._poll.unregister(worker.replies)
        del self._workers[worker.replies]
        if worker in self._idle:
            self._idle.remove(worker)
        worker.bury(others=[other.pid for other in self._workers.values()])

    def _lose(self, worker: Worker) -> None:
        self._remove(worker)
        if not worker.assignment:
            return
        attempt = self._last_recorded(worker, worker.assignment)
        if attempt.ended is None or attempt.reason == INTERRUPTED:
            node, chunk, *_ = worker.assignment
            verdict = Verdict(node, chunk, attempt.number, "lost", "its runner was killed")
            self._state.announce(verdicts=[verdict])
        self._finish(worker, attempt)

    def _dismiss_all(self) -> None:
        workers = list(self._workers.values())
        for worker in workers:
            worker.dismiss()
        for worker in workers:
            self._remove(worker)
            if worker.assignment:
                self._finish(worker, self._last_recorded(worker, worker.assignment))


def interruptions(state: RunState) -> list[Verdict]:
    """For the attempts that were open when their runners went. They use no retry."""
    return [
        Verdict(position, chunk, attempt.number, INTERRUPTED, "the run was stopped")
        for position, node in enumerate(state.nodes)
        for chunk, tries in node.tries.items()
        for attempt in tries.values()
        if attempt.reason is None and chunk not in node.results
    ]


def main() -> None:
    processes.become_subreaper()
    # The launcher sends this once the ledger names this process as the driver.
    go_ahead = sys.stdin.readline()
    if not go_ahead.endswith("\n"):
        return
    machine, attached = json.loads(go_ahead)
    try:
        pool = Pool(RunState.load(RunFolder(sys.argv[1])), Machine(*machine), attached)
        for number in processes.STOP_SIGNALS:
            signal.signal(number, pool.stop)
        pool.run()
    except OSError as error:
        sys.exit(str(storage_error(error)))
    except SubmitError as error:
        sys.exit(str(error))
    os._exit(0)
