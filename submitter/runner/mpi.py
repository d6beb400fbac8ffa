"""Prepares a command with `mpi` to run under the site's launcher."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..planning.program import LAUNCHER, Mpi, join_words

_SET_RANK = 'SUBMIT_RANK=${PMIX_RANK:-${PMI_RANK:-${OMPI_COMM_WORLD_RANK:-${SLURM_PROCID:-0}}}} exec "$@"'
# The slots have been granted already, so Open MPI 4 and 5 need not count this host's cores.
_MPIEXEC_DEFAULTS = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def rank_values(mpi: Mpi, values: Mapping[str, str], hosts: int, of_engine: Sequence[str]) -> dict[str, str]:
    """The launcher, and the resources of one rank. Raises ValueError if nothing can start ranks on other hosts."""
    if hosts > 1 and not (mpi.launcher or of_engine):
        raise ValueError("its job has several hosts, and its script names no `mpi_launcher`")
    launcher = [*(mpi.launcher or of_engine or ["mpiexec"]), "-n", str(mpi.ranks), "sh", "-c", _SET_RANK, "sh"]
    on_host = -(-mpi.ranks // hosts)
    shares = {
        "slots": max(1, min(mpi.slots, int(values["slots"]) // on_host)),
        "gpus": min(mpi.gpus, int(values["gpus"])),
        "memory_mb": int(values["memory_mb"]) // on_host,
    }
    return {LAUNCHER: join_words(launcher), **{name: str(amount) for name, amount in shares.items()}}


def rank_variables(mpi: Mpi, inherited: Mapping[str, str]) -> dict[str, str]:
    defaults = {name: value for name, value in _MPIEXEC_DEFAULTS.items() if name not in inherited}
    return {**defaults, "SUBMIT_RANKS": str(mpi.ranks)}
