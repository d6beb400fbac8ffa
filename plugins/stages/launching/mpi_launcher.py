"""Starts a model's roles as the ranks of one `mpiexec`, and reports which of them failed."""

from __future__ import annotations

import math
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

from submitter import InputError, SubmitError
from submitter.stage import Meeting, Task, install_hint, module_command

from ..model_base import Role
from ..mpiexec import HYDRA_ON_THIS_HOST, locate_mpiexec, rank_environment, version_of

ROLE_LOGS_VARIABLE = "SUBMIT_ROLE_LOGS"
POLL_S = 0.05
GRACE_S = 3
# Hydra would kill every rank as soon as one dies, and leave no trace of which was first.
HYDRA_OPTIONS = (*HYDRA_ON_THIS_HOST, "-disable-auto-cleanup")
OPEN_MPI_OPTIONS = ("--oversubscribe", "--bind-to", "none")


def require_mpiexec() -> str:
    """Return the path of `mpiexec`, or raise if it or mpi4py is missing."""
    found = locate_mpiexec()
    if found is None or find_spec("mpi4py") is None:
        missing = "mpiexec" if found is None else "mpi4py"
        raise InputError(f"LocalMPI needs {missing}", install_hint("mpi"), place="--engine")
    return found


def role_ranks(counts: Mapping[str, int]) -> list[tuple[str, int]]:
    """List, for each MPI rank, its role and its rank within that role."""
    return [(role, rank) for role in sorted(counts) for rank in range(counts[role])]


def run_under_mpiexec(roles: Mapping[str, Role], args_json: str, task: Task) -> None:
    """Run all roles, and copy their logs to this task's log. Raise as soon as one fails."""
    counts = {name: role.count for name, role in roles.items()}
    names = [f"{role}.{rank}" for role, rank in role_ranks(counts)]
    logs = Path(os.environ.get(ROLE_LOGS_VARIABLE) or task.out / "logs")
    logs.mkdir(parents=True, exist_ok=True)
    folder = task.out / ".meeting"
    shutil.rmtree(folder, ignore_errors=True)  # a killed attempt leaves it
    meeting = Meeting.create(folder, counts)
    rank_command = module_command(sys.executable, f"{__package__}.mpi_keeper")
    command = [*_mpiexec_command(), "-n", str(len(names)), *rank_command, str(folder), str(logs), args_json]
    threads = str(max(1, task.slots // len(names)))
    env = rank_environment() | dict.fromkeys(("SUBMIT_SLOTS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), threads)

    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        files = {name: stack.enter_context(_new_log(logs / f"{name}.log")) for name in names}
        stack.callback(_copy_new_lines, files)
        print(f"mpiexec starts {len(names)} ranks: {', '.join(names)}. Their logs are in {logs}", flush=True)
        mpiexec = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL)
        stack.callback(_stop, mpiexec)
        while True:
            code = mpiexec.poll()
            if failure := _first_failure(meeting, names):
                raise SubmitError(failure)
            if code == 0:
                return
            if code is not None:
                raise SubmitError(f"mpiexec ended with the code {code}")
            _copy_new_lines(files)
            time.sleep(POLL_S)


def _new_log(path: Path) -> BinaryIO:
    """Create an empty log for a rank. The output of earlier attempts is still in the task's own logs."""
    path.unlink(missing_ok=True)  # it may be a link to the log of a run on another engine
    return path.open("x+b")


def _mpiexec_command() -> list[str]:
    program = require_mpiexec()
    version = version_of(program)
    if "HYDRA" in version:
        return [program, *HYDRA_OPTIONS]
    return [program, *(OPEN_MPI_OPTIONS if "Open" in version else ())]


def _first_failure(meeting: Meeting, names: Sequence[str]) -> str | None:
    """Describe the failure that caused any others, or return None if no rank has failed.

    A rank that died without reporting an outcome is taken as the cause. Otherwise the earliest error is.
    """
    # A rank reports before it exits, so the reports are read after the processes have been looked at.
    gone = {name: pid for name in names if (pid := meeting.peek(f"{name}.pid")) and not _is_alive(pid)}
    reports = {name: meeting.peek(f"{name}.outcome") for name in names}
    if killed := [name for name in gone if reports[name] is None]:
        first = min(killed, key=lambda name: meeting.peek(f"{gone[name]}.killed") or math.inf)
        return f"the role {first} was killed or crashed"
    failed = [(report["at"], name, report["error"]) for name, report in reports.items() if report and report["error"]]
    if not failed:
        return None
    _, name, error = min(failed)
    return f"the role {name} failed: {error}"


def _is_alive(pid: int) -> bool:
    try:
        # A dying process loses its memory map before its sockets close and its peers notice.
        return not Path(f"/proc/{pid}/statm").read_text().startswith("0 ")
    except OSError:
        return False


def _copy_new_lines(files: Mapping[str, BinaryIO]) -> None:
    """Copy the ranks' new whole lines to this task's log."""
    for name, file in files.items():
        lines, newline, rest = file.read().rpartition(b"\n")
        file.seek(-len(rest), os.SEEK_CUR)
        for line in (lines + newline).decode(errors="replace").splitlines():
            print(f"[{name}] {line}", flush=True)


def _stop(mpiexec: subprocess.Popen[bytes]) -> None:
    """Stop `mpiexec`, which passes SIGTERM on to the ranks. If it has to be killed, its proxy process kills them."""
    mpiexec.terminate()
    try:
        mpiexec.wait(GRACE_S)
    except subprocess.TimeoutExpired:
        mpiexec.kill()
        mpiexec.wait()
