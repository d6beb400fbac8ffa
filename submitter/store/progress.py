"""How far running tasks have come, and which of them look stuck.

Whoever asks for a status reads the ends of the logs, so a task pays nothing for this.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import BinaryIO, NamedTuple
from weakref import WeakKeyDictionary

from ..spec.units import format_time
from .journal import Attempt
from .layout import rank_log
from .run_state import RunState

MIN_SEARCH_BYTES, MAX_SEARCH_BYTES, RUN_SEARCH_BYTES = 4 << 10, 1 << 20, 4 << 20
"""How far back one log is searched, and all of a run's together."""
MAX_LINE_LENGTH = 1000
MAX_RANKS_PER_ROLE = 4
MAX_SAMPLED_TASKS = 200
"""How many of a run's running tasks are read for a table or an estimate."""
MIN_SIBLINGS, MIN_EXCESS_S = 3, 10
SILENCE_S, START_UP_S = 600, 60

_MARKER = "SUBMIT_PROGRESS"
# A launcher may put a rank or a time in front. The line of `set -x` that shows the command does not count.
_MARKER_LINE = re.compile(rf"^(?!\+).*?\b{_MARKER}[ \t]+([0-9]+(?:\.[0-9]*)?)[ \t]*(?:%|/[ \t]*([0-9]+))?[ \t]*$")
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])")
_LINE_END = re.compile(r"[\r\n\x08]+|\x1b\[[0-9]*[DG]")
"""A bar is redrawn after a carriage return, backspaces, or a move of the cursor to the left."""


def last_percent(text: str, pattern: str | None) -> float | None:
    """Find the last progress that some output reports, from 0 to 100."""
    if pattern is None and _MARKER not in text:
        return None
    own = re.compile(pattern) if pattern else None
    for raw in reversed(_LINE_END.split(text)):
        line = (_ESCAPE.sub("", raw) if "\x1b" in raw else raw)[-MAX_LINE_LENGTH:]
        matches = [*(own.finditer(line) if own else ()), *(_MARKER_LINE.finditer(line) if _MARKER in line else ())]
        for match in reversed(matches):
            if (percent := _as_percent(*match.groups())) is not None:
                return percent
    return None


def _as_percent(done: str | None, total: str | None = None) -> float | None:
    try:
        percent = _number(done or "") * 100 / (100 if total is None else _number(total))
    except (ValueError, ZeroDivisionError):
        return None
    return round(min(100.0, percent), 2) if 0 <= percent < math.inf else None


def _number(text: str) -> float:
    """Read `1,200` as a count, and `12,5` as a fraction."""
    return float(re.sub(r",(?=[0-9]{3}\b)", "", text.strip(" %")).replace(",", "."))


