"""Converts between a log's line numbers and byte offsets, counting its lines only once and only as far as is needed."""

from __future__ import annotations

import threading
import time
from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from ..views.log_file import LogFile

STEP_BYTES = 1 << 20
MAX_LOGS_REMEMBERED = 64
_SAMPLE_BYTES = 256


class LineIndex:
    """The number of newlines before each multiple of `STEP_BYTES`. A method returns None if it needs more time."""

    def __init__(self) -> None:
        self._counts = [0]
        self._sample = b""  # the last bytes counted
        self._lock = threading.Lock()

    def line_at(self, log: LogFile, offset: int, seconds: float) -> int | None:
        """Return the number of the line that holds this offset. The first line is 1."""
        step = min(offset, log.size) // STEP_BYTES
        counts = self._count(log, seconds, until=lambda counts: len(counts) > step)
        return None if counts is None else 1 + counts[step] + log.read(step * STEP_BYTES, offset).count(b"\n")

    def start_of(self, log: LogFile, line: int, seconds: float) -> int | None:
        """Return the offset at which a line starts, or the log's size if it has fewer lines."""
        steps = log.size // STEP_BYTES
        counts = self._count(log, seconds, until=lambda counts: counts[-1] >= line - 1 or len(counts) > steps)
        if counts is None:
            return None
        step = min(steps, max(0, bisect_left(counts, line - 1) - 1))
        data, to_pass = log.read(step * STEP_BYTES, (step + 1) * STEP_BYTES), line - 1 - counts[step]
        if data.count(b"\n") < to_pass:
            return log.size
        return step * STEP_BYTES + len(data) - len(data.split(b"\n", to_pass)[-1])

    def _count(self, log: LogFile, seconds: float, until: Callable[[list[int]], bool]) -> list[int] | None:
        deadline, has_counted = time.monotonic() + seconds, False
        while True:
            # Taken for one step at a time, so that a page of the log does not wait for a long count.
            with self._lock:
                counted = (len(self._counts) - 1) * STEP_BYTES
                if not has_counted and not log.still_holds(self._sample, counted - len(self._sample)):
                    self._counts, self._sample, counted = [0], b"", 0
                if until(self._counts):
                    return self._counts
                if has_counted and time.monotonic() >= deadline:
                    return None
                if len(data := log.read(counted, counted + STEP_BYTES)) < STEP_BYTES:  # It was cut short meanwhile.
                    return None
                self._counts.append(self._counts[-1] + data.count(b"\n"))
                self._sample, has_counted = data[-_SAMPLE_BYTES:], True


@lru_cache(MAX_LOGS_REMEMBERED)
def line_index(path: Path | None) -> LineIndex:
    return LineIndex()
