"""Builds a Slurm job's flags, for both sbatch and slurmrestd."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence

from submitter.engine import UNKNOWN_MEMORY_MB, JobRequest, Prerequisite, Resources, Target, format_ranges

from .directives import Flags, readable_flags
from .options import TRACKING_FLAGS, SlurmOptions, flag_name

MAX_SIGNAL_S = 65535
_DEPENDENCIES = {"succeeded": "afterok", "each": "aftercorr", "ended": "afterany", "failed": "afternotok"}
_WITHOUT_ARRAYS = {**_DEPENDENCIES, "each": "afterok"}


def has_arrays(options: SlurmOptions, limits: Mapping[str, str]) -> bool:
    return options.max_array != 1 and limits.get("MaxArraySize") != "0"


def is_array(request: JobRequest, options: SlurmOptions) -> bool:
    """Work is an array, even of one element, unless the site has arrays turned off."""
    return request.size is not None and has_arrays(options, request.site.limits if request.site else {})


def id_argument(target: Target) -> str:
    return target.id if target.elements is None else f"{target.id}_[{format_ranges(target.elements)}]"


def dependency(prerequisites: Sequence[Prerequisite], *, in_arrays: bool) -> str:
    """Return the value that makes a pending job wait for all of these. Slurm reads `0` as no dependency."""
    conditions = _DEPENDENCIES if in_arrays else _WITHOUT_ARRAYS
    terms = (f"{conditions[kind]}:{id_argument(job) if in_arrays else job.id}" for kind, job in prerequisites)
    return ",".join(terms) or "0"


def memory_per_cpu_mb(resources: Resources, options: SlurmOptions) -> int | None:
    """Return the value for `--mem-per-cpu`, or None if memory is not asked for in that way."""
    is_used = options.memory_flag == "mem-per-cpu" and "mem-per-cpu" not in map(flag_name, options.drop_directives)
    return math.ceil(resources.memory_mb / resources.slots[0]) if is_used and resources.memory_mb else None


def output_pattern(request: JobRequest, options: SlurmOptions) -> str:
    """Return the value for `--output`.

    Slurm expands `%` in the whole path, unless the path has a backslash. In that case all array elements share a file.
    """
    if "\\" in request.folder.path:
        return request.folder.job_output(request.number).replace("\\", "\\\\")
    element = None if request.size is None else "%a" if is_array(request, options) else 0
    name = os.path.basename(request.folder.job_output(request.number, element))
    return f"{request.folder.jobs.replace('%', '%%')}/{name}"


def job_flags(request: JobRequest, ids: Mapping[int, str], options: SlurmOptions) -> Flags:
    """Return the job's sbatch flags by their long names. A flag that takes no value maps to None."""
    resources, node_options = request.resources, request.options
    slots, gpus = resources.slots[0], resources.gpus[0]
    joiner = "?" if request.size is None else ","
    throttle = f"%{request.max_parallel}" if request.max_parallel else ""
    gpus *= resources.hosts if options.gpu_flag == "gpus" else 1
    typed_gpus = f"{options.gpu_type}:{gpus}" if options.gpu_type else str(gpus)
    memory_mb = memory_per_cpu_mb(resources, options) or resources.memory_mb
    # Hosts that have no memory configured refuse any request for it.
    if request.site and {host.memory_mb for host in request.site.hosts} == {UNKNOWN_MEMORY_MB}:
        memory_mb = None
    conditions = _DEPENDENCIES if is_array(request, options) else _WITHOUT_ARRAYS
    ends_if_blocked = options.kill_on_invalid_dep and not request.may_be_relinked
    features = (
        f"({feature})" if "|" in feature and len(resources.features) > 1 else feature for feature in resources.features
    )
    values = {
        "job-name": request.name,
        "comment": request.comment,
        "array": is_array(request, options) and f"0-{(request.size or 1) - 1}{throttle}",
        "dependency": joiner.join(f"{conditions[link.condition]}:{ids[link.job]}" for link in request.links),
        "kill-on-invalid-dep": "yes" if ends_if_blocked and request.size and request.links else None,
        "begin": request.delay_s and f"now+{request.delay_s}",
        "nodes": resources.hosts,
        "ntasks": resources.hosts,
        "cpus-per-task": slots,
        options.memory_flag: memory_mb and f"{memory_mb}M",
        options.gpu_flag: gpus and (f"gpu:{typed_gpus}" if options.gpu_flag == "gres" else typed_gpus),
        "time": resources.time_s and math.ceil(resources.time_s / 60),
        "signal": request.notice_s and f"B:USR1@{min(request.notice_s, MAX_SIGNAL_S)}",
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
    flags: Flags = {flag: str(value) for flag, value in values.items() if value and flag not in dropped}
    return flags | ({"hold": None} if request.held else {})


def last_directives(request: JobRequest, flags: Flags, options: SlurmOptions) -> list[str]:
    """Return the directives that follow our flags. The last `--exclude` wins, so it must name all hosts."""
    directives = [*options.directives, *request.options.directives]
    theirs = readable_flags(directives).get("exclude") if "exclude" in flags else None
    return [*directives, f"--exclude={theirs},{flags['exclude']}"] if theirs and "/" not in theirs else directives
