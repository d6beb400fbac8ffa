"""Parses slurmrestd's replies, for every API version."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from submitter.engine import Host, JobRequest, Seen, job_number

from . import replies

Json = Mapping[str, Any]

MAX_HOSTS = 100_000
_NO_VALUE = 0xFFFFFFFE
_TRANSITION_FLAGS = ("COMPLETING", "CONFIGURING", "STAGE_OUT", "RESIZING", "SIGNALING")
"""State flags with which a job still occupies its host. Like squeue, we report them instead of the base state."""
_USABLE_HOST_STATES = {"IDLE", "MIXED", "COMPLETING", "CLOUD", "DYNAMIC_NORM", "PLANNED"}
_SIZE_PREFIX = ":elements="


class Record(NamedTuple):
    """A job record. Slurm keeps one for each element that it has split off an array, and one for all the rest."""

    id: str
    name: str
    elements: Sequence[int]
    is_pending: bool


def comment_with_size(request: JobRequest) -> str:
    """Add the array's size to the job's comment. `_remaining_elements` needs it, and replies do not give it."""
    return f"{request.comment}{_SIZE_PREFIX}{request.size}" if request.size else request.comment


def number(value: Any) -> int | None:
    """Read a plain number or a `{"set": ..., "number": ...}` object. Return None if it is unset or infinite."""
    if isinstance(value, Mapping):
        value = value.get("number") if value.get("set") and not value.get("infinite") else None
    return int(value) if isinstance(value, (int, float)) and 0 <= value < _NO_VALUE else None


def _identifier(value: Any) -> int | None:
    """Read an id. A damaged one raises ValueError: if it counted as unset, its job would seem to have ended."""
    if isinstance(value, Mapping):
        value = value["number"] if value["set"] else None
    if value is not None and (type(value) is not int or not 0 <= value < 2**32):
        raise ValueError(f"{value!r} is not an id")
    return number(value)


def _listed(body: Json, key: str) -> list[Json]:
    if not isinstance(entries := body[key], list):
        raise ValueError(f"{key!r} is not a list")
    return entries


def _words(value: str | Sequence[str] | None) -> list[str]:
    return [str(word) for word in (value.split(",") if isinstance(value, str) else value or ()) if word]


def _seconds(minutes: Any) -> int | None:
    return (number(minutes) or 0) * 60 or None


def release(body: Json) -> tuple[int, int] | None:
    """Return the server's Slurm release, such as (23, 11)."""
    meta = body.get("meta") or {}
    match = re.match(r"([0-9]+)\.([0-9]+)", (meta.get("slurm") or meta.get("Slurm") or {}).get("release", ""))
    return (int(match[1]), int(match[2])) if match else None


def cluster_name(body: Json) -> str | None:
    return ((body.get("meta") or {}).get("slurm") or {}).get("cluster") or None


def parse_errors(body: Json) -> list[str]:
    found = []
    for entry in body.get("errors") or ():
        parts = (entry.get("description"), entry.get("error")) if isinstance(entry, Mapping) else (entry,)
        text = ": ".join(dict.fromkeys(str(part) for part in parts if part)) or str(entry)
        # v0.0.37 and v0.0.38 report this error for every array that they update, even on success.
        if not re.fullmatch(r"job array update from \S+ failed", text):
            found.append(text)
    # A bulk cancel has a separate status for each job.
    if isinstance(status := body.get("status"), list):
        errors = [entry.get("error") or {} for entry in status]
        found += [str(error.get("string") or error) for error in errors if error.get("code")]
    return found


def accepted_id(body: Json) -> str | None:
    """Return the new job's id. If there is one, the job is queued, even if there are errors such as "job is held"."""
    job_id = _identifier(body.get("job_id")) or _identifier((body.get("result") or {}).get("job_id"))
    return str(job_id) if job_id else None


def _state(job: Json) -> str:
    base, *flags = _words(job["job_state"])
    return next((flag for flag in flags if flag in (*_TRANSITION_FLAGS, *replies.PARKED_STATES)), base)


def _array_id(job: Json) -> int:
    if not (found := _identifier(job["array_job_id"]) or _identifier(job["job_id"])):
        raise ValueError("a job has no id")
    return found


def _remaining_elements(job: Json, split_off: set[int]) -> list[int]:
    """Return the array elements that Slurm has not yet split off into records of their own.

    The server cuts a long list short with `...`. Elements after the cut count as pending, so none seems to have ended.
    """
    text = job["array_task_string"].partition("%")[0].strip("[]")
    if not text.endswith("..."):
        return Seen.parse_elements(text)
    elements = Seen.parse_elements(text.rpartition(",")[0])
    size = int(job["comment"].rpartition(_SIZE_PREFIX)[2].partition(":")[0])
    beyond = Seen.parse_elements(f"{elements[-1]}-{size - 1}")[1:]
    return elements + [index for index in beyond if index not in split_off]


def _with_elements(jobs: Sequence[Json]) -> Iterator[tuple[Json, list[int]]]:
    split_off: dict[int, set[int]] = {}
    for job in jobs:
        if (index := _identifier(job["array_task_id"])) is not None:
            split_off.setdefault(_array_id(job), set()).add(index)
    for job in jobs:
        if job["array_task_string"]:
            yield job, _remaining_elements(job, split_off.get(_array_id(job), set()))
        else:
            yield job, [_identifier(job["array_task_id"]) or 0]


def parse_live_records(body: Json) -> list[Record]:
    return [
        Record(str(int(job["job_id"])), job["name"], elements, _state(job) == "PENDING")
        for job, elements in _with_elements(_listed(body, "jobs"))
        if not replies.has_ended(_state(job))
    ]


