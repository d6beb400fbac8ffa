"""Reads what Slurm says."""

from __future__ import annotations

import re
from collections.abc import Mapping

from submitter.engine import (
    Host,
    Phase,
    QueueFull,
    SchedulerError,
    SchedulerUnreachable,
    Seen,
    job_number,
    parse_ranges,
)

MARK = "dag|"
"""Starts each line that we asked for, which tells it from a site's banners."""
QUEUE_FORMAT = f"{MARK}%F|%K|%T|%c|%N|%l|%r|%j|%k"
HOST_FORMAT = f"{MARK}%N|%P|%c|%m|%C|%T|%l|%G|%f"
SLEEPS_WHEN_FULL = "sleeping and retrying"
DEFAULT_ARRAY_SIZE = 1001

_ENDINGS = {
    "COMPLETED": None,
    "FAILED": None,
    "SPECIAL_EXIT": None,
    "REVOKED": None,
    "CANCELLED": "cancelled",
    "TIMEOUT": "timeout",
    "DEADLINE": "timeout",
    "OUT_OF_MEMORY": "out_of_memory",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "lost",
    "BOOT_FAIL": "lost",
}
_FULL = re.compile(r"MaxSubmit|GrpSubmit|maximum (job|number of jobs)|sleeping and retrying|queue full", re.IGNORECASE)
_PASSING = re.compile(
    r"timed out|unable to contact|connection (refused|reset|failure)|connect failure|zero bytes|temporarily"
    r"|try again|in standby|job dependency problem|communication|unexpected message|transport endpoint",
    re.IGNORECASE,
)
_ID_LINE = re.compile(r"(?:Submitted batch job )?([0-9]+)(?:(?:;| on cluster )([\w.-]+))?")
_GPUS = re.compile(r"(?:^|,)gpu(?::[^:,(]+)*?:([0-9]+)(?=$|[,(])")
_DURATION = re.compile(r"(?:([0-9]+)-)?(?:([0-9]+):)?([0-9]+):([0-9]+)")


def refusal(message: str, said: str) -> SchedulerError:
    if _FULL.search(said):
        return QueueFull(message)
    return SchedulerUnreachable(message) if _PASSING.search(said) else SchedulerError(message)


def accepted_id(output: str) -> tuple[str, str | None] | None:
    """The id and, in a federation, its cluster. A banner's number must never be taken for it."""
    found = {(match[1], match[2]) for line in output.splitlines() if (match := _ID_LINE.fullmatch(line.strip()))}
    return found.pop() if len(found) == 1 else None


def seconds(duration: str) -> int | None:
    if not (match := _DURATION.fullmatch(duration)):
        return None
    days, hours, minutes, rest = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + rest


def phase_and_reason(state: str, why: str) -> tuple[Phase, str | None]:
    never = why == "DependencyNeverSatisfied"
    if state in _ENDINGS:
        return "ended", "never" if never else _ENDINGS[state]
    # A state that we do not know is never taken for an end.
    if state not in ("PENDING", "REQUEUED", "REQUEUE_HOLD"):
        return "running", None
    if never:
        return "never", None
    if "failed" in why.lower() and "held" in why.lower():
        return "parked", "parked"
    if why.startswith("JobHeld") or "held" in why.lower():
        return "held", None
    return ("waiting" if why in ("Dependency", "None", "BeginTime", "") else "queued"), None


def gpu_count(gres: str) -> int:
    return sum(map(int, _GPUS.findall(gres)))


def parse_limits(config: str) -> dict[str, str]:
    return dict(re.findall(r"\b(MaxArraySize|MaxJobCount|max_array_tasks)\s*=\s*([0-9]+)", config))


def most_elements(limits: Mapping[str, str], default: int = DEFAULT_ARRAY_SIZE) -> int:
    sizes = [int(limits[name]) for name in ("MaxArraySize", "max_array_tasks") if name in limits]
    return max(1, min(sizes, default=default))


def seen_as(state: str, why: str) -> tuple[Phase, str | None, str]:
    """The phase, reason and detail of `Seen`."""
    return *phase_and_reason(state, why), f"Slurm says {state}" + (f" ({why})" if why != "None" else "")


def _rows(output: str, columns: int) -> list[list[str]]:
    rows = [line[len(MARK) :].split("|", columns - 1) for line in output.splitlines() if line.startswith(MARK)]
    return [row for row in rows if len(row) == columns]


def parse_queue(output: str, run_id: str) -> list[Seen]:
    found = []
    for job_id, indices, state, cpus, host, limit, why, name, comment in _rows(output, 9):
        if (number := job_number(run_id, name, comment)) is None:
            continue
        try:
            elements = [0] if indices == "N/A" else parse_ranges(indices.partition("%")[0].strip("[]"))
            slots = int(cpus)
        except ValueError:
            raise SchedulerUnreachable(
                f"squeue's line for job {job_id} cannot be read: {indices!r}, {cpus!r}"
            ) from None
        found.append(Seen(number, job_id, elements, *seen_as(state, why), slots, host or None, seconds(limit)))
    return found


def parse_hosts(output: str) -> list[Host]:
    hosts = []
    for name, queue, cpus, memory, usage, state, limit, gres, features in _rows(output, 9):
        try:
            slots, memory_mb, idle = int(cpus.rstrip("+")), int(memory.rstrip("+")), int(usage.split("/")[1])
        except (ValueError, IndexError):
            raise SchedulerError(f"sinfo's line for {name} cannot be read: {cpus!r}, {memory!r}, {usage!r}") from None
        hosts.append(
            Host(
                name,
                slots,
                memory_mb,
                gpu_count(gres),
                () if features == "(null)" else tuple(features.split(",")),
                queue.rstrip("*"),
                in_default_queue=queue.endswith("*"),
                most_time_s=seconds(limit),
                free_slots=idle if state in ("idle", "mixed", "completing") else 0,
            )
        )
    return hosts
