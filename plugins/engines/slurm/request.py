"""Builds a Slurm job's flags and environment, for both sbatch and slurmrestd."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence

from submitter.engine import JobRequest

from .options import TRACKING_FLAGS, SlurmOptions, flag_name

_DEPENDENCIES = {"succeeded": "afterok", "each": "aftercorr", "ended": "afterany", "failed": "afternotok"}
_KEPT_SLURM_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS")
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")
_FLAG_BY_VARIABLE = {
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
"""sbatch lets each of these variables override a script's directive, so it is dropped if we set that flag."""
_ALWAYS_DROPPED = (
    "SBATCH_JOB_NAME",
    "SBATCH_ARRAY_INX",
    "SBATCH_OUTPUT",
    "SBATCH_ERROR",
    "SBATCH_WAIT",
    "SBATCH_EXPORT",
)


def output_pattern(request: JobRequest) -> str:
    """Return the value for `--output`.

    Slurm expands `%` in the whole path, unless the path has a backslash. In that case all array elements share a file.
    """
    if "\\" in request.folder.path:
        return request.folder.job_output(request.number).replace("\\", "\\\\")
    name = os.path.basename(request.folder.job_output(request.number, None if request.size is None else "%a"))
    return f"{request.folder.jobs.replace('%', '%%')}/{name}"


def job_flags(request: JobRequest, ids: Mapping[int, str], options: SlurmOptions) -> dict[str, str | None]:
    """Return the job's sbatch flags by their long names. A flag that takes no value maps to None."""
    resources, node_options = request.resources, request.options
    slots, gpus = resources.slots[0], resources.gpus[0]
    joiner = "?" if request.size is None else ","
    throttle = f"%{request.max_parallel}" if request.max_parallel else ""
    gpus *= resources.hosts if options.gpu_flag == "gpus" else 1
    typed_gpus = f"{options.gpu_type}:{gpus}" if options.gpu_type else str(gpus)
    memory_mb = resources.memory_mb and math.ceil(
        resources.memory_mb / (slots if options.memory_flag == "mem-per-cpu" else 1)
    )
    features = (
        f"({feature})" if "|" in feature and len(resources.features) > 1 else feature for feature in resources.features
    )
    values = {
        "job-name": request.name,
        "comment": request.comment,
        "array": request.size and f"0-{request.size - 1}{throttle}",
        "dependency": joiner.join(f"{_DEPENDENCIES[link.condition]}:{ids[link.job]}" for link in request.links),
        "kill-on-invalid-dep": "yes" if options.kill_on_invalid_dep and request.size and request.links else None,
        "begin": request.delay_s and f"now+{request.delay_s}",
        "nodes": resources.hosts,
        "ntasks": resources.hosts,
        "cpus-per-task": slots,
        options.memory_flag: memory_mb and f"{memory_mb}M",
        options.gpu_flag: gpus and (f"gpu:{typed_gpus}" if options.gpu_flag == "gres" else typed_gpus),
        "time": resources.time_s and math.ceil(resources.time_s / 60),
        "constraint": "&".join(features),
        "exclude": request.site and ",".join(request.site.excluded(resources)),
        "partition": resources.queue,
        "licenses": ",".join(resources.licenses),
        "account": node_options.account or options.account,
        "qos": node_options.qos or options.qos,
        "reservation": node_options.reservation or options.reservation,
        "nice": request.niceness,
        "open-mode": "append",
    }
    dropped = set(map(flag_name, options.drop_directives)) - TRACKING_FLAGS.keys()
    flags: dict[str, str | None] = {flag: str(value) for flag, value in values.items() if value and flag not in dropped}
    return flags | ({"hold": None} if request.held else {})


def clean_environment(flags: Sequence[str] = ()) -> dict[str, str]:
    """Return the environment for Slurm's commands, which sbatch also passes on to the job.

    It leaves out the variables of a surrounding job, and the user's defaults that would override `flags`.
    """
    set_flags = {flag.partition("-")[0] for flag in flags}
    in_job = "SLURM_JOB_ID" in os.environ

    def is_kept(name: str) -> bool:
        if name.startswith(("SLURM_", "SLURMD_", "SQUEUE_", "SINFO_", "SCANCEL_")):
            return name in _KEPT_SLURM_VARIABLES
        if name.startswith(("SRUN_", "PMI_", "PMIX_")) or name in _GPU_VARIABLES:
            return not in_job
        return name not in _ALWAYS_DROPPED and _FLAG_BY_VARIABLE.get(name) not in set_flags

    return {name: value for name, value in os.environ.items() if is_kept(name)}
