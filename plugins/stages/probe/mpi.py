"""The probe's measurement between two MPI ranks on this host. `mpiexec` runs this module as both ranks."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from submitter import SubmitError
from submitter.stage import install_hint

from ..mpiexec import HYDRA_ON_THIS_HOST, locate_mpiexec, rank_environment, version_of
from .report import Row
from .timing import SIZES, Payload, measure

_ROWS = TypeAdapter(list[Row])
_RESULT = "rows.json"
_START_UP_S = 120
_ECHO_TAG, _STOP_TAG = 0, 1


def why_unavailable() -> str | None:
    """Return the reason why MPI cannot be used here, or None if it can."""
    if find_spec("mpi4py") is None:
        return f"mpi4py is not installed. {install_hint('mpi')}"
    if locate_mpiexec() is None:
        return f"there is no mpiexec. {install_hint('mpi')}"
    return None


def measure_under_mpiexec(budget_s: float) -> list[Row]:
    mpiexec = str(locate_mpiexec())
    is_mpich = "HYDRA" in version_of(mpiexec)
    # Run in an empty folder, because `-m` would import a user's `json.py` from the current one.
    with tempfile.TemporaryDirectory(prefix="probe-") as folder:
        ranks = ["-n", "2", sys.executable, "-m", "mpi4py", "-m", __name__, str(budget_s)]
        try:
            subprocess.run(
                [mpiexec, *(HYDRA_ON_THIS_HOST if is_mpich else ()), *ranks],
                stdin=subprocess.DEVNULL,
                cwd=folder,
                env=rank_environment(),
                timeout=budget_s + _START_UP_S,
                check=True,
            )
        except subprocess.SubprocessError as error:
            raise SubmitError(f"MPI failed; `--transport tcp` leaves it out. {error}") from None
        return _ROWS.validate_json(Path(folder, _RESULT).read_bytes())


def _run_rank(budget_s: float) -> None:
    from mpi4py import MPI

    world, status = MPI.COMM_WORLD, MPI.Status()
    if world.size != 2:
        raise SubmitError("mpiexec and mpi4py belong to different MPI libraries")
    buffer = np.zeros(max(SIZES), np.uint8)

    def receive() -> Payload:
        world.Recv(buffer, 1 - world.rank, MPI.ANY_TAG, status)
        return buffer[: status.count]

    def round_trip(payload: Payload) -> Payload:
        world.Send(payload, 1, _ECHO_TAG)
        return receive()

    if world.rank == 0:
        Path(_RESULT).write_bytes(_ROWS.dump_json(measure(round_trip, budget_s)))
        world.Send(buffer[:0], 1, _STOP_TAG)
        return
    while True:
        payload = receive()
        if status.tag == _STOP_TAG:
            return
        world.Send(payload, 0, _ECHO_TAG)


if __name__ == "__main__":
    _run_rank(float(sys.argv[1]))
