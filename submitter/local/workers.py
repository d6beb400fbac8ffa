"""The loop that hands ready tasks to worker processes. A local run's driver runs it, and so does a bundle."""

from __future__ import annotations

import json
import os
import select
import sys
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

from .. import processes
from ..interpreter import runner_command
from ..planning.chunks import Chunks
from ..planning.program import NodeManifest
from ..runner.task import SharedJob
from ..store import fan_outs, files, notices, task_checks
from ..store.change_reports import ChangeReporter
from ..store.controls import record_allowed_failures
from ..store.journal import Attempt, JournalReader
from ..store.ledger import AttemptsJudged, Verdict
from ..store.readiness import Task
from ..store.records import TaskFiles
from ..store.run_state import Conflict, RunState
from ..store.task_values import linked_values
from .dispatch import Assignment, Dispatcher
from .file_checks import FileChecks

STEP_INTERVAL_S = 0.1
TURN_INTERVAL_S = 0.5
"""How often a node that waits for another run looks at it."""


class Worker:
    """One worker process. It is a new interpreter, because a fork's size would count in its tasks' peak memory."""

    def __init__(self, state: RunState, job: SharedJob | None) -> None:
        self._state = state
        self.assignment: Assignment | None = None
        self._manifest: NodeManifest | None = None
        self._of_whole_nodes: dict[str, str] = {}
        self._knows_inputs_of: set[int] = set()
        self._unanswered: list[Task] = []
        self._unread = b""
        state.own_journals.add(name := f"worker.{os.urandom(6).hex()}")
        self._journal = f"{state.folder.journals}/{name}"
        its_input, self._tasks = os.pipe()
        self.replies, its_output = os.pipe()
        argv = runner_command(sys.executable, "submitter.runner.worker")
        argv += [
            state.folder.path,
            state.header.id,
            state.plan.cwd,
            self._journal,
            *([files.encode(job)] if job else []),
        ]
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


