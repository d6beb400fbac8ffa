"""Builds a Grid Engine job's directives, and the environment that `qsub -V` passes on to it."""

from __future__ import annotations

import base64
import math
import os
import re
import shlex
import time
from collections.abc import Mapping, Sequence

from submitter.engine import JobRequest, Resources, Site

from .directives import requested_hosts
from .options import TRACKING_FLAGS, GridOptions
from .replies import Complex

TIME_MARGIN_S = 30
"""Added to `h_rt`. Grid Engine kills a job there and leaves no message, so the runner's own limit must come first."""
LOWEST_PRIORITY = -1023
_NATIVE_PATTERN = re.compile(r"([\w.*?-]|\[[\w-]+\])+")
CARRIER_PREFIX = "SUBMIT_CARRIED_"
"""Variables with this prefix hold pieces of a shell script, in base64, that the job script runs first."""
MAX_VALUE_BYTES = 4000
"""Grid Engine cuts a variable at 10,000 bytes, and reads the rest as more variables."""

_JOB_VARIABLES = re.compile(
    r"JOB_(ID|NAME|SCRIPT)|NSLOTS|NHOSTS|NQUEUES|PE|PE_HOSTFILE|QUEUE|REQUEST|REQNAME|RESTARTED|ENVIRONMENT|ARC"
    r"|TMP|TMPDIR|SGE_(O_|TASK_|HGR_|STD|CKPT_|JOB_)\w*|SGE_(ACCOUNT|CWD_PATH|BINDING|ARCH|BINARY_PATH)"
)
_HOST_VARIABLES = ("HOSTNAME", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_DROPPED_BY_THE_SCHEDULER = re.compile(r"LD_\w+|GCONV_PATH|LOCPATH|NLSPATH|TZDIR")


def directives(
    request: JobRequest, ids: Mapping[int, str], options: GridOptions, complexes: Mapping[str, Complex]
) -> list[str]:
    """Return the job's `#$` directives."""
    resources, node_options = request.resources, request.options
    consumables = _consumables(resources, options)
    per_slot = {name for name in consumables if name in complexes and complexes[name].consumable == "YES"}
    # More slots would multiply a GPU or a licence that is counted per slot.
    min_slots, max_slots = resources.slots[0], resources.slots[0 if per_slot else 1]
    environment = node_options.parallel_environment or options.parallel_environment
    flags = {
        "N": request.name if request.name[0].isalpha() else f"job.{request.name}",
        "S": "/bin/bash",
        "t": request.size and f"1-{request.size}",
        "tc": request.max_parallel,
        "hold_jid": ",".join(ids[link.job] for link in request.links if link.condition != "each"),
        "hold_jid_ad": ",".join(ids[link.job] for link in request.links if link.condition == "each"),
        "a": request.delay_s and time.strftime("%Y%m%d%H%M.%S", time.gmtime(time.time() + request.delay_s)),
        "pe": max_slots > 1 and (f"{environment} {min_slots}" + (f"-{max_slots}" if max_slots > min_slots else "")),
        "q": resources.queue,
        "A": node_options.account or options.account,
        "P": node_options.project or options.project,
        "p": max(-request.niceness, LOWEST_PRIORITY),
    }
    requested = {
        options.memory_resource: _memory(resources, options.memory_resource, complexes),
        "mem_total": resources.min_host_memory_mb and f"{resources.min_host_memory_mb}M",
        "h_rt": time_limit_s(request),
        "hostname": _hostname_expression(request, options),
        **{name: _per_slot(count, min_slots) if name in per_slot else count for name, count in consumables.items()},
        **{name: value or "true" for name, _, value in (f.partition("=") for f in resources.features if "|" not in f)},
    }
    dropped = {name.lstrip("-") for name in options.drop_directives} - TRACKING_FLAGS
    return [
        *(f"-{flag} {value}" for flag, value in flags.items() if value and flag not in dropped),
        *(f"-l {name}={value}" for name, value in requested.items() if value and name not in dropped),
        *(["-notify"] if request.notice_s and "notify" not in dropped else []),
        *(["-h"] if request.held else []),
    ]


def last_directives(request: JobRequest, flags: Sequence[str], options: GridOptions) -> list[str]:
    """Return the user's directives. If one would replace our request for `hostname`, ours is repeated after them."""
    own = [*options.directives, *request.options.directives]
    return own + [f"-hard {flag}" for flag in flags if flag.startswith("-l hostname=") and requested_hosts(own)]


def _consumables(resources: Resources, options: GridOptions) -> dict[str, int]:
    licenses = (license.replace("=", ":").partition(":") for license in resources.licenses)
    counts = {options.gpu_resource: resources.gpus[0], **{name: int(count or 1) for name, _, count in licenses}}
    return {name: count for name, count in counts.items() if count}


def _per_slot(count: int, slots: int) -> str:
    """Divide a count among the slots. It is rounded down, or the total could be more than a host has."""
    return f"{count * 1_000_000 // slots / 1_000_000:g}"


def _memory(resources: Resources, name: str, complexes: Mapping[str, Complex]) -> str | None:
    """Return the memory to request, divided by the slots where Grid Engine will multiply it by them.

    It multiplies per-slot consumables and queue limits, but not load values or per-job consumables.
    """
    if not resources.memory_mb:
        return None
    consumable = complexes[name].consumable if name in complexes else "YES"
    is_per_slot = consumable == "YES" or (consumable == "NO" and name.startswith(("h_", "s_")))
    return f"{math.ceil(resources.memory_mb / (resources.slots[0] if is_per_slot else 1))}M"


def _hostname_expression(request: JobRequest, options: GridOptions) -> str:
    """Return the value for `-l hostname`. What Grid Engine cannot express becomes a list of the site's hosts."""
    resources, site = request.resources, request.site
    avoided = [pattern for pattern in resources.exclude_hosts if _NATIVE_PATTERN.fullmatch(pattern)]
    if site:
        rest = Resources(exclude_hosts=[pattern for pattern in resources.exclude_hosts if pattern not in avoided])
        avoided += site.excluded(rest)
    terms = [f"!({'|'.join(avoided)})"] if avoided else []
    for choices in (feature.split("|") for feature in resources.features if "|" in feature):
        if site:
            names = sorted({host.name for host in site.hosts if any(choice in host.features for choice in choices)})
            terms.append(f"({'|'.join(names) or '!*'})")
    if terms and (own := requested_hosts([*options.directives, *request.options.directives])):
        terms.append(f"({''.join(own.split())})")
    return "&".join(terms)


def gpu_variable(options: GridOptions, complexes: Mapping[str, Complex]) -> str | None:
    """Name the variable that lists a job's GPUs. For a resource that is not a map, it would hold only their count."""
    entry = complexes.get(options.gpu_resource)
    return f"SGE_HGR_{entry.name}" if entry and entry.type == "RSMAP" else None


def time_limit_s(request: JobRequest) -> int | None:
    """Return the value for `h_rt`: the job's time plus a margin, which shrinks if it would rule out a queue."""
    if not (time_s := request.resources.time_s):
        return None
    limits = [host.most_time_s or 0 for host in request.site.hosts] if request.site else []
    return min([time_s + TIME_MARGIN_S, *(limit for limit in limits if limit >= time_s)])


def queue_limits_s(site: Site | None) -> dict[str, int]:
    """Return the longest time limit of each queue that has a limit on all of its hosts."""
    limits: dict[str, float] = {}
    for host in site.hosts if site else ():
        limits[host.queue or ""] = max(limits.get(host.queue or "", 0), host.most_time_s or math.inf)
    return {queue: int(limit) for queue, limit in limits.items() if limit < math.inf}


def working_folder(request: JobRequest) -> str:
    """Return the value for `-wd`: the run folder, or `/` if Grid Engine would misread that path.

    With the run folder, a worker that cannot see it puts the job in `Eqw` and reports why.
    """
    return "/" if re.search(r"[$:,\\\x00-\x1f]", request.folder.path) else request.folder.path


def _inherited_environment() -> dict[str, str]:
    """Return our environment without the variables that belong to this host or to a surrounding job."""
    env = {name: value for name, value in os.environ.items() if name not in _HOST_VARIABLES}
    if "JOB_ID" not in env or "SGE_O_HOST" not in env:
        return env
    # Each job puts its temporary folder in front, so the PATH would grow with every follow-up job.
    if (temporary := env.get("TMPDIR") or env.get("TMP")) and "PATH" in env:
        env["PATH"] = env["PATH"].removeprefix(f"{temporary}:")
    return {name: value for name, value in env.items() if not _JOB_VARIABLES.fullmatch(name)}


def qsub_environment(*, in_utc: bool) -> dict[str, str]:
    """Return the environment for qsub. Values that Grid Engine would damage are moved into carrier variables.

    qsub reads `-a` in its own time zone, where an hour can occur twice. `in_utc` runs qsub in UTC to avoid that, and
    the job still gets our time zone.
    """
    env = _inherited_environment()
    carried = {name: value for name, value in env.items() if _would_be_damaged(name, value)}
    # qsub itself needs its search paths.
    env = {name: value for name, value in env.items() if name not in carried or name in ("PATH", "LD_LIBRARY_PATH")}
    lines = [f"export {name}={shlex.quote(value)}" for name, value in carried.items()]
    if in_utc:
        lines.append(f"export TZ={shlex.quote(env['TZ'])}" if "TZ" in env else "unset TZ")
        env["TZ"] = "UTC0"
    text = base64.b64encode(os.fsencode("\n".join(lines))).decode()
    pieces = [text[start : start + MAX_VALUE_BYTES] for start in range(0, len(text), MAX_VALUE_BYTES)]
    return env | {f"{CARRIER_PREFIX}{index:04}": piece for index, piece in enumerate(pieces)}


def _would_be_damaged(name: str, value: str) -> bool:
    is_unsafe = len(os.fsencode(value)) > MAX_VALUE_BYTES or "\n" in value or "\\" in value
    return name.isascii() and name.isidentifier() and (is_unsafe or bool(_DROPPED_BY_THE_SCHEDULER.fullmatch(name)))
