"""A job in Slurm's terms, whether it then goes through sbatch or slurmrestd."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence

from submitter.engine import JobRequest

from .options import TRACKING_FLAGS, SlurmOptions, flag_name

_DEPENDENCIES = {"succeeded": "afterok", "each": "aftercorr", "ended": "afterany", "failed": "afternotok"}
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


def output_pattern(request: JobRequest) -> str:
    """Slurm expands `%` in the whole path, unless the path holds a backslash: then all elements share a file."""
    if "\\" in request.folder.path:
        return request.folder.job_output(request.number).replace("\\", "\\\\")
    name = os.path.basename(request.folder.job_output(request.number, None if request.size is None else "%a"))
    return f"{request.folder.jobs.replace('%', '%%')}/{name}"


def job_flags(request: JobRequest, ids: Mapping[int, str], options: SlurmOptions) -> dict[str, str | None]:
    """By sbatch's long names. A flag that takes no value has None."""
    asked, own = request.resources, request.options
    slots, gpus = asked.slots[0], asked.gpus[0]
    joiner = "?" if request.size is None else ","
    throttle = f"%{request.max_parallel}" if request.max_parallel else ""
    gpus *= asked.hosts if options.gpu_flag == "gpus" else 1
    typed_gpus = f"{options.gpu_type}:{gpus}" if options.gpu_type else str(gpus)
    memory_mb = asked.memory_mb and math.ceil(asked.memory_mb / (slots if options.memory_flag == "mem-per-cpu" else 1))
    features = (f"({feature})" if "|" in feature and len(asked.features) > 1 else feature for feature in asked.features)
    values = {
        "job-name": request.name,
        "comment": request.comment,
        "array": request.size and f"0-{request.size - 1}{throttle}",
        "dependency": joiner.join(f"{_DEPENDENCIES[link.condition]}:{ids[link.job]}" for link in request.links),
        "kill-on-invalid-dep": "yes" if options.kill_on_invalid_dep and request.size and request.links else None,
        "begin": request.delay_s and f"now+{request.delay_s}",
        "nodes": asked.hosts,
        "ntasks": asked.hosts,
        "cpus-per-task": slots,
        options.memory_flag: memory_mb and f"{memory_mb}M",
        options.gpu_flag: gpus and (f"gpu:{typed_gpus}" if options.gpu_flag == "gres" else typed_gpus),
        "time": asked.time_s and math.ceil(asked.time_s / 60),
        "constraint": "&".join(features),
        "exclude": request.site and ",".join(request.site.excluded(asked)),
        "partition": asked.queue,
        "licenses": ",".join(asked.licenses),
        "account": own.account or options.account,
        "qos": own.qos or options.qos,
        "reservation": own.reservation or options.reservation,
        "nice": request.niceness,
        "open-mode": "append",
    }
    dropped = set(map(flag_name, options.drop_directives)) - TRACKING_FLAGS.keys()
    flags: dict[str, str | None] = {flag: str(value) for flag, value in values.items() if value and flag not in dropped}
    return flags | ({"hold": None} if request.held else {})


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
