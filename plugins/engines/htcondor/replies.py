"""Parses the output of HTCondor's commands."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from submitter.engine import Host, Phase, QueueFull, SchedulerError, SchedulerUnreachable

from .domains import SHARED_FILES_REMEDY, Domains, no_shared_files

LINE_PREFIX = "dag|"
"""Starts each line of our output formats, so that a site's banners can be skipped."""
UNMATCHED_IN_OWN_DOMAIN = (
    'isString(LastRejMatchReason) && stringListIMember(FileSystemDomain, GlobalJobId, "@#")'
    ' && regexp("TARGET.FileSystemDomain == MY.FileSystemDomain", unparse(Requirements))'
)
"""True for a job that found no machine, and needs one in the default domain, which is the access point's own name."""
QUEUE_COLUMNS = (
    "ClusterId",
    "DagSubmitterJob",
    "DagSubmitterElement ?: 0",
    "DAGManJobId ?: 0",
    "JobStatus",
    "HoldReasonCode ?: 0",
    'DagSubmitterRole ?: ""',
    "DagSubmitterRun",
    'Iwd ?: ""',
    f'JobStatus == 1 ? (({UNMATCHED_IN_OWN_DOMAIN}) =?= true ? FileSystemDomain : "") : (HoldReason ?: "")',
)
HOST_COLUMNS = (
    "Machine",
    "int(TotalSlotCpus ?: Cpus)",
    "int(TotalMemory ?: Memory)",
    "int(TotalSlotGPUs ?: GPUs ?: 0)",
    'State == "Unclaimed" ? int(Cpus) : 0',
    'StarterAbilityList ?: ""',
)
DOMAIN_COLUMNS = ('FileSystemDomain ?: ""', 'UidDomain ?: ""')
IDLE, REMOVED, HELD = 1, 3, 5
HELD_BY_USER, SUBMITTED_ON_HOLD, OUT_OF_RESOURCES = 1, 15, 34
_HELD_BY_POLICY, _HELD_FOR_TIME = (3, 21, 26), (46, 47)
_NOBODY_HINT = "A machine whose UID_DOMAIN is not the access point's runs jobs as `nobody`: `submit doctor` checks that"

_QUEUE_FULL = re.compile(r"MAX_JOBS_(PER_OWNER|SUBMITTED)|maximum number of jobs", re.IGNORECASE)
_TEMPORARY = re.compile(
    r"timed out|(failed|unable) to connect|can't find address|connection (refused|reset)|CEDAR:|SECMAN:2007"
    r"|failed to commit job submission into the queue\.\s*\Z",
    re.IGNORECASE,
)


class Ad(NamedTuple):
    """A queued job's ClassAd. Its role is `work`, `follow-up`, or `dagman` for the DAG whose first job is `job`."""

    cluster: int
    job: int
    element: int
    dagman: int
    status: int
    hold_code: int
    role: str
    run_id: str
    folder: str
    cause: str
    """A held job's HoldReason. For an idle job that is UNMATCHED_IN_OWN_DOMAIN, that domain."""
    is_unfit: bool = False
    """Whether the pool has machines, and none of them is in that domain."""

    @property
    def unmatched_domain(self) -> str:
        return self.cause if self.status == IDLE else ""

    def state(self) -> tuple[Phase, str | None, str | None]:
        """Return the phase, reason and detail. A job being removed counts as running: it may still have processes."""
        if self.status == IDLE and self.is_unfit:
            return "queued", "unfit", f"{no_shared_files(self.cause)}. {SHARED_FILES_REMEDY}"
        if self.status != HELD:
            return "queued" if self.status == IDLE else "running", None, f"HTCondor job {self.cluster}.0"
        if self.hold_code == SUBMITTED_ON_HOLD and self.role == "follow-up":
            return "waiting", None, None
        detail = f"HTCondor holds job {self.cluster}.0: {self.cause}"
        if self.hold_code in (HELD_BY_USER, SUBMITTED_ON_HOLD):
            return "held", None, detail
        if "Permission denied" in self.cause:
            detail += f". {_NOBODY_HINT}"
        return "parked", self._parked_reason(), detail

    def _parked_reason(self) -> str:
        reason = self.cause.lower()
        if self.hold_code == OUT_OF_RESOURCES and "disk" not in reason:
            return "out_of_memory"
        if self.hold_code in _HELD_BY_POLICY and "memory" in reason:
            return "out_of_memory"
        return "timeout" if self.hold_code in _HELD_FOR_TIME else "parked"


