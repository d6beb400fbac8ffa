"""Works out the state of each array element in a DAG.

The queue lists only the elements that DAGMan has submitted and that have not ended. Files beside the DAG give the rest:

- `JOB.ends` has the return value of each element that has ended. The POST script writes it.
- `JOB.dropped` lists the elements that must not or cannot start.
- `FIRST.final` has the DAG's final status. FIRST is the number of the DAG's first job.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import starmap
from typing import NamedTuple, TypeVar

from submitter.engine import JobRequest, Phase, RunFolder, SchedulerError, SchedulerUnreachable, Seen, replace_file

from .replies import HELD, REMOVED, Ad, to_error

NOT_SUBMITTED, JOB_REMOVED, PRE_FAILED = -1001, -1002, -1004
"""DAGMan's return values for a node whose job did not exit."""
DAG_REMOVED = "4"

T = TypeVar("T")
State = tuple[Phase, str | None, str | None]
"""The phase, reason and detail of `Seen`."""
_NEVER: State = ("ended", "never", None)
_CANCELLED: State = ("ended", "cancelled", None)


class Array(NamedTuple):
    """One job in a DAG. It waits for the whole of the jobs `after_all`, and element by element for `after_each`."""

    number: int
    size: int
    after_all: Sequence[int]
    after_each: Sequence[int]


def to_arrays(requests: Sequence[JobRequest]) -> list[Array]:
    """Describe the jobs and their dependencies.

    DAGMan can only wait for success, so an `ended` link becomes `succeeded`. The core resubmits what that blocks.
    """
    return [
        Array(
            request.number,
            request.size or 0,
            [link.job for link in request.links if link.condition != "each"],
            [link.job for link in request.links if link.condition == "each"],
        )
        for request in requests
    ]


def node_name(job: int | str, element: int) -> str:
    return f"job{job}_{element}"


def work_id(dagman: int | str, job: int) -> str:
    return f"{dagman}/{job}"


