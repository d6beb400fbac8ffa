"""The runs of one work folder, kept open so that each look reads only what is new."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ..api.run import open_folder
from ..errors import InputError, SubmitError
from ..store import files
from ..store.header import read_header, run_numbers
from ..store.layout import RunFolder
from ..store.lookup import is_run_id
from ..store.status import Status
from ..views.task_files import is_within
from ..views.timeline import Timeline
from ..views.usage import Usage, usage_of

MAX_KEPT_OPEN = 24
FRESH_FOR_S = 0.5
MAX_LOG_BYTES = 256 << 10


class Log(NamedTuple):
    text: str
    start: int
    end: int


class OpenRun:
    def __init__(self, folder: RunFolder) -> None:
        self.run, self.lock, self.folder = open_folder(folder), threading.Lock(), folder
        self._entries = _entries(folder)
        self.status: Status = self.run.status()
        self._read_at = time.monotonic()
        self._analysis: tuple[Timeline, list[Usage]] | None = None

    def refresh(self) -> None:
        entries = _entries(self.folder)
        if entries != self._entries or (not self.status.is_final and time.monotonic() - self._read_at > FRESH_FOR_S):
            self._entries, self.status, self._analysis = entries, self.run.status(), None
            self._read_at = time.monotonic()

    def analysis(self) -> tuple[Timeline, list[Usage]]:
        if self._analysis is None:
            timeline = Timeline(self.status)
            self._analysis = timeline, usage_of(self.status, timeline)
        return self._analysis

    def log(self, node: str, chunk: int, attempt: int | None, role: str, offset: int | None = None) -> Log:
        """From `offset`, or else the end."""
        paths: dict[str, Path] = {
            "": self.run.log_path(node, chunk, attempt),
            **self.run.role_logs(node, chunk, attempt),
        }
        if role not in paths:
            raise InputError(f"{node!r} has no role {role!r}")
        if not paths[role].is_file() or not is_within(paths[role], self.status.work):
            return Log("", 0, 0)
        with paths[role].open("rb") as file:
            size = file.seek(0, 2)
            start = file.seek(max(0, size - MAX_LOG_BYTES) if offset is None else min(max(0, offset), size))
            return Log(file.read(MAX_LOG_BYTES).decode(errors="replace"), start, file.tell())


def _entries(folder: RunFolder) -> int:
    return len(files.list_names(folder.ledger))


class Shelf:
    def __init__(self, work: str) -> None:
        self.work = work
        self._open: OrderedDict[int, OpenRun] = OrderedDict()
        self._lock = threading.Lock()
        self._ended: dict[str, tuple[int, dict[str, Any]]] = {}

    @contextmanager
    def look_at(self, run_id: str) -> Iterator[OpenRun]:
        """Only runs of this work folder, by id or number."""
        number = int(run_id.partition("-")[0]) if is_run_id(run_id) else None
        with self._lock:
            if number is None or number not in run_numbers(self.work):
                raise InputError(f"there is no run {run_id} here")
            folder = RunFolder.numbered(self.work, number)
            # A work folder that was removed and made anew uses the numbers again.
            if number not in self._open or self._open[number].run.id != read_header(folder).id:
                self._open[number] = OpenRun(folder)
            self._open.move_to_end(number)
            opened = self._open[number]
            if len(self._open) > MAX_KEPT_OPEN:
                self._open.popitem(last=False)
        if run_id not in (opened.run.id, str(number)):
            raise InputError(f"there is no run {run_id} here")
        with opened.lock:
            opened.refresh()
            yield opened

    def summaries(self, skip: int = 0, limit: int | None = None) -> list[dict[str, Any]]:
        """From the newest. A run that cannot be read must not hide the others."""
        found = []
        for number in run_numbers(self.work)[skip:][:limit]:
            folder = RunFolder.numbered(self.work, number)
            entries = _entries(folder)
            try:
                run_id = read_header(folder).id
                if run_id in self._ended and self._ended[run_id][0] == entries:
                    found.append(self._ended[run_id][1])
                    continue
                with self.look_at(str(number)) as opened:
                    found.append(opened.status.summary())
                    if opened.status.is_final:
                        self._ended[run_id] = entries, found[-1]
            except SubmitError:
                continue
        return found
