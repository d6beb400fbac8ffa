"""Parses the output of Grid Engine's commands."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple
from xml.etree import ElementTree

from submitter.engine import (
    UNKNOWN_MEMORY_MB,
    Host,
    Phase,
    QueueFull,
    Reply,
    SchedulerError,
    SchedulerUnreachable,
    Seen,
    job_number,
)

_QUEUE_FULL = re.compile(r"jobs are allowed per (user|cluster)", re.IGNORECASE)
RATE_LIMITED = re.compile(r'request limit ".*" exceeded')
"""Gridware's answer to more requests in a second than the site allows."""
_TEMPORARY = re.compile(
    r"commlib|unable to (contact|send message)|failed (receiving|sending) gdi|got (read|send) (timeout|error)"
    r"|timed out|connection (refused|reset)|try again|for now|comm?unication_error",
    re.IGNORECASE,
)
_ID_LINE = re.compile(r"([0-9]{1,10})(?:\.[0-9]+-[0-9]+:[0-9]+)?")
_MEMORY = re.compile(r"([0-9]{1,20}(?:\.[0-9]+)?)([KMGT]?)")
_MEGABYTES = {"": 2**-20, "K": 2**-10, "M": 1, "G": 2**10, "T": 2**20}
_RELATIONS = ("==", "!=", "<=", ">=", "<", ">", "EXCL")
_BUILT_IN_TEXTS = ("qname", "hostname", "tmpdir", "calendar", "rerun", "m_topology", "m_topology_inuse")
_STATIC_LOAD_VALUES = re.compile(r"arch|num_proc|\w+_total|m_(core|socket|thread|topology)")
_DOWN_STATES = frozenset("udsEco")
"""The states of a queue instance that last until someone acts. Those from load, calendars and subordination pass."""


class Complex(NamedTuple):
    """A resource, as the site defines it."""

    name: str
    type: str
    consumable: str
    """NO, YES (counted per slot) or JOB (counted per job)."""
    is_forced: bool = False
    """Whether every job must request it."""


def to_error(reply: Reply) -> SchedulerError:
    """Choose the exception for a failed command from its output: a full queue, a temporary fault or a refusal."""
    output, message = reply.stderr + reply.stdout, reply.describe()
    if _QUEUE_FULL.search(output):
        return QueueFull(message)
    if _TEMPORARY.search(output) or RATE_LIMITED.search(output) or reply.code < 0:
        return SchedulerUnreachable(message)
    if "parallel environment" in output:
        message += "\n  Set `parallel_environment` in the profile's options to one that `qconf -spl` lists."
    elif "'forced' resource \"h_rt\"" in output:
        message += "\n  Give each node a `time`, or set `default_time` in the profile."
    elif "unknown resource" in output:
        message += "\n  `qconf -sc` lists the site's names, for options such as `memory_resource` and `gpu_resource`."
    return SchedulerError(message)


def accepted_id(output: str) -> str | None:
    """Find the job id in qsub's output. Return None unless there is exactly one, since a banner may have a number."""
    found = {match[1] for line in output.splitlines() if (match := _ID_LINE.fullmatch(line.strip()))}
    return found.pop() if len(found) == 1 else None


def _parse_xml(output: str) -> ElementTree.Element:
    """Parse qstat's XML, skipping a site's banners. Truncated XML raises, so that it is not read as an empty queue."""
    start, end = output.find("<job_info"), output.rfind("</job_info>")
    if not 0 <= start < end:
        raise ValueError("it has no complete list of jobs")
    document = f"{output[start:end]}</job_info>"
    try:
        return ElementTree.fromstring(re.sub(r"[\x00-\x08\x0b-\x1f]", "", document))
    except ElementTree.ParseError as error:
        raise ValueError(error) from None


def phase(state: str, has_predecessors: bool) -> Phase:
    if "E" in state and re.fullmatch(r"[EhRqwdtrsST]+", state):
        return "parked"
    # Suspended jobs, those being deleted, and states that we do not know are all still live.
    if not re.fullmatch(r"h?R?(qw?|w)", state):
        return "running"
    if "h" in state:
        return "waiting" if has_predecessors else "held"
    return "queued"