def _text(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except FileNotFoundError:
        return ""


def _read(path: str, parse: Callable[[str], T]) -> T:
    text = _text(path)
    try:
        return parse(text)
    except (ValueError, TypeError, RecursionError):
        raise SchedulerUnreachable(f"{path} cannot be read: {text[-300:]!r}") from None


def _whole_lines(text: str) -> list[str]:
    """Split into lines, leaving out a last one that is still being written."""
    return text.split("\n")[:-1]


def _parse_graph(text: str) -> dict[int, Array]:
    return {array.number: array for array in starmap(Array, json.loads(text))}


def _parse_ends(text: str) -> dict[int, int]:
    return {int(element): int(code) for element, code in map(str.split, _whole_lines(text))}


def _dropped(folder: RunFolder, job: int) -> set[int]:
    return _read(f"{folder.jobs}/{job}.dropped", lambda text: set(map(int, _whole_lines(text))))


def fence(folder: RunFolder, job: int, elements: Collection[int]) -> None:
    """Add array elements to `JOB.dropped`, so that they exit at once if they start."""
    if not (dropped := _dropped(folder, job)).issuperset(elements):
        lines = (f"{element}\n" for element in sorted(dropped.union(elements)))
        replace_file(f"{folder.jobs}/{job}.dropped", "".join(lines))


class Dag:
    """One batch of jobs, named after the first. Query `ads` before making it, or an element's end could be missed."""

    def __init__(self, folder: RunFolder, first: int, ads: Sequence[Ad]) -> None:
        self.folder, self._stem = folder, f"{folder.jobs}/{first}"
        self.arrays = _read(f"{self._stem}.graph", _parse_graph)
        self._queued = {(ad.job, ad.element): ad for ad in ads if ad.role == "work" and ad.job in self.arrays}
        self.manager = next((ad for ad in ads if ad.role == "dagman" and ad.job == first), None)

    @classmethod
    def all_in(cls, folder: RunFolder, ads: Sequence[Ad]) -> list[Dag]:
        """Find the run's DAGs in both the queue and the folder, since a listing on NFS can be out of date."""
        firsts = {ad.job for ad in ads if ad.role == "dagman"}
        firsts.update(int(match[1]) for name in os.listdir(folder.jobs) if (match := re.match(r"(\d+)\.graph$", name)))
        return [cls(folder, first, ads) for first in sorted(firsts)]

    @property
    def is_managed(self) -> bool:
        return self.manager is not None and self.manager.status != REMOVED

    def _cluster(self) -> str:
        """Return DAGMan's cluster id, or an empty string if the DAG was never queued."""
        clusters = [self.manager.cluster] if self.manager else [ad.dagman for ad in self._queued.values()]
        if clusters:
            return str(clusters[0])
        return str(json.loads(_text(self.folder.job_binding(min(self.arrays))) or '""')).partition("/")[0]

    def seen(self) -> Iterator[Seen]:
        if not (cluster := self._cluster()):
            return
        for job, states in self.states().items():
            grouped: dict[State, list[int]] = {}
            for element, state in enumerate(states):
                grouped.setdefault(state, []).append(element)
            yield from (Seen(job, work_id(cluster, job), elements, *state) for state, elements in grouped.items())

    def states(self) -> dict[int, list[State]]:
        """Return the state of every array element, by job number."""
        states: dict[int, list[State]] = {}
        succeeded: dict[int, set[int]] = {}
        failed: dict[int, set[int]] = {}
        unsubmitted = self._unsubmitted()
        for job, size, after_all, after_each in self.arrays.values():
            ends, dropped = self._ends(job), _dropped(self.folder, job)
            blocked = set(range(size)) if any(failed[other] for other in after_all) else set()
            blocked.update(*(failed[other] for other in after_each))
            released = all(len(succeeded[other]) == self.arrays[other].size for other in after_all)
            endings = {code: self._end_state(job, code) for code in set(ends.values())}
            states[job] = []
            for element in range(size):
                if element in ends:
                    state = endings[ends[element]]
                elif ad := self._queued.get((job, element)):
                    state = ad.state()
                elif element in blocked:
                    state = _NEVER
                elif released and all(element in succeeded[o] for o in after_each) and self._started(job, element):
                    # It has left the queue, and its POST script is yet to run.
                    finishing = element not in dropped and unsubmitted[0] == "waiting"
                    state = ("running", None, None) if finishing else _CANCELLED if element in dropped else unsubmitted
                else:
                    state = _NEVER if element in dropped else unsubmitted
                states[job].append(state)
            succeeded[job] = {element for element, code in ends.items() if code == 0}
            failed[job] = {element for element, state in enumerate(states[job]) if state[0] == "ended"} - succeeded[job]
        return states

    def is_finished(self, job: int) -> bool:
        """Tell whether each of the job's elements has either ended or been dropped."""
        return len(self._ends(job).keys() | _dropped(self.folder, job)) == self.arrays[job].size

    def _ends(self, job: int) -> dict[int, int]:
        return _read(f"{self.folder.jobs}/{job}.ends", _parse_ends)

    def _started(self, job: int, element: int) -> bool:
        return os.path.exists(self.folder.element_journal(job, element, 0))

    def _unsubmitted(self) -> State:
        """Return the state of an element that DAGMan has not submitted, which depends on DAGMan's own state."""
        if self.manager and self.is_managed:
            return self.manager.state() if self.manager.status == HELD else ("waiting", None, None)
        if self.manager or _text(f"{self._stem}.final").strip() == DAG_REMOVED:
            return _CANCELLED
        return "ended", None, f"Its DAGMan job has ended: see {self._stem}.dag.dagman.out"

    def _end_state(self, job: int, code: int) -> State:
        if code != NOT_SUBMITTED:
            return {JOB_REMOVED: _CANCELLED, PRE_FAILED: _NEVER}.get(code, ("ended", None, None))
        errors = submit_errors(_text(f"{self._stem}.dag.dagman.out"), job)
        # A full or busy queue is not the task's fault, so the task is submitted again without using a retry.
        if type(to_error(errors, errors)) is not SchedulerError:
            return _NEVER
        return "ended", "parked", f"DAGMan could not submit it. {errors}"


def submit_errors(log: str, job: int) -> str:
    """Return what DAGMan logged about its last failure to submit one of the job's nodes."""
    tries = (entry for entry in re.split(r"Submitting \w+ Node ", log) if entry.startswith(f"job{job}_"))
    failures = [entry[: end.start()] for entry in tries if (end := re.search("Job submit (try|failed)", entry))]
    logged = failures[-1].splitlines()[1:] if failures else []
    lines = (re.sub(r"^\s*[0-9/]+ [0-9:]+ ", "", line).strip() for line in logged)
    return "\n".join(line for line in lines if line and not line.startswith("Submitting "))


def all_ended(states: Sequence[State]) -> bool:
    return all(phase == "ended" for phase, _, _ in states)


def record_blocked(dag: Dag, states: Mapping[int, Sequence[State]]) -> None:
    """Drop the elements that can never start, so that the POST scripts, which count a job's ends, do not wait."""
    for job, job_states in states.items():
        fence(dag.folder, job, [element for element, state in enumerate(job_states) if state == _NEVER])
