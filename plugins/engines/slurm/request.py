"""A job in Slurm's terms, whether it then goes through sbatch or slurmrestd."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping

from submitter.engine import JobRequest

from .options import TRACKING_FLAGS, SlurmOptions, flag_name

_DEPENDENCIES = {"succeeded": "afterok", "each": "aftercorr", "ended": "afterany", "failed": "afternotok"}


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
