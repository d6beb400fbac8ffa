"""Finding `mpiexec`, and setting it up to start all ranks on this host."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys

HYDRA_ON_THIS_HOST = ("-launcher", "fork", "-iface", "lo", "-hosts", "127.0.0.1")


def locate_mpiexec() -> str | None:
    """Find `mpiexec`. One beside this Python is preferred, since it matches the library that mpi4py loads."""
    return shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or shutil.which("mpiexec")


def version_of(mpiexec: str) -> str:
    return subprocess.run([mpiexec, "--version"], capture_output=True, text=True, check=False).stdout


def rank_environment() -> dict[str, str]:
    """Return the environment in which to run `mpiexec`."""
    # Inside a scheduler's job, MPI would otherwise join its step, which has other ranks and hosts.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "PMI_", "PMIX_"))}
    # Otherwise MPI's network layer listens on every interface, though all ranks share the host.
    return {"UCX_TLS": "self,sm"} | env