class WorkerPool(ABC):
    """Starts workers as they are needed, and keeps them busy with the dispatcher's assignments."""

    def __init__(
        self, state: RunState, dispatcher: Dispatcher, file_checks: FileChecks, job: SharedJob | None = None
    ) -> None:
        self._state, self._dispatcher, self._file_checks, self._job = state, dispatcher, file_checks, job
        self._workers: dict[int, Worker] = {}
        self._idle: list[Worker] = []
        self._stopping = False
        self._told_to_end: dict[Worker, str] = {}
        """The workers that have been stopped for a user's retry or skip, with the reason."""
        self._seen_entries, self._next_read, self._next_turn = state.entries, 0.0, 0.0
        self._poll, self._failure_watch = select.poll(), notices.FailureWatch(state)
        self._change_reporter = ChangeReporter(state)

    def stop(self, *_: object) -> None:
        self._stopping = True

    def run(self) -> None:
        try:
            while not self._stopping and not self._read_and_step():
                self._failure_watch.check()
                self._change_reporter.check()
                self._wait()
        finally:
            self._stop_workers()

    def _read_and_step(self) -> bool:
        while True:
            self._read()
            try:
                return self._step()
            except Conflict:
                self._state.read_ledger()

    def _read(self) -> None:
        """Take in what other processes have written."""
        if time.monotonic() >= self._next_read or not self._is_busy():
            self._next_read = time.monotonic() + STEP_INTERVAL_S
            self._state.read_ledger()

    @abstractmethod
    def _step(self) -> bool:
        """Call `_start_ready_tasks`, and return whether the loop should end."""

    def _start_ready_tasks(self) -> None:
        state = self._state
        if state.last_control:
            self._carry_out_controls()
        self._catch_up()
        self._expand_due_nodes()
        if not state.paused and not state.cancelled:
            for assignment in self._dispatcher.assignments():
                self._start(assignment)

    def _expand_due_nodes(self) -> None:
        state = self._state
        while not state.cancelled and (due := self._dispatcher.readiness.fan_outs_due):
            began, only_waiting = time.monotonic(), all(state.nodes[position].awaited_runs for position in due)
            if only_waiting and began < self._next_turn:
                return
            if not self._expand(due):
                self._next_turn = began + max(TURN_INTERVAL_S, 10 * (time.monotonic() - began))
                return
            self._catch_up()

    def _carry_out_controls(self) -> None:
        """Stop the workers whose tasks a user has retried or skipped."""
        nodes = self._state.nodes
        for worker in self._workers.values():
            if not (given := worker.assignment) or worker in self._told_to_end:
                continue
            # A worker with several short tasks may be at any of them. It soon gives the others back.
            tasks = given.tasks if nodes[given.node].planned.program.batch or not given.next_tasks else ()
            if why := next(filter(None, (nodes[p].why_to_end(chunk, given.grant.attempt) for p, chunk in tasks)), None):
                self._told_to_end[worker] = why
                worker.stop()

    def _expand(self, due: list[int]) -> bool:
        """Give fan-outs their chunks. Returns False if that must wait."""
        return fan_outs.expand(self._state, due)

    def _catch_up(self) -> None:
        """Take in what has changed besides the end of a task, and see to the files of nodes that are done."""
        dispatcher = self._dispatcher
        is_due = dispatcher.is_outdated and (time.monotonic() >= dispatcher.next_rebuild or not self._is_busy())
        if is_due or self._seen_entries != self._state.entries:
            self._seen_entries = self._state.entries
            dispatcher.rebuild()
        record_allowed_failures(self._state)
        self._file_checks.after(dispatcher.newly_done)
        dispatcher.newly_done = []

    def _is_busy(self) -> bool:
        return len(self._idle) < len(self._workers)

    def _start(self, assignment: Assignment) -> None:
        if self._idle:
            worker = self._idle.pop()
        else:
            worker = Worker(self._state, self._job)
            self._workers[worker.replies] = worker
            self._poll.register(worker.replies, select.POLLIN)
        worker.start(assignment, self._file_checks)

    def _wait(self) -> None:
        for descriptor, _ in self._poll.poll(STEP_INTERVAL_S * 1000):
            if descriptor not in self._workers:
                # The pipe from the process that this one must not outlive has closed.
                self.stop()
                continue
            worker = self._workers[descriptor]
            try:
                answers = worker.receive()
            except EOFError:
                self._handle_death(worker)
                continue
            for ended, is_busy in answers:
                # An interrupted worker is about to exit. All of its attempts are judged then.
                if not is_busy and any(attempt.reason == "interrupted" for attempt in ended):
                    continue
                self._record_progress(worker, ended if is_busy else ended[:-1])
                if not is_busy:
                    self._finish(worker, ended[-1])
                    self._idle += [worker] * (worker not in self._told_to_end)

    def _record_progress(self, worker: Worker, ended: list[Attempt]) -> None:
        if worker.assignment:
            worker.assignment = self._dispatcher.record_progress(worker.assignment, ended)

    def _finish(self, worker: Worker, attempt: Attempt) -> None:
        if assignment := worker.assignment:
            worker.assignment = None
            self._change_reporter.is_due |= attempt.reason is not None or attempt.number > 1
            self._dispatcher.finish(assignment, attempt)

    def _finish_dead(self, worker: Worker, attempts: list[Attempt]) -> None:
        self._record_progress(worker, attempts[:-1])
        self._finish(worker, attempts[-1])

    def _remove(self, worker: Worker) -> None:
        self._poll.unregister(worker.replies)
        del self._workers[worker.replies]
        if worker in self._idle:
            self._idle.remove(worker)
        worker.reap(others=self._children())

    def _children(self) -> list[int]:
        return [*(worker.pid for worker in self._workers.values()), *notices.sender_pids(), *self._change_reporter.pids]

    def _handle_death(self, worker: Worker) -> None:
        self._remove(worker)
        why = self._told_to_end.pop(worker, None)
        if not worker.assignment:
            return
        attempts = worker.recorded(worker.assignment)
        verdicts = [
            Verdict(*task, attempt.number, "interrupted" if why else "lost", why or "its runner was killed")
            for task, attempt in zip(worker.assignment.tasks, attempts, strict=False)
            if attempt.ended is None or attempt.reason == "interrupted"
        ]
        if verdicts and (why or not self._is_being_stopped()):
            self._state.commit_regardless(AttemptsJudged(verdicts))
        self._finish_dead(worker, attempts)

    def _is_being_stopped(self) -> bool:
        """Whether a worker has died only because everything here is being ended."""
        return False

    def _stop_workers(self) -> None:
        workers = list(self._workers.values())
        for worker in workers:
            worker.stop()
        for worker in workers:
            self._remove(worker)
            if worker.assignment:
                self._finish_dead(worker, worker.recorded(worker.assignment))
        self._change_reporter.wait()
