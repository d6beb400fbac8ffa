"""The environment that Slurm's commands get, and that sbatch hands to a job."""

from __future__ import annotations

import os
from collections.abc import Sequence

_KEPT_FROM_SLURM = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS")
_SET_FOR_A_JOB = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")
_OVERRIDING = {
    "SBATCH_PARTITION": "partition",
    "SBATCH_ACCOUNT": "account",
    "SBATCH_QOS": "qos",
    "SBATCH_TIMELIMIT": "time",
    "SBATCH_CONSTRAINT": "constraint",
    "SBATCH_GRES": "gres",
    "SBATCH_GPUS": "gpus",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_MEM_PER_CPU": "mem",
}
"""sbatch lets these override a script's directives."""
_BREAKING = ("SBATCH_JOB_NAME", "SBATCH_ARRAY_INX", "SBATCH_OUTPUT", "SBATCH_ERROR", "SBATCH_WAIT", "SBATCH_EXPORT")


def scrubbed_environment(flags: Sequence[str] = ()) -> dict[str, str]:
    """Without what a surrounding job, or the user's defaults for Slurm's commands, would leak in."""
    set_flags = {flag.partition("-")[0] for flag in flags}
    in_job = "SLURM_JOB_ID" in os.environ

    def is_kept(name: str) -> bool:
        if name.startswith(("SLURM_", "SLURMD_", "SQUEUE_", "SINFO_", "SCANCEL_")):
            return name in _KEPT_FROM_SLURM
        if name.startswith(("SRUN_", "PMI_", "PMIX_")) or name in _SET_FOR_A_JOB:
            return not in_job
        return name not in _BREAKING and _OVERRIDING.get(name) not in set_flags

    return {name: value for name, value in os.environ.items() if is_kept(name)}