def belongs_to(job: Json, users: Collection[str]) -> bool:
    """`users` holds names and numeric ids. A server that cannot look a name up leaves it out."""
    return str(job.get("user_id")) in users or not job.get("user_name") or str(job["user_name"]) in users


def has_job_of(body: Json, user: str) -> bool:
    return any(user in (str(job.get("user_id")), job.get("user_name")) for job in _listed(body, "jobs"))


def has_work_in(body: Json, user: str, fields: Json) -> bool:
    """Whether the user has live jobs, other than follow-ups, in the partition and QOS that a job's fields name."""
    return any(
        belongs_to(job, [user])
        and not replies.has_ended(_state(job))
        and not re.search(r":node=(guard|follow-up):", str(job.get("comment")))
        and all(fields.get(key) in (None, job.get(key)) for key in ("partition", "qos"))
        for job in _listed(body, "jobs")
    )


def parse_queue(body: Json, run_id: str, *users: str | int) -> list[Seen]:
    """Find the run's jobs in a list of everyone's. They belong to one of `users`."""

    # A job is known by its user's name or id, so that damage to one of them does not make it seem to have ended.
    owners = {*map(str, users)}
    owners |= {str(job.get("user_id")) for job in _listed(body, "jobs") if str(job.get("user_name")) in owners}

    def number_in_run(job: Json) -> int | None:
        is_ours = belongs_to(job, owners)
        return job_number(run_id, str(job["name"]), str(job.get("comment"))) if is_ours else None

    return [
        Seen(
            number_in_run(job) or 0,
            str(_array_id(job)),
            elements,
            *replies.interpret_state(_state(job), str(job.get("state_reason") or "None"), number(job.get("priority"))),
            slots=number(job.get("cpus")),
            host=str(job.get("nodes") or "") or None,
            time_s=_seconds(job.get("time_limit")),
            name=None if _identifier(job["array_job_id"]) else str(_array_id(job)),
        )
        for job, elements in _with_elements([job for job in _listed(body, "jobs") if number_in_run(job) is not None])
    ]


def _is_default(queue: Json) -> bool:
    return "DEFAULT" in map(str.upper, _words(queue.get("flags")))


def _is_exclusive(queue: Json) -> bool:
    return bool(queue.get("maximums", {}).get("shares") == 0)


def _max_time_s(queue: Json) -> int | None:
    return _seconds(queue.get("maximums", {}).get("time", queue.get("max_time_limit")))


def parse_partitions(body: Json) -> list[replies.Partition]:
    def qos(queue: Json) -> str | None:
        return queue["qos"].get("assigned") if isinstance(queue.get("qos"), Mapping) else queue.get("qos")

    return [
        replies.Partition(queue["name"], _is_default(queue), qos(queue), _max_time_s(queue), _is_exclusive(queue))
        for queue in _listed(body, "partitions")
    ]


def parse_hosts(nodes: Json, partitions: Json) -> list[Host]:
    queues = {queue["name"]: queue for queue in _listed(partitions, "partitions")}
    defaults = {name for name, queue in queues.items() if _is_default(queue)}
    # v0.0.36 does not say which partitions a node is in.
    members = {name: _host_names(q["nodes"]) for name, q in queues.items() if isinstance(q.get("nodes"), str)}
    hosts = []
    for node in _listed(nodes, "nodes"):
        listed = _words(node.get("partitions")) or [name for name in members if node["name"] in members[name]]
        for name in filter(queues.__contains__, listed):
            queue = queues[name]
            hosts.append(
                Host(
                    str(node["name"]),
                    int(node["cpus"]),
                    replies.host_memory_mb(int(node["real_memory"])),
                    replies.gpu_count(node.get("gres") or ""),
                    tuple(_words(node.get("features"))),
                    name,
                    # Several versions do not report the default partition. Then no host is ruled out.
                    in_default_queue=name in defaults or not defaults,
                    most_time_s=_max_time_s(queue),
                    free_slots=_free_slots(node),
                    is_up=all(map(replies.is_usable, _host_states(node))) and _is_open(queue),
                    is_exclusive=_is_exclusive(queue),
                )
            )
    return hosts


def _is_open(queue: Json) -> bool:
    return _words(queue.get("partition", {}).get("state", queue.get("state"))) in ([], ["UP"])


def _host_states(node: Json) -> set[str]:
    return {state.upper() for state in (*_words(node.get("state")), *_words(node.get("state_flags")))}


def _free_slots(node: Json) -> int:
    states, allocated = _host_states(node), number(node.get("alloc_cpus"))
    if not states <= _USABLE_HOST_STATES or (allocated is None and "IDLE" not in states):
        return 0
    return max(0, int(node["cpus"]) - (allocated or 0))


def _host_names(hostlist: str) -> set[str]:
    if len(names := list(islice(expand_hosts(hostlist), MAX_HOSTS + 1))) > MAX_HOSTS:
        raise ValueError(f"{hostlist!r} is too many hosts")
    return set(names)


def expand_hosts(hostlist: str) -> Iterator[str]:
    """Expand a host list: `gpu[01-02],ws1` gives gpu01, gpu02 and ws1."""
    for entry in re.findall(r"(?:\[[^\[\]]*\]|[^,\[])+", hostlist):
        if not (match := re.fullmatch(r"([^\[]*)\[([^\]]*)\](.*)", entry)):
            yield entry
            continue
        for span in match[2].split(","):
            first, _, last = span.partition("-")
            for index in range(int(first), int(last or first) + 1):
                yield from expand_hosts(f"{match[1]}{index:0{len(first)}}{match[3]}")


def parse_limits(body: Json) -> dict[str, str]:
    config = body.get("slurm_conf") or {}
    return replies.parse_limits("\n".join(f"{name}={number(value) or value}" for name, value in config.items()))