def parse_queue(output: str, run_id: str) -> list[Seen]:
    found = []
    for job in _parse_xml(output).iter("job_list"):
        if (number := job_number(run_id, job.findtext("full_job_name", ""), job.findtext("JB_name", ""))) is None:
            continue
        job_id, state, tasks = job.findtext("JB_job_number", ""), job.findtext("state", ""), job.findtext("tasks", "1")
        if not re.fullmatch(r"[0-9]{1,10}", job_id):
            raise ValueError(f"{job_id!r} is not a job id")
        elements, slots = Seen.parse_elements(tasks, first=1), int(job.findtext("slots", "1"))
        current_phase = phase(state, any(child.tag in ("predecessor_jobs", "ad_predecessor_jobs") for child in job))
        host = job.findtext("queue_name", "").partition("@")[2] or None
        reason = "parked" if current_phase == "parked" else None
        found.append(Seen(number, job_id, elements, current_phase, reason, f"Grid Engine says {state}", slots, host))
    return found


def parse_error_reasons(output: str) -> dict[str, str]:
    """Parse `qstat -j` into each job's first error reason, by job id."""
    _, *parts = re.split(r"^job_number:\s*([0-9]+)", output, flags=re.MULTILINE)
    reasons = (re.search(r"^error[ _]reason\s+[0-9]+:\s*(.+)", text, re.MULTILINE) for text in parts[1::2])
    return {job_id: reason[1] for job_id, reason in zip(parts[::2], reasons, strict=True) if reason}


def parse_complexes(output: str) -> dict[str, Complex]:
    """Parse `qconf -sc`. Each resource is listed under both its name and its shortcut."""
    rows = [row for row in map(str.split, output.splitlines()) if len(row) >= 8 and row[3] in _RELATIONS]
    return {name: Complex(row[0], row[2], row[5], row[4] == "FORCED") for row in rows for name in row[:2]}


def parse_names(output: str) -> list[str]:
    """Parse a list with one name on each line, skipping a site's banners."""
    return re.findall(r"^[\w.+][\w.+@-]*$", output, re.MULTILINE)


def parse_setting(output: str, name: str) -> str | None:
    """Find one attribute in what `qconf` shows of an object."""
    match = re.search(rf"^{name}[ \t]+(\S+)", output, re.MULTILINE)
    return match[1] if match else None


def parse_load_values(output: str) -> set[str]:
    """Name the resources in `qstat -F` that are measured, and can change while a host is up."""
    names = {
        entry.get("name", "")
        for entry in _parse_xml(output).iter("resource")
        if entry.get("type", "").endswith(("l", "L"))
    }
    return {name for name in names if not _STATIC_LOAD_VALUES.fullmatch(name)}


def parse_limits(output: str) -> dict[str, str]:
    """Parse `qconf -sconf`. A limit of 0 means no limit, and is left out."""
    return dict(re.findall(r"^(max_aj_tasks|max_aj_instances|max_u_jobs|max_jobs)\s+([1-9][0-9]{0,9})\b", output, re.M))


def seconds(duration: str) -> int | None:
    """Parse `[days:]hours:minutes:seconds`."""
    if not re.fullmatch(r"[0-9]{1,10}(:[0-9]{1,10}){0,3}", duration):
        return None
    return sum(int(part) * unit for part, unit in zip(duration.split(":")[::-1], (1, 60, 3600, 86400), strict=False))


def megabytes(amount: str) -> int | None:
    match = _MEMORY.fullmatch(amount)
    return int(float(match[1]) * _MEGABYTES[match[2]]) if match else None


def _features(values: Mapping[str, str], complexes: Mapping[str, Complex]) -> list[str]:
    types = {name: complexes[name].type for name in values if name in complexes and name not in _BUILT_IN_TEXTS}
    true = [name for name in types if types[name] == "BOOL" and values[name].lower().startswith(("1", "true"))]
    return true + [f"{name}={values[name]}" for name in types if types[name].endswith("STRING")]


def parse_hosts(output: str, complexes: Mapping[str, Complex], gpus: Mapping[str, int]) -> list[Host]:
    """Parse `qstat -F`. `gpus` gives the number of GPUs in each queue instance."""
    hosts = []
    for instance in _parse_xml(output).iter("Queue-List"):
        name = instance.findtext("name", "")
        values = {resource.get("name", ""): resource.text or "" for resource in instance.iter("resource")}
        slots, used = (int(instance.findtext(tag, "")) for tag in ("slots_total", "slots_used"))
        queue, _, host = name.partition("@")
        hosts.append(
            Host(
                host,
                slots,
                megabytes(values.get("mem_total", "")) or UNKNOWN_MEMORY_MB,
                gpus.get(name, 0),
                tuple(_features(values, complexes)),
                queue,
                most_time_s=seconds(values.get("h_rt", "")),
                free_slots=0 if instance.findtext("state") else max(0, slots - used),
                is_up=_DOWN_STATES.isdisjoint(instance.findtext("state", "")),
            )
        )
    return hosts
