"""The driver's side of the worker processes."""

from __future__ import annotations

import json
import os
import sys
from typing import NamedTuple

from .. import processes
from ..interpreter import runner_command
from ..planning.program import Chunks, NodeManifest
from ..store import files
from ..store.journal import Attempt, JournalReader
from ..store.run_state import RunState
from .dispatch import Assignment


class Answer(NamedTuple):
    ended: list[Attempt]
    """The attempts that have ended, in the order of the assignment's tasks."""
    is_busy: bool
    """Whether the next task is running. Any after that are given back."""


class Worker:
    """One worker process. It is a new interpreter, because a fork's size would count in its tasks' peak memory."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self.assignment: Assignment | None = None
        self._manifest: NodeManifest | None = None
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
            manifest = (
                self._manifest
                if self._manifest and self._manifest.number == position
                else self._state.node_manifest(position)
            )
            # Without the node's items, so that the worker stays small. None means the last one sent.
            sent = manifest._replace(chunks=Chunks(0)) if manifest is not self._manifest or not tasks else None
            self._manifest = manifest
            tasks.append((sent, chunk, manifest.chunk_values(chunk)))
        message = (files.encode([tasks, assignment.grant]) + "\n").encode()
        try:
            while message:
                message = message[os.write(self._tasks, message) :]
        except BrokenPipeError:
            return  # Its death shows when its replies end.

    def receive(self) -> list[Answer]:
        """Read the worker's answers. Raises EOFError once it has exited, and OSError if it could not record a task."""
        if not (data := os.read(self.replies, 1 << 16)):
            raise EOFError
        self._unread += data
        if not self._unread.endswith(b"\n"):
            return []
        replies, self._unread = [json.loads(line) for line in self._unread.splitlines()], b""
        if isinstance(replies[-1], dict):
            raise OSError(replies[-1]["errno"], os.strerror(replies[-1]["errno"] or 0), replies[-1]["path"])
        return [Answer([Attempt(*row) for row in rows], is_busy) for rows, is_busy in replies]

    def recorded(self, assignment: Assignment) -> list[Attempt]:
        """Read a dead worker's last attempts from its journal, since it may have ended them without answering."""
        tasks, number = assignment.tasks, assignment.grant.attempt
        records = JournalReader(self._journal).read()[-len(tasks) :]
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
