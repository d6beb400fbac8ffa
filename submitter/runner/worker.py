"""A long-lived worker of the local engine or of a bundle. It takes tasks on its input, and answers on its output.

Short tasks come several at a time, to save round trips to the driver. The worker gives the rest back as soon as
one fails or turns out not to be short.
"""

from __future__ import annotations

import json
import os
import select
import sys
import time
from contextlib import suppress
from typing import Any

from ..planning.program import NodeManifest
from ..processes import identify
from ..store import files
from ..store.expected import TaskChecks
from ..store.journal import JournalWriter
from ..store.layout import RunFolder
from .supervisor import Supervisor
from .task import Grant, SharedJob, TaskOrder, TaskRunner

NEXT_TASKS_START_WITHIN_S = 0.05
IDLE_INTERPRETER_S = 1.0
"""How long an interpreter may hold its memory and GPUs while no call comes."""


def _serve(folder: RunFolder, run_id: str, cwd: str, path: str, job: SharedJob | None) -> None:
    supervisor = Supervisor(parent_pipe=0)
    journal = JournalWriter.claim(path, {"process": identify(os.getpid())}, sync=job is not None)
    if journal is None:
        raise FileExistsError(path)
    runner = TaskRunner(
        folder, run_id, cwd, supervisor, journal, *((job.host, job.name) if job else [os.uname().nodename])
    )
    if job:
        from .element import Revocation

        runner.shares_job, runner.is_revoked = True, Revocation(job.revocation, job.grace_s).is_there
    supervisor.on_check = runner.is_stopping
    for line in sys.stdin.buffer:
        if runner.is_stopping() or not line.endswith(b"\n"):
            break
        tasks, grant, shared_inputs, is_batch = json.loads(line)
        runner.files.inputs.shared.update(shared_inputs)
        if is_batch:
            _run_together(runner, tasks, Grant(*grant))
        else:
            _run_in_turn(runner, supervisor, tasks, Grant(*grant))
        if supervisor.stopping:
            break
        if runner.interpreter and not select.select([0], [], [], IDLE_INTERPRETER_S)[0]:
            runner.end_interpreter()
    runner.end_interpreter()
    journal.close()


def _run_in_turn(runner: TaskRunner, supervisor: Supervisor, tasks: list[Any], grant: Grant) -> None:
    """Run tasks one after another. Each answer has the ended attempts and records, and whether a task is running."""
    ended: list[object] = []
    until = time.monotonic() + NEXT_TASKS_START_WITHIN_S

    def give_back() -> None:
        if ended or tasks:
            _answer([ended, True])
            del ended[:], tasks[:]
        runner.is_stopping()

    supervisor.on_check = give_back
    while tasks:
        new_manifest, chunk, values, checks, fault = tasks.pop(0)
        if new_manifest:
            manifest = NodeManifest.from_json(new_manifest)
        attempt, record = runner.run(manifest, TaskOrder(chunk, values, TaskChecks(*checks), fault), grant)
        ended.append((attempt, record and record.row()))
        if attempt.reason or supervisor.stopping or time.monotonic() > until:
            break
    supervisor.on_check = runner.is_stopping
    _answer([ended, False])


def _run_together(runner: TaskRunner, tasks: list[Any], grant: Grant) -> None:
    from .batch import run_batch

    orders = [TaskOrder(chunk, values, TaskChecks(*checks), fault) for _, chunk, values, checks, fault in tasks]
    ended = run_batch(runner, NodeManifest.from_json(tasks[0][0]), orders, grant)
    _answer([[(attempt, record and record.row()) for attempt, record in ended], False])


def _answer(message: object) -> None:
    with suppress(BrokenPipeError):
        files.write_all(1, f"{files.encode(message)}\n".encode())


def main() -> None:
    folder, run_id, cwd, journal, *job = sys.argv[1:]
    try:
        _serve(RunFolder(folder), run_id, cwd, journal, SharedJob(*json.loads(job[0])) if job else None)
    except OSError as error:
        _answer({"errno": error.errno, "path": error.filename})
    os._exit(0)
