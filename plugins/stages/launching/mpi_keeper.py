"""What `mpiexec` starts: the parent of one rank.

When a signal ends a rank, `mpiexec` kills all the others at once. The keeper notes the time before `mpiexec` hears.
"""

import os
import signal
import sys
import time

from submitter.stage import Meeting


def main() -> None:
    # Hydra tells the other ranks of an exit with this signal, which must end neither them nor their keepers.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if (rank := os.fork()) == 0:
        from . import mpi_rank

        return mpi_rank.main()
    code = os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1])
    if code < 0:
        Meeting(sys.argv[1]).publish(f"{rank}.killed", time.monotonic())
    os._exit(code if code >= 0 else 128 - code)
