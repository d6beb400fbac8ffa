"""Parses the output of Slurm's commands."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from submitter.engine import (
    UNKNOWN_MEMORY_MB,
    Host,
    Phase,
    QueueFull,
    SchedulerError,
    SchedulerUnreachable,
    Seen,
    job_number,
)

LINE_PREFIX = "dag|"
"""Starts each line of our output formats, so that a site's banners can be skipped."""
QUEUE_FORMAT = f"{LINE_PREFIX}%K|%F|%T|%Q|%c|%N|%l|%r|%j|%k"
HOST_FORMAT = f"{LINE_PREFIX}%N|%P|%c|%m|%C|%T %a %h|%l|%G|%f"
SBATCH_RETRY_MESSAGE = "sleeping and retrying"
DEFAULT_ARRAY_SIZE = 1001

_END_REASONS = {
    "COMPLETED": None,
    "FAILED": None,
    "REVOKED": None,
    "CANCELLED": "cancelled",
    "TIMEOUT": "timeout",
    "DEADLINE": "timeout",
    "OUT_OF_MEMORY": "out_of_memory",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "lost",
    "BOOT_FAIL": "lost",
}
PARKED_STATES = ("SPECIAL_EXIT", "RESV_DEL_HOLD")
"""The job is held after it exited with a code that the site treats specially, or because its reservation is gone."""
_PARKED_REASONS = re.compile(r"failed.*held|JobHoldMaxRequeue|ReservationDeleted", re.IGNORECASE)
_UNFIT_REASONS = re.compile(
    r"(QOS|Assoc)Max\w+Per(Job|JobLimit|Node)|QOSMin\w+|Partition(TimeLimit|NodeLimit|Config)|MaxMemPerLimit"
    r"|BadConstraints|InvalidQOS|(QOS|Account)NotAllowed|ReservationInvalid"
)
"""With these a job waits for ever, however idle the cluster is."""
_SETTINGS_BY_REASON = {"Wall|Time": "time", "Cpu": "slots", "Mem": "memory", "GRES": "gpus"}
_UNUSABLE_HOST = re.compile(r"^down|drain|fail|maint|reserved|inval|future|unknown|not_responding|\*", re.IGNORECASE)
_QUEUE_FULL = re.compile(
    r"MaxSubmit|GrpSubmit|maximum (job|number of jobs)|sleeping and retrying|queue full", re.IGNORECASE
)
_TEMPORARY = re.compile(
    r"timed out|unable to contact|connection (refused|reset|failure)|connect failure|zero bytes|temporarily"
    r"|try again|in standby|job dependency problem|communication|unexpected message|transport endpoint",
    re.IGNORECASE,
)
_HARMLESS = re.compile(
    r"invalid job id|unknown job|already (finished|completing|completed)|no longer pending|: no error$", re.IGNORECASE
)
"""If a command fails for some of an array's elements, Slurm 22.05 also lists the others, with `No error`."""
_ID_LINE = re.compile(r"(?:Submitted batch job )?([0-9]{1,10})(?:(?:;| on cluster )([\w.-]+))?")
_GPUS = re.compile(r"(?:^|,)gpu(?::[^:,(]+)*?:([0-9]+)(?=$|[,(])")
_DURATION = re.compile(r"(?:([0-9]{1,5})-)?(?:([0-9]{1,2}):)?([0-9]{1,2}):([0-9]{2})")
_NUMBER = re.compile(r"[0-9]{1,10}")


def to_error(message: str, output: str) -> SchedulerError:
    """Choose the exception for a failed command from its output: a full queue, a temporary fault or a refusal."""
    if _QUEUE_FULL.search(output):
        return QueueFull(message)
    return SchedulerUnreachable(message) if _TEMPORARY.search(output) else SchedulerError(message)


def is_denied(output: str) -> bool:
    return "permission denied" in output.lower()


def are_harmless(errors: Sequence[str]) -> bool:
    """Tell whether the errors only say that a job has started or ended since the last query."""
    return bool(errors) and all(map(_HARMLESS.search, errors))


