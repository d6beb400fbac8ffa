"""The driver's side of the worker processes."""

from __future__ import annotations

import json
import os
import sys
from typing import NamedTuple

from .. import processes
from ..interpreter import runner_command
from ..planning.program import Chunks, NodeOrder
from ..store import files
from ..store.journal import Attempt, JournalReader
from ..store.run_state import RunState
from .dispatch import Assignment


class Answer(NamedTuple):
    ended: list[Attempt]
    """Of the assignment's chunk and its followers, in turn."""
    goes_on: bool
    """Whether the next of them is running. No later one will start."""


class Worker:
    """A new interpreter, not a fork: a task's peak memory is never reported below its parent's."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self.assignment: Assignment | None = None
        self._order: NodeOrder | None = None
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

    def start(self, assignment: Assignment) -> None:
        self.assignment = assignment
        tasks: list[object] = []
        for position, chunk in assignment.tasks:
            order = self._order if self._order and self._order.number == position else self._state.node_order(position)
            # Without the node's items, so that the worker stays small. None repeats the order before.
            sent = order._replace(chunks=Chunks(0)) if order is not self._order or not tasks else None
            self._order = order
            tasks.append((sent, chunk, order.chunk_values(chunk)))
        message = (files.encode([tasks, assignment.grant]) + "\n").encode()
        try:
            while message:
                message = message[os.write(self._tasks, message) :]
        except BrokenPipeError:
            return  # Its death shows when its replies end.

    def receive(self) -> list[Answer]:
        """Raises EOFError once the worker has gone, and OSError if it could not record a task."""
        if not (data := os.read(self.replies, 1 << 16)):
            raise EOFError
        self._unread += data
        if not self._unread.endswith(b"\n"):
            return []
        replies, self._unread = [json.loads(line) for line in self._unread.splitlines()], b""
        if isinstance(replies[-1], dict):
            raise OSError(replies[-1]["errno"], os.strerror(replies[-1]["errno"] or 0), replies[-1]["path"])
        return [Answer([Attempt(*row) for row in rows], goes_on) for rows, goes_on in replies]

    def recorded(self, assignment: Assignment) -> list[Attempt]:
        """What a worker that has gone wrote of its last tasks. It may have ended them without an answer."""
        tasks, number = assignment.tasks, assignment.grant.attempt
        records = JournalReader(self._journal).read()[-len(tasks) :]
        attempts = {(node, chunk): attempt for node, chunk, attempt in records if attempt.number == number}
        return [attempts[task] for task in tasks if task in attempts] or [Attempt(number)]

    def dismiss(self) -> None:
        """It ends its task's process tree, and exits."""
        if self._tasks >= 0:
            os.close(self._tasks)
            self._tasks = -1

    def bury(self, others: list[int]) -> None:
        self.dismiss()
        os.close(self.replies)
        if os.waitpid(self.pid, 0)[1]:
            # What a killed worker leaves falls to the driver, which is a subreaper too.
            processes.end_descendants(spare=others)