def autoformat(columns: Sequence[str]) -> list[str]:
    return ["-af:t", f'"{LINE_PREFIX}"', *columns]


def _rows(output: str, columns: int) -> Iterator[list[str]]:
    """Split `-af` output into rows. A damaged line raises ValueError: if skipped, its job would seem to have ended."""
    *lines, unfinished = output.split("\n")
    if unfinished and (LINE_PREFIX in unfinished or LINE_PREFIX.startswith(unfinished)):
        raise ValueError(f"it stops short in {unfinished!r}")
    for line in lines:
        # The prefix can be in mid-line, after a banner with no newline.
        _, prefix, rest = line.partition(f"{LINE_PREFIX}\t")
        if prefix and prefix not in rest and len(row := rest.split("\t")) >= columns:
            yield row
        elif prefix or line.count("\t") >= columns - 1:
            raise ValueError(f"{line!r} is damaged")


def _number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text):
        raise ValueError(f"{text!r} is not a number")
    return int(text)


def to_error(message: str, output: str) -> SchedulerError:
    """Choose the exception for a failed command from its output: a full queue, a temporary fault or a refusal."""
    if _QUEUE_FULL.search(output):
        return QueueFull(message)
    return SchedulerUnreachable(message) if _TEMPORARY.search(output) else SchedulerError(message)


def parse_config(output: str) -> dict[str, str]:
    """Parse `condor_config_val -verbose`."""
    return dict(re.findall(r"^(\w+) = (\S+)$", output, re.MULTILINE))


def accepted_cluster(output: str) -> str | None:
    found = set(re.findall(r"^1 job\(s\) submitted to cluster ([0-9]{1,10})\.$", output, re.MULTILINE))
    return found.pop() if len(found) == 1 else None


def parse_queue(output: str) -> list[Ad]:
    ads = []
    for row in _rows(output, len(QUEUE_COLUMNS)):
        cluster, job, element, dagman, status, hold_code = map(_number, row[:6])
        if row[6] not in ("work", "follow-up", "dagman"):
            raise ValueError(f"{row[6]!r} is not a role")
        ads.append(Ad(cluster, job, element, dagman, status, hold_code, row[6], row[7], row[8], " ".join(row[9:])))
    return ads


def parse_domains(output: str) -> set[Domains]:
    return {Domains(row[0].lower(), row[1].lower()) for row in _rows(output, len(DOMAIN_COLUMNS))}


def parse_hosts(output: str, features: Sequence[str]) -> list[Host]:
    """Merge condor_status's slots into hosts, each as large as its largest slot.

    After HOST_COLUMNS, a row has one column for each of `features`, and then one that says if the slot is closed.
    """
    hosts: dict[str, Host] = {}
    for row in _rows(output, len(HOST_COLUMNS) + len(features)):
        slots, memory_mb, gpus, free = map(int, row[1:5])
        offered = [name for name, has in zip(features, row[6:], strict=False) if has == "true"]
        offered += sorted(name for name in row[5].split(",") if name.startswith("Has"))
        host = hosts.get(row[0], Host(row[0], 0, memory_mb, is_up=False))
        hosts[row[0]] = replace(
            host,
            slots=max(host.slots, slots),
            gpus=max(host.gpus, gpus),
            features=tuple(dict.fromkeys((*host.features, *offered))),
            free_slots=host.free_slots + free,
            is_up=host.is_up or row[len(HOST_COLUMNS) + len(features) :] != ["true"],
        )
    return list(hosts.values())
