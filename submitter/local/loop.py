"""The driver process: hands tasks to workers until the run ends, is paused, or loses its owner."""

from __future__ import annotations

import json
import os
import select
import signal
import sys
import time
from contextlib import suppress
from typing import Any

from .. import processes
from ..engine.base import Machine
from ..errors import exit_on_error
from ..interpreter import runner_command
from ..planning.chunks import Chunks
from ..planning.program import NodeManifest
from ..store import fan_outs, files, task_checks
from ..store.closing import close
from ..store.journal import Attempt, JournalReader
from ..store.layout import RunFolder
from ..store.ledger import AttemptsJudged, DriverChanged, Verdict
from ..store.readiness import Readiness, Task
from ..store.records import TaskFiles
from ..store.run_state import Conflict, RunState
from ..store.task_values import linked_values
from .dispatch import Assignment, Dispatcher
from .file_checks import FileChecks

LEDGER_INTERVAL_S = 0.1


class Worker:
    """One worker process. It is a new interpreter, because a fork's size would count in its tasks' peak memory."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self.assignment: Assignment | None = None
        self._manifest: NodeManifest | None = None
        self._of_whole_nodes: dict[str, str] = {}
        self._knows_inputs_of: set[int] = set()
        self._unanswered: list[Task] = []
        self._unread = b""
        self._journal = f"{state.folder.journals}/worker.{os.urandom(6).hex()}"
        its_input, self._tasks = os.pipe()
        self.replies, its_output = os.pipe()
        argv = runner_command(sys.executable, "submitter.runner.worker")
        argv += [state.folder.path, state.header.id, state.plan.cwd, self._journal]
        redirects = [(os.POSIX_SPAWN_DUP2, its_input, 0), (os.POSIX_SPAWN_DUP2, its_output, 1)]
        # Not `setsid`, which conda's builds of Python lack.
        self.pid = os.posix_spawn(sys.executable, argv, os.environ, file_actions=redirects, setpgroup=0)
        os.close(its_input)
        os.close(its_output)

    def start(self, assignment: Assignment, file_checks: FileChecks) -> None:
        self.assignment, self._unanswered = assignment, assignment.tasks
        tasks: list[object] = []
        shared_inputs = []
        for position, chunk in assignment.tasks:
            if position not in self._knows_inputs_of:
                self._knows_inputs_of.add(position)
                if inputs := task_checks.expected_inputs(self._state, position, None):
                    shared_inputs.append((position, inputs))
            previous = self._manifest
            if self._manifest is None or self._manifest.number != position:
                self._manifest = self._state.node_manifest(position)
                self._of_whole_nodes = linked_values(self._state, position, None)
            # It is sent without the node's items, so that the worker stays small. None means the last one sent.
            sent = None if tasks and self._manifest is previous else self._manifest._replace(chunks=Chunks(0))
            values = self._manifest.chunk_values(chunk) | self._of_whole_nodes
            if self._state.plan.nodes[position].needs_each:
                values |= linked_values(self._state, position, chunk)
            tasks.append((sent, chunk, values, *file_checks.before(position, chunk)))
        is_batch = bool(self._state.plan.nodes[assignment.node].program.batch)
        message = (files.encode([tasks, assignment.grant, shared_inputs, is_batch]) + "\n").encode()
        # If the worker has died, that shows when its replies end.
        with suppress(BrokenPipeError):
            files.write_all(self._tasks, message)

    def receive(self) -> list[tuple[list[Attempt], bool]]:
        """Read the worker's answers: the attempts that have ended, and whether the next task is running.

        Raises EOFError once the worker has exited, and OSError if it could not record a task.
        """
        if not (data := os.read(self.replies, 1 << 16)):
            raise EOFError
        self._unread += data
        if not self._unread.endswith(b"\n"):
            return []
        replies, self._unread = [json.loads(line) for line in self._unread.splitlines()], b""
        if isinstance(replies[-1], dict):
            raise OSError(replies[-1]["errno"], os.strerror(replies[-1]["errno"] or 0), replies[-1]["path"])
        return [([self._take(*row) for row in rows], is_busy) for rows, is_busy in replies]

    def _take(self, attempt: list[Any], record: list[Any] | None) -> Attempt:
        position, chunk = self._unanswered.pop(0)
        if record:
            self._state.records[position].add(chunk, TaskFiles(*record))
        return Attempt(*attempt)

    def recorded(self, assignment: Assignment) -> list[Attempt]:
        """Read a dead worker's last attempts from its journal, since it may have ended them without answering."""
        tasks, number = assignment.tasks, assignment.grant.attempt
        reader = JournalReader(self._journal)
        records = reader.read()
        for position, chunk, record in reader.take_files():
            self._state.records[position].add(chunk, record)
        attempts = {(node, chunk): attempt for node, chunk, attempt in records if attempt.number == number}
        return [attempts[task] for task in tasks if task in attempts] or [Attempt(number)]

    def stop(self) -> None:
        """Close the worker's input, which makes it end its task's process tree and exit."""
        if self._tasks >= 0:
            os.close(self._tasks)
            self._tasks = -1

    def reap(self, others: list[int]) -> None:
        """Wait for the worker to exit, and end what it left behind. `others` are the workers that live on."""
        self.stop()
        os.close(self.replies)
        if os.waitpid(self.pid, 0)[1]:
            # A killed worker's orphans become children of the driver, which is a subreaper too.
            processes.end_descendants(keep=others)