def _blocks_from_end(file: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    """Yield ever larger pieces of a file that hold whole lines, the last first."""
    size = MIN_SEARCH_BYTES
    while end > start:
        file.seek(first := max(start, end - size))
        block = file.read(end - first)
        # The line that the block starts in is left to the next block.
        cut = line_end.end() if first and (line_end := re.search(rb"[\r\n]", block[:MAX_LINE_LENGTH])) else 0
        yield block[cut:]
        end, size = first + cut if first > start else start, 4 * size


class _Reading(NamedTuple):
    size: int = 0
    percent: float | None = None


_READINGS: WeakKeyDictionary[RunState, dict[int, dict[int, dict[str, _Reading]]]] = WeakKeyDictionary()
"""By run, node, chunk and log. With these, a process that keeps watching a run reads only what is new."""


def _read(path: str, pattern: str | None, max_bytes: int, before: _Reading) -> _Reading:
    try:
        with open(path, "rb") as file:
            if (size := os.fstat(file.fileno()).st_size) == before.size:
                return before
            start = max(0, size - max_bytes, min(size, before.size) - MAX_LINE_LENGTH)
            found = (last_percent(b.decode(errors="replace"), pattern) for b in _blocks_from_end(file, start, size))
            return _Reading(size, next((percent for percent in found if percent is not None), before.percent))
    except OSError:
        return before


class RunningTasks:
    """One node's running tasks at the time `now`. A log is read only when it is asked about."""

    def __init__(self, run: RunState, position: int, attempts: Mapping[int, Attempt], in_run: int, now: float) -> None:
        """`attempts` are the running ones, by chunk. `in_run` is how many tasks the whole run has running."""
        self._run, self._position, self._planned = run, position, run.plan.nodes[position]
        self.attempts, self._in_run, self._now = attempts, max(1, in_run), now
        self._percents: dict[int, float | None] = {}

    @cached_property
    def _readings(self) -> dict[int, dict[str, _Reading]]:
        of_run = _READINGS.setdefault(self._run, {})
        known = of_run.get(self._position, {})
        of_run[self._position] = {chunk: known.get(chunk, {}) for chunk in self.attempts}
        return of_run[self._position]

    @cached_property
    def processes(self) -> list[list[int]]:
        """The chunks of each process. Only a batch has several."""
        size = self._planned.program.batch[0] if self._planned.program.batch else 1
        groups: list[list[int]] = []
        for chunk in sorted(self.attempts):
            attempt, previous = self.attempts[chunk], self.attempts.get(chunk - 1)
            if previous and len(groups[-1]) < size and (previous.host, previous.job) == (attempt.host, attempt.job):
                groups[-1].append(chunk)
            else:
                groups.append([chunk])
        return groups

    @cached_property
    def _sample(self) -> list[int]:
        return sorted(self.attempts)[:: -(-self._in_run // MAX_SAMPLED_TASKS)]

    @cached_property
    def sampled(self) -> Mapping[int, float]:
        """The percentages that are known. Of very many running tasks, only some are read."""
        return {chunk: percent for chunk in self._sample if (percent := self.percent(chunk)) is not None}

    @property
    def mean_percent(self) -> float:
        """A task that reports nothing counts as just begun."""
        return sum(self.sampled.values()) / len(self._sample) if self.sampled else 0.0

    def _logs(self, chunk: int) -> list[str]:
        log = self._run.log_path(self._position, chunk, self.attempts[chunk].number)
        ranks = (
            f"{role[0]}.{n}" for role in self._planned.program.roles for n in islice(range(role[1]), MAX_RANKS_PER_ROLE)
        )
        return [log, *(rank_log(log, rank) for rank in ranks)]

    def percent(self, chunk: int) -> float | None:
        """What the task last reported. Of several ranks, the slowest counts."""
        if chunk not in self._percents:
            logs, known = self._logs(chunk), self._readings[chunk]
            max_bytes = max(MIN_SEARCH_BYTES, min(MAX_SEARCH_BYTES, RUN_SEARCH_BYTES // (self._in_run * len(logs))))
            readings = {log: _read(log, self._planned.progress, max_bytes, known.get(log, _Reading())) for log in logs}
            self._readings[chunk] = readings
            self._percents[chunk] = min((r.percent for r in readings.values() if r.percent is not None), default=None)
        return self._percents[chunk]

    def elapsed_s(self, chunk: int) -> float:
        return max(0.0, self._now - (self.attempts[chunk].started or self._now))

    def silent_s(self, chunk: int) -> float | None:
        """How long ago the task last printed something. None if it never has."""
        times = []
        for log in self._logs(chunk):
            with suppress(OSError):
                if (status := os.stat(log)).st_size:
                    times.append(status.st_mtime)
        return min(max(0.0, self._now - max(times)), self.elapsed_s(chunk)) if times else None

    def is_overdue(self, chunks: Sequence[int], siblings_s: Sequence[float]) -> bool:
        """Whether a process has taken far longer than most tasks that succeeded. Their times are sorted."""
        if len(siblings_s) < MIN_SIBLINGS:
            return False
        median_s, long_s = siblings_s[len(siblings_s) // 2], siblings_s[len(siblings_s) * 9 // 10]
        return self.elapsed_s(chunks[0]) > len(chunks) * max(3 * median_s, 2 * long_s) + MIN_EXCESS_S

    def attention(self, get_siblings_s: Callable[[], Sequence[float]]) -> dict[int, str]:
        """Say, by chunk, why someone should look at a task."""
        old = [chunks for chunks in self.processes if self.elapsed_s(chunks[0]) > MIN_EXCESS_S]
        found, siblings_s = {}, get_siblings_s() if old else ()
        # If most tasks are that slow, it is those that have ended which are unusual.
        are_few_late = sum(self.is_overdue(chunks, siblings_s) for chunks in old) <= len(siblings_s)
        for chunks in old:
            elapsed_s, reasons = self.elapsed_s(chunks[0]), []
            usual_s = len(chunks) * siblings_s[len(siblings_s) // 2] if siblings_s else 0
            if are_few_late and self.is_overdue(chunks, siblings_s):
                reasons.append(f"has run for {format_time(round(elapsed_s))}, where others take {format_time(usual_s)}")
            if elapsed_s > SILENCE_S and (silent_s := self.silent_s(chunks[0]) or 0) > SILENCE_S:
                # Many programs greet and then work in silence. That is odd only once they are also late.
                has_only_greeted = elapsed_s - silent_s < START_UP_S and self.percent(chunks[0]) is None
                if not (has_only_greeted and elapsed_s < 1.5 * usual_s):
                    reasons.append(f"has printed nothing for {format_time(silent_s // 60 * 60)}")
            if reasons:
                found.update(dict.fromkeys(chunks, f"It {', and '.join(reasons)}."))
        return found
