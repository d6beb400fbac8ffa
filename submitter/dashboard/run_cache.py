"""Keeps a work folder's runs open between requests, so that each request reads only what is new."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from ..api.run import open_folder
from ..errors import InputError, SubmitError
from ..store import files
from ..store.layout import RunFolder
from ..store.lookup import is_run_id, read_header, run_numbers
from ..store.status import Status, SummaryJson
from ..views.timeline import Timeline
from ..views.usage import Usage, usage_of

MAX_OPEN_RUNS = 24
MAX_STATUS_AGE_S = 0.5


class CachedRun:
    """A run with its latest status. Hold `lock` while using it."""

    def __init__(self, folder: RunFolder) -> None:
        self.run, self.lock, self.folder = open_folder(folder), threading.Lock(), folder
        self._entries = _ledger_length(folder)
        self.status: Status = self.run.status()
        self._read_at = time.monotonic()
        self._analysis: tuple[Timeline, list[Usage]] | None = None

    def refresh(self) -> None:
        entries = _ledger_length(self.folder)
        is_stale = not self.status.is_final and time.monotonic() - self._read_at > MAX_STATUS_AGE_S
        if entries != self._entries or is_stale:
            self._entries, self.status, self._analysis = entries, self.run.status(), None
            self._read_at = time.monotonic()

    def analysis(self) -> tuple[Timeline, list[Usage]]:
        if self._analysis is None:
            timeline = Timeline(self.status)
            self._analysis = timeline, usage_of(self.status, timeline)
        return self._analysis


def _ledger_length(folder: RunFolder) -> int:
    return len(files.list_names(folder.ledger))


class RunCache:
    """The most recently used runs of one work folder, and the summaries of those that have ended."""

    def __init__(self, work: str) -> None:
        self.work = work
        self._runs: OrderedDict[int, CachedRun] = OrderedDict()
        self._lock = threading.Lock()
        self._ended: dict[str, tuple[int, SummaryJson]] = {}  # by run id: ledger length and summary

    @contextmanager
    def open(self, run_id: str) -> Iterator[CachedRun]:
        """Lock and refresh a run of this work folder, given its id or number."""
        number = int(run_id.partition("-")[0]) if is_run_id(run_id) else None
        with self._lock:
            if number is None or number not in run_numbers(self.work):
                raise InputError(f"there is no run {run_id} here")
            folder = RunFolder.numbered(self.work, number)
            # A work folder that was removed and created again reuses the run numbers.
            if number not in self._runs or self._runs[number].run.id != read_header(folder).id:
                self._runs[number] = CachedRun(folder)
            self._runs.move_to_end(number)
            cached = self._runs[number]
            if len(self._runs) > MAX_OPEN_RUNS:
                self._runs.popitem(last=False)
        if run_id not in (cached.run.id, str(number)):
            raise InputError(f"there is no run {run_id} here")
        with cached.lock:
            cached.refresh()
            yield cached

    def summaries(self, skip: int = 0, limit: int | None = None) -> list[SummaryJson]:
        """Summarise the runs, newest first. A run that cannot be read is left out."""
        found = []
        for number in run_numbers(self.work)[skip:][:limit]:
            folder = RunFolder.numbered(self.work, number)
            entries = _ledger_length(folder)
            try:
                run_id = read_header(folder).id
                if run_id in self._ended and self._ended[run_id][0] == entries:
                    found.append(self._ended[run_id][1])
                    continue
                with self.open(str(number)) as cached:
                    found.append(cached.status.summary())
                    if cached.status.is_final:
                        self._ended[run_id] = entries, found[-1]
            except SubmitError:
                continue
        return found