def accepted_id(output: str) -> tuple[str, str | None] | None:
    """Find the job id and its cluster, if named, in sbatch's output. Return None unless there is exactly one id."""
    found = {(match[1], match[2]) for line in output.splitlines() if (match := _ID_LINE.fullmatch(line.strip()))}
    return found.pop() if len(found) == 1 else None


def seconds(duration: str) -> int | None:
    if not (match := _DURATION.fullmatch(duration)):
        return None
    days, hours, minutes, rest = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + rest


def has_ended(state: str) -> bool:
    return state in _END_REASONS


def _phase_and_reason(state: str, slurm_reason: str, priority: int | None) -> tuple[Phase, str | None]:
    never = slurm_reason == "DependencyNeverSatisfied"
    if has_ended(state):
        return "ended", "never" if never else _END_REASONS[state]
    if state in PARKED_STATES:
        return "parked", "parked"
    # An unknown state counts as running, so that a live job is never retried.
    if state not in ("PENDING", "REQUEUED", "REQUEUE_HOLD"):
        return "running", None
    if never:
        return "never", None
    if _UNFIT_REASONS.fullmatch(slurm_reason) and (priority != 0 or slurm_reason == "BadConstraints"):
        return "queued", "unfit"
    # A held job has priority 0. Its reason can be stale, because only a scheduling pass updates that.
    reason_says_held = "held" in slurm_reason.lower()
    if priority == 0 or (priority is None and reason_says_held):
        return ("parked", "parked") if _PARKED_REASONS.search(slurm_reason) else ("held", None)
    return (
        "waiting" if reason_says_held or slurm_reason in ("Dependency", "None", "BeginTime", "") else "queued"
    ), None


def gpu_count(gres: str) -> int:
    return sum(map(int, _GPUS.findall(gres)))


def parse_config(config: str) -> dict[str, str]:
    return dict(re.findall(r"^(\w+) *= (.*)$", config, re.MULTILINE))


def parse_limits(config: str) -> dict[str, str]:
    return dict(re.findall(r"\b(MaxArraySize|MaxJobCount|max_array_tasks)\s*=\s*([0-9]{1,10})\b", config))


def max_array_elements(limits: Mapping[str, str], default: int = DEFAULT_ARRAY_SIZE) -> int:
    sizes = [int(limits[name]) for name in ("MaxArraySize", "max_array_tasks") if name in limits]
    return max(1, min(sizes, default=default))


def interpret_state(state: str, slurm_reason: str, priority: int | None) -> tuple[Phase, str | None, str]:
    """Translate a Slurm job's state into the phase, reason and detail of `Seen`."""
    detail = f"Slurm says {state}" + (f" ({slurm_reason})" if slurm_reason != "None" else "")
    phase, reason = _phase_and_reason(state, slurm_reason, priority)
    return phase, reason, f"{detail}. {_remedy(slurm_reason)}" if reason == "unfit" else detail


def _remedy(slurm_reason: str) -> str:
    setting = next((key for pattern, key in _SETTINGS_BY_REASON.items() if re.search(pattern, slurm_reason)), None)
    verb = "raise" if slurm_reason.startswith("QOSMin") else "lower"
    change = f"{verb} its `{setting}`" if setting else "change its resources"
    change += " (or the profile's `default_time`)" * (setting == "time")
    return f"Cancel the run, {change} or choose another `queue`, `qos` or `account`, and submit again"


def is_usable(host_state: str) -> bool:
    return not _UNUSABLE_HOST.search(host_state)


def host_memory_mb(configured: int) -> int:
    """Slurm gives a host 1 MB if the site has configured none."""
    return UNKNOWN_MEMORY_MB if configured <= 1 else configured


def _number(text: str) -> int | None:
    return int(text) if _NUMBER.fullmatch(text) else None


def _prefixed_lines(output: str, run_tag: str | None = None) -> Iterator[str]:
    """Yield what follows LINE_PREFIX in each line that has it.

    A damaged line raises ValueError. If it were skipped, its job would seem to have ended.
    """
    *lines, unfinished = output.split("\n")
    if unfinished and (LINE_PREFIX in unfinished or LINE_PREFIX.startswith(unfinished)):
        raise ValueError(f"it stops short in {unfinished!r}")
    for line in lines:
        # The prefix can be in mid-line, after a banner with no newline.
        _, prefix, rest = line.partition(LINE_PREFIX)
        if prefix:
            yield rest
        elif run_tag and run_tag in line:
            raise ValueError(f"{line!r} is part of a job's line")