class WorkerPool:
    """Starts workers as they are needed, and keeps them busy with the dispatcher's assignments."""

    def __init__(self, state: RunState, machine: Machine, attached: bool) -> None:
        self._state, self._attached = state, attached
        self._dispatcher = Dispatcher(state, machine)
        self._file_checks = FileChecks(state)
        self._workers: dict[int, Worker] = {}
        self._idle: list[Worker] = []
        self._stopping = False
        self._seen_entries = state.entries
        self._poll = select.poll()
        if attached:
            self._poll.register(0, 0)

    def stop(self, *_: object) -> None:
        self._stopping = True

    def run(self) -> None:
        next_read = 0.0
        try:
            while not self._stopping:
                if time.monotonic() >= next_read or not self._is_busy():
                    next_read = time.monotonic() + LEDGER_INTERVAL_S
                    self._state.read_ledger()
                try:
                    if self._step():
                        return
                except Conflict:
                    next_read = 0.0
                    continue
                self._wait()
        finally:
            self._stop_workers()
            if not self._state.closed:
                self._file_checks.record_unfinished_nodes()

    def _step(self) -> bool:
        """Start what is ready, and return whether the driver should exit."""
        state = self._state
        if state.closed or not state.driver or state.driver["process"]["pid"] != os.getpid():
            return True
        if state.cancelled:
            self._stop_workers()
            state.commit(interruptions(state))
        self._catch_up()
        while not state.cancelled and (due := self._dispatcher.readiness.fan_outs_due):
            fan_outs.expand(state, due)
            self._catch_up()
        if not state.paused and not state.cancelled:
            for assignment in self._dispatcher.assignments():
                self._start(assignment)
        if self._is_busy():
            return False
        if outcome := Readiness(state).final_state():
            self._stop_workers()
            close(state, outcome, DriverChanged(None), should_stop=lambda: self._stopping or bool(self._poll.poll(0)))
            return True
        if not self._attached:
            state.commit(DriverChanged(None))
        return not self._attached

    def _catch_up(self) -> None:
        """Take in what has changed besides the end of a task, and see to the files of nodes that are done."""
        dispatcher = self._dispatcher
        is_due = dispatcher.is_outdated and (time.monotonic() >= dispatcher.next_rebuild or not self._is_busy())
        if is_due or self._seen_entries != self._state.entries:
            self._seen_entries = self._state.entries
            dispatcher.rebuild()
        self._file_checks.after(dispatcher.newly_done)
        dispatcher.newly_done = []

    def _is_busy(self) -> bool:
        return len(self._idle) < len(self._workers)

    def _start(self, assignment: Assignment) -> None:
        if self._idle:
            worker = self._idle.pop()
        else:
            worker = Worker(self._state)
            self._workers[worker.replies] = worker
            self._poll.register(worker.replies, select.POLLIN)
        worker.start(assignment, self._file_checks)

    def _wait(self) -> None:
        for descriptor, _ in self._poll.poll(LEDGER_INTERVAL_S * 1000):
            if descriptor == 0:
                self.stop()
                continue
            worker = self._workers[descriptor]
            try:
                answers = worker.receive()
            except EOFError:
                self._handle_death(worker)
                continue
            for ended, is_busy in answers:
                self._record_progress(worker, ended if is_busy else ended[:-1])
                # An interrupted worker is about to exit, and is dealt with then.
                if not is_busy and ended[-1].reason != "interrupted":
                    self._finish(worker, ended[-1])
                    self._idle.append(worker)

    def _record_progress(self, worker: Worker, ended: list[Attempt]) -> None:
        if worker.assignment:
            worker.assignment = self._dispatcher.record_progress(worker.assignment, ended)

    def _finish(self, worker: Worker, attempt: Attempt) -> None:
        if assignment := worker.assignment:
            worker.assignment = None
            self._dispatcher.finish(assignment, attempt)

    def _finish_dead(self, worker: Worker, attempts: list[Attempt]) -> None:
        self._record_progress(worker, attempts[:-1])
        self._finish(worker, attempts[-1])

    def _remove(self, worker: Worker) -> None:
        self._poll.unregister(worker.replies)
        del self._workers[worker.replies]
        if worker in self._idle:
            self._idle.remove(worker)
        worker.reap(others=[other.pid for other in self._workers.values()])

    def _handle_death(self, worker: Worker) -> None:
        self._remove(worker)
        if not worker.assignment:
            return
        attempts = worker.recorded(worker.assignment)
        verdicts = [
            Verdict(*task, attempt.number, "lost", "its runner was killed")
            for task, attempt in zip(worker.assignment.tasks, attempts, strict=False)
            if attempt.ended is None or attempt.reason == "interrupted"
        ]
        if verdicts:
            self._state.commit_regardless(AttemptsJudged(verdicts))
        self._finish_dead(worker, attempts)

    def _stop_workers(self) -> None:
        workers = list(self._workers.values())
        for worker in workers:
            worker.stop()
        for worker in workers:
            self._remove(worker)
            if worker.assignment:
                self._finish_dead(worker, worker.recorded(worker.assignment))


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
        pool = WorkerPool(RunState.load(RunFolder(sys.argv[1])), Machine(*machine), attached)
        for number in processes.STOP_SIGNALS:
            signal.signal(number, pool.stop)
        pool.run()
    os._exit(0)
