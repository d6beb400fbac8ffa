"""A long-lived local worker: takes tasks on standard input, one at a time, and answers on standard output."""

from __future__ import annotations

import json
import os
import sys

from .. import files
from ..layout import RunFolder
from .journal import JournalWriter
from .processes import identify
from .program import NodeOrder
from .supervisor import Supervisor
from .task import Grant, TaskRunner


def _serve(folder: RunFolder, run_id: str, cwd: str, path: str) -> None:
    supervisor = Supervisor(lifeline=0)
    journal = JournalWriter.claim(path, {"process": identify(os.getpid())}, sync=False)
    if journal is None:
        raise FileExistsError(path)
    runner = TaskRunner(folder, run_id, cwd, supervisor, journal, os.uname().nodename)
    order = None
    for line in sys.stdin.buffer:
        if supervisor.stopping or not line.endswith(b"\n"):
            break
        new_order, chunk, values, grant = json.loads(line)
        order = NodeOrder.from_json(new_order) if new_order else order
        if order is not None:
            _answer(runner.run(order, chunk, values, Grant(*grant)))
        if supervisor.stopping:
            break
    journal.close()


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
