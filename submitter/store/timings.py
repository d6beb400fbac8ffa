"""Measures how long a node's tasks take and how many run at once, and keeps that for later runs' estimates."""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..errors import SubmitError
from ..planning.plan import PlannedNode, digest
from . import files
from .journal import Attempt
from .layout import RunFolder
from .lookup import read_header, run_numbers
from .run_state import RunState

MAX_MEASURED = 2000
RUNS_CONSULTED = 20


class Interval(NamedTuple):
    """The time for which a task has held some slots."""

    start: float
    end: float
    slots: int = 1


class Timing(NamedTuple):
    seconds: float
    """The mean time of a task."""
    at_once: int


def last_to_end(attempts: Iterable[Attempt], count: int = MAX_MEASURED) -> list[Attempt]:
    timed = [attempt for attempt in attempts if attempt.ended and attempt.started]
    if len(timed) <= count:
        return timed
    # Backwards, because they are nearly in order, and the heap then seldom changes.
    return heapq.nlargest(count, reversed(timed), key=lambda attempt: attempt.ended or 0)


def interval_of(attempt: Attempt) -> Interval:
    return Interval(attempt.started or 0, max(attempt.started or 0, attempt.ended or 0), attempt.slots or 1)


def duration_s(attempt: Attempt) -> float:
    return max(0.0, (attempt.ended or 0) - (attempt.started or 0))


def peak(intervals: Iterable[Interval], *, of_slots: bool = False) -> int:
    """The most tasks, or slots, that were in use at one time."""
    changes = []
    for start, end, slots in intervals:
        changes += [(start, slots if of_slots else 1), (end, -slots if of_slots else -1)]
    return max([1, *accumulate(change for _, change in sorted(changes))])


def _work_of(node: PlannedNode) -> str:
    """Names what a node's tasks do. Unlike its key, this stays the same when its inputs or prerequisites change."""
    program = node.program
    return digest([node.name, program.argv, program.env, program.stage_args, program.roles, program.call])


def _path(folder: RunFolder) -> str:
    return f"{folder.path}/timings.json"


def save_timings(state: RunState) -> None:
    timings = {}
    for node in state.nodes:
        own = (result for chunk, result in node.results.items() if chunk not in node.reused)
        if attempts := last_to_end(own):
            mean_s = round(sum(map(duration_s, attempts)) / len(attempts), 4)
            timings[_work_of(node.planned)] = Timing(mean_s, peak(map(interval_of, attempts)))
    if timings:
        files.replace(_path(state.folder), files.encode(timings))


_EARLIER: WeakKeyDictionary[RunState, dict[int, Timing]] = WeakKeyDictionary()


def earlier_timings(state: RunState) -> dict[int, Timing]:
    """By node: how the same command last did, in a recent run of this pipeline on this engine."""
    if state not in _EARLIER:
        header, known = state.header, dict[str, Timing]()
        for number in [n for n in run_numbers(state.folder.work) if n < header.number][:RUNS_CONSULTED]:
            folder = RunFolder.numbered(state.folder.work, number)
            # An estimate can do without a run that is damaged, or is being removed.
            with suppress(SubmitError, OSError, ValueError, TypeError, AttributeError):
                if (other := read_header(folder)).pipeline == header.pipeline and other.engine == header.engine:
                    rows = files.read_json(_path(folder)) or {}
                    known = {work: Timing(float(s), int(n)) for work, (s, n) in rows.items()} | known
        works = map(_work_of, state.plan.nodes) if known else ()
        _EARLIER[state] = {position: known[work] for position, work in enumerate(works) if work in known}
    return _EARLIER[state]
