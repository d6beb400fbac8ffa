"""One rank under `mpiexec`. It runs the role that belongs to its MPI rank."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from mpi4py import MPI

from submitter import SubmitError
from submitter.stage import Meeting, Task

from .mpi_launcher import POLL_S, role_ranks
from .stage import TrainModelArgs


class _StopService(BaseException):
    """Raised on SIGTERM, to end a service that has no handler of its own."""


def main() -> None:
    folder, logs, args_json = sys.argv[1:]
    meeting = Meeting(folder)
    role, rank = role_ranks(meeting.roles)[MPI.COMM_WORLD.Get_rank()]
    name = f"{role}.{rank}"
    meeting.publish(f"{name}.pid", os.getpid())
    with open(f"{logs}/{name}.log", "ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    try:
        task = replace(Task.from_environment(), role=role, rank=rank, ranks=meeting.roles[role], meeting=meeting)
        _run_role(TrainModelArgs.model_validate_json(args_json), task.in_chunk_folder())
    except BaseException as error:
        failed_at = time.monotonic()
        expected = isinstance(error, SubmitError)
        cause = str(error) if expected else f"{type(error).__name__}: {error}"
        print(f"error: {cause}" if expected else traceback.format_exc(), flush=True)
        meeting.publish(f"{name}.outcome", {"at": failed_at, "error": cause})
        os._exit(1)  # an orderly exit would wait in MPI_Finalize for the ranks that are still at work
    meeting.publish(f"{name}.outcome", {"error": None})


def _run_role(args: TrainModelArgs, task: Task) -> None:
    if (size := MPI.COMM_WORLD.Get_size()) == 1:
        raise SubmitError(f"mpi4py sees {size} rank: it was built for another MPI than this mpiexec's")
    model = args.build()
    work = partial(model.run_role, task, args.prepared)
    if model.roles()[task.role].service:
        _run_service(work)
    else:
        work()
        _await_all_ranks()


def _run_service(work: Callable[[], None]) -> None:
    """Run a service until the other roles have finished.

    A thread enters the final barrier at once, so the barrier opens when the other roles reach it.
    """
    others_done = threading.Event()

    def stop_when_others_finish() -> None:
        _await_all_ranks()
        others_done.set()
        os.kill(os.getpid(), signal.SIGTERM)

    def raise_stop(*_: object) -> None:
        raise _StopService

    signal.signal(signal.SIGTERM, raise_stop)
    threading.Thread(target=stop_when_others_finish, daemon=True).start()
    with suppress(_StopService):
        work()
    if not others_done.is_set():
        raise SubmitError("the service stopped before the other roles had finished")


def _await_all_ranks() -> None:
    # A blocking barrier spins, and would take a core from the ranks that are working.
    request = MPI.COMM_WORLD.Ibarrier()
    while not request.Test():
        time.sleep(POLL_S)
