"""The process that `mpiexec` starts. It forks one rank, and records the time if a signal kills that rank.

When a signal ends one rank, `mpiexec` kills all the others at once. The recorded times show which rank died first.
"""

import os
import signal
import sys
import time

from submitter.stage import Meeting


def main() -> None:
    # Hydra, MPICH's launcher, sends this signal when another rank exits. It must not end this process or its child.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if (rank := os.fork()) == 0:
        from . import mpi_rank

        return mpi_rank.main()
    code = os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1])
    if code < 0:
        Meeting(sys.argv[1]).publish(f"{rank}.killed", time.monotonic())
    os._exit(code if code >= 0 else 128 - code)
