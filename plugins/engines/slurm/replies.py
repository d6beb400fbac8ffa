"""Reads what Slurm says."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from submitter.engine import (
    Host,
    Phase,
    QueueFull,
    SchedulerError,
    SchedulerUnreachable,
    Seen,
    job_number,
)

MARK = "dag|"
"""Starts each line that we asked for, which tells it from a site's banners."""
QUEUE_FORMAT = f"{MARK}%K|%F|%T|%Q|%c|%N|%l|%r|%j|%k"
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
_HARMLESS = re.compile(
    r"invalid job id|unknown job|already (finished|completing|completed)|no longer pending", re.IGNORECASE
)
_ID_LINE = re.compile(r"(?:Submitted batch job )?([0-9]{1,10})(?:(?:;| on cluster )([\w.-]+))?")
_GPUS = re.compile(r"(?:^|,)gpu(?::[^:,(]+)*?:([0-9]+)(?=$|[,(])")
_DURATION = re.compile(r"(?:([0-9]{1,5})-)?(?:([0-9]{1,2}):)?([0-9]{1,2}):([0-9]{2})")
_NUMBER = re.compile(r"[0-9]{1,10}")


def refusal(message: str, said: str) -> SchedulerError:
    if _FULL.search(said):
        return QueueFull(message)
    return SchedulerUnreachable(message) if _PASSING.search(said) else SchedulerError(message)


def are_harmless(complaints: Sequence[str]) -> bool:
    """Whether they say only that a job has moved on since we looked."""
    return bool(complaints) and all(map(_HARMLESS.search, complaints))


def accepted_id(output: str) -> tuple[str, str | None] | None:
    """The id and, in a federation, its cluster. A banner's number must never be taken for it."""
    found = {(match[1], match[2]) for line in output.splitlines() if (match := _ID_LINE.fullmatch(line.strip()))}
    return found.pop() if len(found) == 1 else None


def seconds(duration: str) -> int | None:
    if not (match := _DURATION.fullmatch(duration)):
        return None
    days, hours, minutes, rest = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + rest


def has_ended(state: str) -> bool:
    return state in _ENDINGS


def _phase_and_reason(state: str, why: str, priority: int | None) -> tuple[Phase, str | None]:
    never = why == "DependencyNeverSatisfied"
    if has_ended(state):
        return "ended", "never" if never else _ENDINGS[state]
    # A state that we do not know is never taken for an end.
    if state not in ("PENDING", "REQUEUED", "REQUEUE_HOLD"):
        return "running", None
    if never:
        return "never", None
    # A hold is a priority of 0. The reason lags: it changes only when a scheduling pass looks at the job.
    says_held = "held" in why.lower()
    if priority == 0 or (priority is None and says_held):
        return ("parked", "parked") if says_held and "failed" in why.lower() else ("held", None)
    return ("waiting" if says_held or why in ("Dependency", "None", "BeginTime", "") else "queued"), None


def gpu_count(gres: str) -> int:
    return sum(map(int, _GPUS.findall(gres)))


def parse_limits(config: str) -> dict[str, str]:
    return dict(re.findall(r"\b(MaxArraySize|MaxJobCount|max_array_tasks)\s*=\s*([0-9]{1,10})\b", config))


def most_elements(limits: Mapping[str, str], default: int = DEFAULT_ARRAY_SIZE) -> int:
    sizes = [int(limits[name]) for name in ("MaxArraySize", "max_array_tasks") if name in limits]
    return max(1, min(sizes, default=default))


def seen_as(state: str, why: str, priority: int | None) -> tuple[Phase, str | None, str]:
    """The phase, reason and detail of `Seen`."""
    return *_phase_and_reason(state, why, priority), f"Slurm says {state}" + (f" ({why})" if why != "None" else "")


def _number(text: str) -> int | None:
    return int(text) if _NUMBER.fullmatch(text) else None


def _marked_lines(output: str, token: str | None = None) -> Iterator[str]:
    """What follows the mark. A line that is lost would pass for a job that has ended, so damage is an error."""
    *lines, unfinished = output.split("\n")
    if unfinished and (MARK in unfinished or MARK.startswith(unfinished)):
        raise ValueError(f"it stops short in {unfinished!r}")
    for line in lines:
        # A banner may lack its line end.
        _, marked, rest = line.partition(MARK)
        if marked:
            yield rest
        elif token and token in line:
            raise ValueError(f"{line!r} is part of a job's line")


def _columns(line: str, count: int) -> list[str]:
    if len(columns := line.split("|", count - 1)) < count:
        raise ValueError(f"{line!r} lacks columns")
    return columns


def parse_queue(output: str, run_id: str) -> list[Seen]:
    """From `squeue --array`. Elements of which it says the same become one `Seen`."""
    alike: dict[str, list[str]] = {}
    for line in _marked_lines(output, f"{run_id}."):
        index, _, rest = line.partition("|")
        alike.setdefault(rest, []).append("0" if index == "N/A" else index.partition("%")[0])
    found = []
    for line, indices in alike.items():
        # The name of one of the user's other jobs may hold a line end.
        job_id, state, priority, cpus, host, limit, why, names = _columns(line, 8)
        name, _, comment = names.partition("|")
        # An array's emptied remainder lists no element.
        indices = list(filter(None, indices)) if has_ended(state) else indices
        if (number := job_number(run_id, name, comment)) is None or not indices:
            continue
        if not _NUMBER.fullmatch(job_id) or MARK in comment:
            raise ValueError(f"{line!r} is damaged")
        elements, verdict = Seen.parse_elements(",".join(indices)), seen_as(state, why, _number(priority))
        found.append(Seen(number, job_id, sorted(elements), *verdict, _number(cpus), host or None, seconds(limit)))
    return found


def parse_hosts(output: str) -> list[Host]:
    hosts = []
    for line in _marked_lines(output):
        name, queue, cpus, memory, usage, state, limit, gres, features = _columns(line, 9)
        _, idle, _, _ = map(int, usage.split("/"))
        hosts.append(
            Host(
                name,
                int(cpus.rstrip("+")),
                int(memory.rstrip("+")),
                gpu_count(gres),
                () if features == "(null)" else tuple(features.split(",")),
                queue.rstrip("*"),
                in_default_queue=queue.endswith("*"),
                most_time_s=seconds(limit),
                free_slots=idle if state.rstrip("-") in ("idle", "mixed", "completing", "planned") else 0,
            )
        )
    return hosts