def _columns(line: str, count: int) -> list[str]:
    if len(columns := line.split("|", count - 1)) < count:
        raise ValueError(f"{line!r} lacks columns")
    return columns


def parse_queue(output: str, run_id: str) -> list[Seen]:
    """Parse `squeue --array`. Array elements whose other columns are equal become one `Seen`."""
    grouped: dict[str, list[str]] = {}
    for line in _prefixed_lines(output, f"{run_id}."):
        index, _, rest = line.partition("|")
        grouped.setdefault(rest, []).append(index.partition("%")[0])
    found = []
    for line, indices in grouped.items():
        # The name and comment stay one column here, because a newline in another job's name cuts its line short.
        job_id, state, priority, cpus, host, limit, slurm_reason, names = _columns(line, 8)
        name, _, comment = names.partition("|")
        # An array that has ended can leave a line with no element in it.
        indices = list(filter(None, indices)) if has_ended(state) else indices
        if (number := job_number(run_id, name, comment)) is None or not indices:
            continue
        if not _NUMBER.fullmatch(job_id) or LINE_PREFIX in comment:
            raise ValueError(f"{line!r} is damaged")
        elements = sorted(Seen.parse_elements(",".join(indices).replace("N/A", "0")))
        outcome, shown = interpret_state(state, slurm_reason, _number(priority)), job_id if "N/A" in indices else None
        found.append(Seen(number, job_id, elements, *outcome, _number(cpus), host or None, seconds(limit), shown))
    return found


class Partition(NamedTuple):
    name: str
    is_default: bool
    qos: str | None
    time_s: int | None
    is_exclusive: bool


def parse_partitions(output: str) -> list[Partition]:
    """Parse `scontrol --oneliner show partition`, which a site shows even if it hides its hosts."""
    pattern = r"^PartitionName=(\S+) .* Default=(YES|NO) QoS=(\S+) .* MaxTime=(\S+) .* OverSubscribe=(\S+)"
    return [
        Partition(name, default == "YES", qos, seconds(limit), sharing == "EXCLUSIVE")
        for name, default, qos, limit, sharing in re.findall(pattern, output, re.MULTILINE)
    ]


class MemoryLimit(NamedTuple):
    memory_mb: int
    is_per_cpu: bool


def parse_memory_limits(partitions: str, config: Mapping[str, str]) -> dict[str, MemoryLimit]:
    """Find each partition's MaxMemPerNode or MaxMemPerCPU, or else the cluster's."""
    of_cluster = [(unit, config.get(f"MaxMemPer{unit}", "")) for unit in ("Node", "CPU")]
    limits: dict[str, MemoryLimit] = {}
    for name, *own in re.findall(r"^PartitionName=(\S+) .* MaxMemPer(Node|CPU)=(\S+)", partitions, re.MULTILINE):
        for unit, amount in (own, *of_cluster):
            if amount.isdigit() and int(amount):
                limits.setdefault(name, MemoryLimit(int(amount), unit == "CPU"))
    return limits


def parse_hosts(output: str) -> list[Host]:
    """Parse `sinfo --Node`, which has a line for each host in each partition."""
    hosts = []
    for line in _prefixed_lines(output):
        name, queue, cpus, memory, usage, states, limit, gres, features = _columns(line, 9)
        state, *of_partition = states.split(" ")
        _, idle, _, _ = map(int, usage.split("/"))
        hosts.append(
            Host(
                name,
                int(cpus.rstrip("+")),
                host_memory_mb(int(memory.rstrip("+"))),
                gpu_count(gres),
                () if features == "(null)" else tuple(features.split(",")),
                queue.rstrip("*"),
                in_default_queue=queue.endswith("*"),
                most_time_s=seconds(limit),
                free_slots=idle if state.rstrip("-") in ("idle", "mixed", "completing", "planned") else 0,
                is_up=is_usable(state) and of_partition[:1] in ([], ["up"]),
                is_exclusive="EXCLUSIVE" in of_partition,
            )
        )
    return hosts
