"""Reads what HTCondor says."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from submitter.engine import Host, Phase, QueueFull, SchedulerError, SchedulerUnreachable

MARK = "dag|"
"""Starts each line that we asked for, which tells it from a site's banners."""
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
    'HoldReason ?: ""',
)
HOST_COLUMNS = (
    "Machine",
    "int(TotalSlotCpus ?: Cpus)",
    "int(TotalMemory ?: Memory)",
    "int(TotalSlotGPUs ?: GPUs ?: 0)",
    'State == "Unclaimed" ? int(Cpus) : 0',
    'StarterAbilityList ?: ""',
)
IDLE, REMOVED, HELD = 1, 3, 5
HELD_BY_USER, SUBMITTED_ON_HOLD, OUT_OF_RESOURCES = 1, 15, 34
_HELD_BY_POLICY, _HELD_FOR_TIME = (3, 21, 26), (46, 47)

_FULL = re.compile(r"MAX_JOBS_(PER_OWNER|SUBMITTED)|maximum number of jobs", re.IGNORECASE)
_PASSING = re.compile(
    r"timed out|(failed|unable) to connect|can't find address|connection (refused|reset)|CEDAR:|SECMAN:2007"
    r"|failed to commit job submission into the queue\.\s*\Z",
    re.IGNORECASE,
)


class Ad(NamedTuple):
    """One of a run's jobs in the queue: `work`, a `follow-up`, or the `dagman` of the batch that starts at `job`."""

    cluster: int
    job: int
    element: int
    dagman: int
    status: int
    hold_code: int
    role: str
    run_id: str
    folder: str
    hold_reason: str

    def state(self) -> tuple[Phase, str | None, str | None]:
        """The phase, its reason, and the detail. A job that is being removed may still have processes."""
        if self.status != HELD:
            return "queued" if self.status == IDLE else "running", None, f"HTCondor job {self.cluster}.0"
        if self.hold_code == SUBMITTED_ON_HOLD and self.role == "follow-up":
            return "waiting", None, None
        detail = f"HTCondor holds job {self.cluster}.0: {self.hold_reason}"
        if self.hold_code in (HELD_BY_USER, SUBMITTED_ON_HOLD):
            return "held", None, detail
        return "parked", self._why_parked(), detail

    def _why_parked(self) -> str:
        said = self.hold_reason.lower()
        if self.hold_code == OUT_OF_RESOURCES and "disk" not in said:
            return "out_of_memory"
        if self.hold_code in _HELD_BY_POLICY and "memory" in said:
            return "out_of_memory"
        return "timeout" if self.hold_code in _HELD_FOR_TIME else "parked"


def autoformat(columns: Sequence[str]) -> list[str]:
    return ["-af:t", f'"{MARK}"', *columns]


def _rows(output: str, columns: int) -> Iterator[list[str]]:
    """A line that is lost would pass for a job that has ended, so damage is an error."""
    *lines, unfinished = output.split("\n")
    if unfinished and (MARK in unfinished or MARK.startswith(unfinished)):
        raise ValueError(f"it stops short in {unfinished!r}")
    for line in lines:
        # A banner may lack its line end.
        _, marked, rest = line.partition(f"{MARK}\t")
        if marked and marked not in rest and len(row := rest.split("\t")) >= columns:
            yield row
        elif marked or line.count("\t") >= columns - 1:
            raise ValueError(f"{line!r} is damaged")


def _number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text):
        raise ValueError(f"{text!r} is not a number")
    return int(text)


def refusal(message: str, said: str) -> SchedulerError:
    if _FULL.search(said):
        return QueueFull(message)
    return SchedulerUnreachable(message) if _PASSING.search(said) else SchedulerError(message)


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


def parse_hosts(output: str, features: Sequence[str]) -> list[Host]:
    """A machine is as large as its largest slot. After the usual columns, each row says which `features` it has."""
    hosts: dict[str, Host] = {}
    for row in _rows(output, len(HOST_COLUMNS) + len(features)):
        slots, memory_mb, gpus, free = map(int, row[1:5])
        offered = [name for name, has in zip(features, row[6:], strict=True) if has == "true"]
        offered += sorted(name for name in row[5].split(",") if name.startswith("Has"))
        host = hosts.get(row[0], Host(row[0], 0, memory_mb))
        hosts[row[0]] = replace(
            host,
            slots=max(host.slots, slots),
            gpus=max(host.gpus, gpus),
            features=tuple(dict.fromkeys((*host.features, *offered))),
            free_slots=host.free_slots + free,
        )
    return list(hosts.values())
