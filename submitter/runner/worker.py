"""A long-lived local worker: takes work on standard input, and answers on standard output.

It is given one task, and perhaps followers to run next with the same grant. Those save short tasks a round trip
to the driver. They are given back as soon as a task fails or turns out not to be short.
"""

from __future__ import annotations

import json
import os
import sys
import time
from typing import Any

from ..planning.program import NodeOrder
from ..processes import identify
from ..store import files
from ..store.journal import Attempt, JournalWriter
from ..store.layout import RunFolder
from .supervisor import Supervisor
from .task import Grant, TaskRunner

FOLLOWERS_START_WITHIN_S = 0.05


def _serve(folder: RunFolder, run_id: str, cwd: str, path: str) -> None:
    supervisor = Supervisor(lifeline=0)
    journal = JournalWriter.claim(path, {"process": identify(os.getpid())}, sync=False)
    if journal is None:
        raise FileExistsError(path)
    runner = TaskRunner(folder, run_id, cwd, supervisor, journal, os.uname().nodename)
    for line in sys.stdin.buffer:
        if supervisor.stopping or not line.endswith(b"\n"):
            break
        tasks, grant = json.loads(line)
        _run_in_turn(runner, supervisor, tasks, Grant(*grant))
        if supervisor.stopping:
            break
    journal.close()


def _run_in_turn(runner: TaskRunner, supervisor: Supervisor, tasks: list[Any], grant: Grant) -> None:
    """Each answer holds the attempts that have ended, and whether the next task is running."""
    ended: list[Attempt] = []
    until = time.monotonic() + FOLLOWERS_START_WITHIN_S

    def give_back() -> None:
        if ended or tasks:
            _answer([ended, True])
            del ended[:], tasks[:]

    supervisor.on_check = give_back
    while tasks:
        new_order, chunk, values = tasks.pop(0)
        if new_order:
            order = NodeOrder.from_json(new_order)
        attempt = runner.run(order, chunk, values, grant)
        ended.append(attempt)
        if attempt.reason or supervisor.stopping or time.monotonic() > until:
            break
    _answer([ended, False])


def _answer(message: object) -> None:
    try:
        os.write(1, (files.encode(message) + "\n").encode())
    except BrokenPipeError:
        return


def main() -> None:
    folder, run_id, cwd, journal = sys.argv[1:]
    try:
        _serve(RunFolder(folder), run_id, cwd, journal)
    except OSError as error:
        _answer({"errno": error.errno, "path": error.filename})
    os._exit(0)
