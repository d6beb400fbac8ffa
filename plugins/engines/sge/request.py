"""A job in Grid Engine's terms."""

from __future__ import annotations

import base64
import math
import os
import re
import shlex
import time
from collections.abc import Mapping

from submitter.engine import JobRequest, Resources, Site

from .options import TRACKING_FLAGS, GridOptions
from .replies import Complex

TIME_MARGIN_S = 30
"""At `h_rt` a job is killed without a trace, so the runner must reach its own limit first."""
LOWEST_PRIORITY = -1023
_NATIVE_PATTERN = re.compile(r"([\w.*?-]|\[[\w-]+\])+")
CARRIER_PREFIX = "SUBMIT_CARRIED_"
"""Variables with this prefix hold pieces of a shell script, in base64, that the job script runs first."""
LONGEST_VALUE = 4000
"""Grid Engine cuts a variable at 10,000 bytes, and reads the rest as more variables."""

_SET_FOR_A_JOB = re.compile(
    r"JOB_(ID|NAME|SCRIPT)|NSLOTS|NHOSTS|NQUEUES|PE|PE_HOSTFILE|QUEUE|REQUEST|REQNAME|RESTARTED|ENVIRONMENT|ARC"
    r"|TMP|TMPDIR|SGE_(O_|TASK_|HGR_|STD|CKPT_|JOB_)\w*|SGE_(ACCOUNT|CWD_PATH|BINDING|ARCH|BINARY_PATH)"
)
_OF_THIS_HOST = ("HOSTNAME", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_DROPPED_BY_THE_SCHEDULER = re.compile(r"LD_\w+|GCONV_PATH|LOCPATH|NLSPATH|TZDIR")


def directives(
    request: JobRequest, ids: Mapping[int, str], options: GridOptions, complexes: Mapping[str, Complex]
) -> list[str]:
    asked, own = request.resources, request.options
    counted = _counted(asked, options)
    per_slot = {name for name in counted if name in complexes and complexes[name].consumable == "YES"}
    # More slots would multiply a GPU or a licence that is counted per slot.
    least, most = asked.slots[0], asked.slots[0 if per_slot else 1]
    environment = own.parallel_environment or options.parallel_environment
    flags = {
        "N": request.name if request.name[0].isalpha() else f"job.{request.name}",
        "S": "/bin/bash",
        "t": request.size and f"1-{request.size}",
        "tc": request.max_parallel,
        "hold_jid": ",".join(ids[link.job] for link in request.links if link.condition != "each"),
        "hold_jid_ad": ",".join(ids[link.job] for link in request.links if link.condition == "each"),
        "a": request.delay_s and time.strftime("%Y%m%d%H%M.%S", time.gmtime(time.time() + request.delay_s)),
        "pe": most > 1 and (f"{environment} {least}" + (f"-{most}" if most > least else "")),
        "q": asked.queue,
        "A": own.account or options.account,
        "P": own.project or options.project,
        "p": max(-request.niceness, LOWEST_PRIORITY),
    }
    resources = {
        options.memory_resource: _memory(asked, options.memory_resource, complexes),
        "mem_total": asked.min_host_memory_mb and f"{asked.min_host_memory_mb}M",
        "h_rt": time_limit_s(request),
        "hostname": _hosts(asked, request.site),
        **{name: _share(count, least) if name in per_slot else count for name, count in counted.items()},
        **{name: value or "true" for name, _, value in (f.partition("=") for f in asked.features if "|" not in f)},
    }
    dropped = {name.lstrip("-") for name in options.drop_directives} - TRACKING_FLAGS
    return [
        *(f"-{flag} {value}" for flag, value in flags.items() if value and flag not in dropped),
        *(f"-l {name}={value}" for name, value in resources.items() if value and name not in dropped),
        *(["-h"] if request.held else []),
    ]


def _counted(asked: Resources, options: GridOptions) -> dict[str, int]:
    licenses = (license.replace("=", ":").partition(":") for license in asked.licenses)
    counts = {options.gpu_resource: asked.gpus[0], **{name: int(count or 1) for name, _, count in licenses}}
    return {name: count for name, count in counts.items() if count}


def _share(count: int, slots: int) -> str:
    """Rounded down, or the shares would add up to more than a host has."""
    return f"{count * 1_000_000 // slots / 1_000_000:g}"


def _memory(asked: Resources, name: str, complexes: Mapping[str, Complex]) -> str | None:
    """Consumables and queue limits are multiplied by the slots. A mere load value, or a job's consumable, is not."""
    if not asked.memory_mb:
        return None
    consumable = complexes[name].consumable if name in complexes else "YES"
    is_per_slot = consumable == "YES" or (consumable == "NO" and name.startswith(("h_", "s_")))
    return f"{math.ceil(asked.memory_mb / (asked.slots[0] if is_per_slot else 1))}M"


def _hosts(asked: Resources, site: Site | None) -> str:
    """An expression of host names. What Grid Engine cannot express is expanded against the site's hosts."""
    avoided = [pattern for pattern in asked.exclude_hosts if _NATIVE_PATTERN.fullmatch(pattern)]
    if site:
        rest = Resources(exclude_hosts=[pattern for pattern in asked.exclude_hosts if pattern not in avoided])
        avoided += site.excluded(rest)
    terms = [f"!({'|'.join(avoided)})"] if avoided else []
    for choices in (feature.split("|") for feature in asked.features if "|" in feature):
        if site:
            names = sorted({host.name for host in site.hosts if any(choice in host.features for choice in choices)})
            terms.append(f"({'|'.join(names) or '!*'})")
    return "&".join(terms)


def time_limit_s(request: JobRequest) -> int | None:
    """The margin never costs a job a queue that its own time fits."""
    if not (time_s := request.resources.time_s):
        return None
    limits = [host.most_time_s or 0 for host in request.site.hosts] if request.site else []
    return min([time_s + TIME_MARGIN_S, *(limit for limit in limits if limit >= time_s)])


def queue_limits_s(site: Site | None) -> dict[str, int]:
    """For each queue that limits time on all of its hosts, the longest limit."""
    limits: dict[str, float] = {}
    for host in site.hosts if site else ():
        limits[host.queue or ""] = max(limits.get(host.queue or "", 0), host.most_time_s or math.inf)
    return {queue: int(limit) for queue, limit in limits.items() if limit < math.inf}


def working_folder(request: JobRequest) -> str:
    """A worker that lacks it parks the job, and says why. Grid Engine would misread some paths."""
    return "/" if re.search(r"[$:,\\\x00-\x1f]", request.folder.path) else request.folder.path


def _inherited_environment() -> dict[str, str]:
    """Without what belongs to this host, or to a surrounding job."""
    env = {name: value for name, value in os.environ.items() if name not in _OF_THIS_HOST}
    if "JOB_ID" not in env or "SGE_O_HOST" not in env:
        return env
    # Each job puts its temporary folder in front, so the PATH would grow with every follow-up.
    if (temporary := env.get("TMPDIR") or env.get("TMP")) and "PATH" in env:
        env["PATH"] = env["PATH"].removeprefix(f"{temporary}:")
    return {name: value for name, value in env.items() if not _SET_FOR_A_JOB.fullmatch(name)}


def qsub_environment(*, in_utc: bool) -> dict[str, str]:
    """`-a` is read in qsub's time zone, where an hour can occur twice. With `in_utc` the job still gets ours."""
    env = _inherited_environment()
    carried = {name: value for name, value in env.items() if _would_be_damaged(name, value)}
    # qsub itself needs its search paths.
    env = {name: value for name, value in env.items() if name not in carried or name in ("PATH", "LD_LIBRARY_PATH")}
    lines = [f"export {name}={shlex.quote(value)}" for name, value in carried.items()]
    if in_utc:
        lines.append(f"export TZ={shlex.quote(env['TZ'])}" if "TZ" in env else "unset TZ")
        env["TZ"] = "UTC0"
    text = base64.b64encode(os.fsencode("\n".join(lines))).decode()
    starts = range(0, len(text), LONGEST_VALUE)
    return env | {
        f"{CARRIER_PREFIX}{index:04}": text[start : start + LONGEST_VALUE] for index, start in enumerate(starts)
    }


def _would_be_damaged(name: str, value: str) -> bool:
    is_awkward = len(os.fsencode(value)) > LONGEST_VALUE or "\n" in value or "\\" in value
    return name.isascii() and name.isidentifier() and (is_awkward or bool(_DROPPED_BY_THE_SCHEDULER.fullmatch(name)))
